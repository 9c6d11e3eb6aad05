"""Sorts the changes of a whole run by cause, so that each is told once.

The verdicts are settled by now. Each part of each change is in exactly one place of a `Run`.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from ..graph.paths import natural
from .record import ChangeRecord, Record, change_of, noteworthy
from .verdict import Change, Line, Part
from .wording.value_names import shorten

#: A record's place in the run, and a change's in that record.
_At = tuple[int, int]


@dataclass(frozen=True)
class Group:
    """Some snapshots, and the changes that all of them have and no other does."""

    records: tuple[Record, ...]
    #: In the words of `example`, with the modules of all.
    changes: tuple[Change, ...]
    #: The one that has the least else to tell.
    example: Record
    #: Those that several of them have, each with how many.
    warnings: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Single:
    """A snapshot that has something of its own to tell."""

    record: Record
    changes: tuple[Change, ...]
    #: The numbers, from 1, of the groups that tell the rest.
    groups: tuple[int, ...]
    #: Its remarks, without the results and without what a group tells.
    remarks: tuple[str, ...]


@dataclass(frozen=True)
class Run:
    #: What fails in several snapshots, the most widespread first.
    shared: tuple[Group, ...]
    singles: tuple[Single, ...]
    #: What passes, and is not told with a single snapshot.
    notes: tuple[Group, ...]


def causes_in(record: Record) -> Hashable:
    """Return what is equal for two snapshots only if one decision does for both."""
    parts = (key for change in record["changes"] for key in _keys(change))
    return frozenset(parts), record["checkpoints_load"], frozenset(record["warnings"])


def by_cause(records: Iterable[Record]) -> Run:
    listed = noteworthy(records)
    groups = list(_groups(listed))
    any_shared = any(members[1:] for members, _ in groups)
    shared: list[Group] = []
    notes: list[Group] = []
    own: dict[int, list[Change]] = defaultdict(list)
    among: dict[int, list[int]] = defaultdict(list)
    for members, group in groups:
        failed = group.changes[0].failed
        if failed and members[1:]:
            shared.append(group)
            for number in members:
                among[number].append(len(shared))
        elif failed or not any_shared or (not members[1:] and members[0] in own):
            own[members[0]] += group.changes
        else:
            notes.append(group)
    told = _share_warnings(listed, shared, among)
    singles = []
    for number, record in enumerate(listed):
        if number in own or record["status"] != "changed" or set(record["warnings"]) - told:
            remarks = tuple(r for r in record["remarks"][record["gated"] :] if r not in told)
            singles.append(Single(record, tuple(own[number]), tuple(among[number]), remarks))
    return Run(tuple(shared), tuple(singles), tuple(notes))


def _share_warnings(
    listed: Sequence[Record], shared: list[Group], among: dict[int, list[int]]
) -> set[str]:
    """Give each warning to the smallest group that holds all who have it, and return those."""
    having: dict[str, list[int]] = defaultdict(list)
    for number, record in enumerate(listed):
        for warning in dict.fromkeys(record["warnings"]):
            having[warning].append(number)
    told = set()
    for warning, (first, *others) in having.items():
        if others and (common := set(among[first]).intersection(*(among[n] for n in others))):
            group = shared[max(common) - 1]
            warnings = (*group.warnings, (warning, len(others) + 1))
            shared[max(common) - 1] = replace(group, warnings=warnings)
            told.add(warning)
    return told


def groups_of(records: Iterable[Record]) -> list[Group]:
    """Return every change once, also those that only one snapshot has."""
    return [group for _, group in _groups(noteworthy(records))]


def _groups(listed: Sequence[Record]) -> Iterator[tuple[tuple[int, ...], Group]]:
    """Yield those that fail first, and among them the most widespread."""
    having: dict[Hashable, list[_At]] = defaultdict(list)
    for number, record in enumerate(listed):
        for at, change in enumerate(record["changes"]):
            for key in dict.fromkeys(_keys(change)):
                having[key].append((number, at))
    together: dict[tuple[bool, tuple[int, ...]], dict[Hashable, list[_At]]] = defaultdict(dict)
    for key, places in having.items():
        number, at = places[0]
        members = tuple(dict.fromkeys(number for number, _ in places))
        together[listed[number]["changes"][at]["failed"], members][key] = places
    for (_, members), parts in sorted(together.items(), key=lambda pair: _order(*pair[0])):
        yield members, _group(listed, members, parts)


def _order(failed: bool, members: tuple[int, ...]) -> tuple[bool, int, tuple[int, ...]]:
    return not failed, -len(members), members


def _keys(change: ChangeRecord) -> list[Hashable]:
    return [(change["failed"], part["likeness"]) for part in change["cause"]["parts"]]


def _group(
    listed: Sequence[Record], members: tuple[int, ...], parts: dict[Hashable, list[_At]]
) -> Group:
    first = min(members, key=lambda n: sum(len(c["lines"]) for c in listed[n]["changes"]))
    changes = tuple(_changes(listed, first, parts))
    return Group(tuple(listed[number] for number in members), changes, listed[first])


def _changes(
    listed: Sequence[Record], first: int, parts: dict[Hashable, list[_At]]
) -> Iterator[Change]:
    told: set[Hashable] = set()
    alone = all(number == first for places in parts.values() for number, _ in places)
    for record in listed[first]["changes"]:
        keys = _keys(record)
        wanted = {key for key in keys if key in parts and (alone or key not in told)}
        if not wanted:
            continue
        told |= wanted
        change = change_of(record)
        change = _only(change, [p for key, p in zip(keys, change.parts) if key in wanted])
        if alone:
            yield change
            continue
        places = sorted({place for key in wanted for place in parts[key]})
        alike = [listed[number]["changes"][at] for number, at in places]
        modules = {module for one in alike for module in one["modules"]}
        others = sorted(modules.difference(change.modules), key=natural)
        sources = {one["source"] and tuple(one["source"].values()) for one in alike}
        effect = _effects(alike, [number for number, _ in places])
        results = {line for number, _ in places for line in listed[number]["remarks"][:1]}
        yield replace(
            change,
            lines=(*change.lines, *_otherwise(change, [listed[n] for n, _ in places], alike)),
            modules=(*change.modules, *others),
            class_name=change.class_name if len({c["class_name"] for c in alike}) == 1 else None,
            source=change.source if len(sources) == 1 else None,
            effect="" if {effect} == results else effect,
        )


def _otherwise(change: Change, records: list[Record], alike: list[ChangeRecord]) -> Iterator[Line]:
    """Say what the others have in place of the sizes and the count that the lines show."""
    shown = {part.likeness: part.particulars for part in change.parts}
    having: dict[str, dict[str, None]] = defaultdict(dict)
    for record, one in zip(records, alike):
        for part in one["cause"]["parts"]:
            if shown.get(part["likeness"], part["particulars"]) != part["particulars"]:
                having[part["particulars"] or "once"][PurePath(record["path"]).stem] = None
    for text, (name, *others) in having.items():
        yield " ", f"in {name}{f' and {len(others):,} more' * bool(others)}: {shorten(text)}"


def _only(change: Change, parts: list[Part]) -> Change:
    places = {at: n for n, at in enumerate(sorted({at for part in parts for at in part.lines}))}
    moved = (replace(part, lines=tuple(places[at] for at in part.lines)) for part in parts)
    return replace(change, lines=tuple(change.lines[at] for at in places), parts=tuple(moved))


def _effects(alike: list[ChangeRecord], numbers: list[int]) -> str:
    """Tell each kind of effect once, with its largest amount."""
    found = [(e, number) for one, number in zip(alike, numbers) if (e := one["cause"]["evidence"])]
    times = Counter(kind for kind, _ in {(effect["kind"], number) for effect, number in found})
    texts = []
    for kind, many in sorted(times.items(), key=lambda pair: (-pair[1], pair[0])):
        same = [effect for effect, _ in found if effect["kind"] == kind]
        worst = max(same, key=lambda effect: effect["amount"])
        varies = any(effect["text"] != worst["text"] for effect in same)
        text = worst["text"] + " (the largest)" * varies
        texts.append(text if many == len(set(numbers)) else f"in {many:,}, {text}")
    return "; ".join(texts)
