"""Words for several snapshots at once, which every format shares."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from ...diff.policy import COST
from ...graph.paths import last_part, without_indices
from ..groups import Group, Single
from ..record import Record
from ..verdict import Change
from .words import count, note

_OUTPUTS = {"differ": "differ", "unknown": "may differ", "same": "are the same"}
_REWRITTEN = "rewritten: computes the same in every trial"
_MOST_NAMED = 3
_WIDTH = 100


def title(number: int, group: Group) -> str:
    return f"cause {number}, in {count(len(group.records), 'snapshot')}"


def consequences(records: Sequence[Record]) -> str:
    """Return "outputs differ in 20, may differ in 4; existing checkpoints still load"."""
    found = Counter(record["outputs"] for record in records)
    outputs = [
        word if found[key] == len(records) else f"{word} in {found[key]:,}"
        for key, word in _OUTPUTS.items()
        if found[key]
    ]
    broken = sum(record["checkpoints_load"] is False for record in records)
    loads = "no longer load" + f" in {broken:,}" * (broken < len(records)) if broken else ""
    said, *others = {line for record in records for line in results(record) or [""]}
    effect = f"outputs {', '.join(outputs)}" if others or not said else said
    return f"{effect}; existing checkpoints {loads or 'still load'}"


def name(record: Record) -> str:
    return PurePath(record["path"]).stem


def rows_of_names(records: Sequence[Record]) -> Iterator[str]:
    """Name the snapshots under their folders."""
    folders: dict[str, list[str]] = {}
    for record in records:
        folders.setdefault(PurePath(record["path"]).parent.as_posix(), []).append(name(record))
    for folder, names in folders.items():
        row = f"in {folder}/:"
        for at, stem in enumerate(names):
            if at and len(row) + len(stem) + 2 > _WIDTH:
                yield row
                row = " "
            row += f" {stem}" + "," * (at + 1 < len(names))
        yield row


def pointer(numbers: Sequence[int]) -> str:
    """Return "causes 1 and 3"."""
    *others, last = map(str, numbers)
    return f"causes {', '.join(others)} and {last}" if others else f"cause {last}"


def results(record: Record) -> list[str]:
    return record["remarks"][: record["gated"]]


def remarks(single: Single) -> list[str]:
    ignored = single.record["ignored"]
    found = [f"and {pointer(single.groups)}, above"] if single.groups else []
    found += single.remarks
    return found + [f"{count(ignored, 'difference')} in ignored modules"] * bool(ignored)


def warnings(group: Group) -> list[str]:
    return [f"in {n:,}: " * (n < len(group.records)) + text for text, n in group.warnings]


def notes(groups: Sequence[Group], whole: bool = False) -> dict[str, list[str]]:
    """Return one line for each change that passes, under the names of its snapshots.

    A note shows no code, so those that would read alike are one, as are rewrites in modules of
    one name.
    """
    alike: dict[Hashable, list[tuple[Group, Change]]] = defaultdict(list)
    for group, change in ((one, change) for one in groups for change in one.changes):
        place = min(last_part(without_indices(module)) for module in change.modules)
        what = place if change.is_rewrite else (change.title, change.lines[:1])
        alike[change.kinds, what].append((group, change))
    found: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for same in alike.values():
        paths = tuple(sorted({record["path"] for group, _ in same for record in group.records}))
        change = same[0][1]
        modules = tuple(dict.fromkeys(module for _, one in same for module in one.modules))
        if change.is_rewrite and (same[1:] or paths[1:]) and COST not in change.kinds:
            change = replace(change, effect=_REWRITTEN)
        found[paths].append(note(replace(change, modules=modules)))
    named: dict[str, list[str]] = defaultdict(list)
    for paths in sorted(found, key=lambda paths: (-len(paths), paths)):
        named[_some(paths, whole)] += found[paths]
    return named


def note_lines(groups: Sequence[Group], whole: bool = False) -> list[str]:
    return [f"{names}: {line}" for names, lines in notes(groups, whole).items() for line in lines]


def _some(paths: Sequence[str], whole: bool) -> str:
    if len(paths) == 1:
        return paths[0]
    listed = [PurePath(path).stem for path in paths]
    shown = listed if whole or len(listed) <= _MOST_NAMED else [*listed[:_MOST_NAMED], "..."]
    return f"{count(len(paths), 'snapshot')} ({', '.join(shown)})"
