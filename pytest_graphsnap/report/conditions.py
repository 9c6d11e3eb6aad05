"""Gives one account of all conditions: each cause once, with the conditions that show it."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..diff.conditions import Compared, Outcome, Unpaired
from ..diff.policy import Policy
from ..graph.conditions import Condition, Raises, Unrecorded, When
from ..graph.snapshot import Snapshot
from .account import verdict_on
from .likeness import digest, unordered
from .outline import does_no_more, has_no_other_numbers, in_no_other_lines
from .verdict import Change, Line, Part, Verdict, View

_MOST_NAMED = 3


@dataclass
class _Entry:
    change: Change
    #: None stands for the first recording.
    shown_by: list[Condition | None]
    #: Whether its numbers are the same at all the sampled sizes, if any shows it.
    steady: bool | None = None


def verdict_on_all(old: Snapshot, new: Snapshot, compared: Compared, policy: Policy) -> Verdict:
    first = verdict_on(compared.first)
    verdicts: dict[Condition | None, Verdict] = {None: first}
    verdicts |= {condition: verdict_on(one) for condition, one in compared.others.items()}
    entries = _entries(verdicts)
    own = [_other_axes(old, new, compared, policy)] if compared.varies_otherwise else []
    unpaired = _unpaired(compared.unpaired, policy)
    changes = [*own, *(_labelled(e) for e in entries if not _superseded(e.change, entries))]
    warnings = list(first.warnings)
    if first.failed:  # Most likely they follow from what it shows.
        warnings += [f"{c.lines[0][1]}: {c.lines[1][1]} -> {c.lines[2][1]}" for c in unpaired]
    else:
        changes += unpaired
    rank = {"differ": 0, "unknown": 1, "same": 2}
    condition, worst = min(verdicts.items(), key=lambda x: (rank[x[1].outputs], not x[1].failed))
    outputs, results = worst.outputs, worst.results
    if condition:
        results = f"{_name(condition)}: {results}"
    if compared.unpaired and outputs == "same":
        outputs, results = "unknown", "outputs cannot be compared under every condition"
    return replace(
        first,
        old=old.with_main(first.old.main),
        new=new.with_main(first.new.main),
        failed=any(v.failed for v in verdicts.values()) or any(c.failed for c in own + unpaired),
        warnings=tuple(warnings),
        views=(*first.views, *_views(entries, verdicts)),
        conditions=tuple(_overview(new, verdicts, compared.unpaired)),
        changes=tuple(changes),
        outputs=outputs,
        results=results,
        ignored=max(verdict.ignored for verdict in verdicts.values()),
    )


def _entries(verdicts: Mapping[Condition | None, Verdict]) -> list[_Entry]:
    entries: list[_Entry] = []
    # The samples tell which numbers follow the sizes.
    for condition in sorted(verdicts, key=lambda c: bool(c and c.when is not When.SAMPLED)):
        earlier = list(entries)
        for change in verdicts[condition].changes:
            left = change.modules
            for known in earlier:
                rest = tuple(module for module in left if module not in known.change.modules)
                if condition and rest != left and _covers(known, change, condition):
                    left = rest
                    if change.failed and condition not in known.shown_by:
                        known.shown_by.append(condition)
            if left and (change.failed or left == change.modules):
                entries.append(_Entry(replace(change, modules=left), [condition]))
    return entries


def _covers(entry: _Entry, change: Change, condition: Condition) -> bool:
    """Whether an entry tells of a change that another condition shows in the same module."""
    known = entry.change
    if not (change.failed and known.failed):
        return not change.failed
    other_mode = condition.mode or condition.when in (When.TRAIN, When.EVAL)
    if not (does_no_more(change, known) or (not other_mode and in_no_other_lines(change, known))):
        return False
    resized = any(one and one.sizes for one in (condition, entry.shown_by[0]))
    same = has_no_other_numbers(change, known, resized)
    if condition.when is When.SAMPLED:
        entry.steady = same and entry.steady is not False
    return same or (resized and not entry.steady)


def _views(entries: list[_Entry], verdicts: Mapping[Condition | None, Verdict]) -> Iterator[View]:
    """Draw a condition if it is the first to show some change."""
    for condition in dict.fromkeys(e.shown_by[0] for e in entries if e.change.failed):
        for view in verdicts[condition].views if condition else ():
            yield replace(view, title=f"{view.title}, {condition and _name(condition)}")


def _overview(
    new: Snapshot, verdicts: Mapping[Condition | None, Verdict], unpaired: Sequence[Unpaired]
) -> Iterator[tuple[str, str]]:
    odd = {one.condition: one for one in unpaired}
    for condition in dict.fromkeys([*(r.condition for r in new.recordings), *verdicts, *odd]):
        if condition in odd:
            sides = odd[condition].before, odd[condition].after
            fate = " -> ".join(map(_outcome_text, sides))
        else:
            found = verdicts.get(condition)
            fate = "fails" if found and found.failed else "passes"
        yield _name(condition) if condition else "as first recorded", fate


def _superseded(change: Change, entries: Sequence[_Entry]) -> bool:
    """A note that something is harmless is wrong where another condition fails on it."""
    failing = (e for e in entries if e.change.failed and None not in e.shown_by)
    harmless = not change.failed and change.kinds == ("inert",)
    return harmless and any(set(change.modules) <= set(e.change.modules) for e in failing)


def _name(condition: Condition) -> str:
    plain = condition.when in (When.SAMPLED, When.OWN, When.EXACTLY)
    return str(replace(condition, when=When.AT) if plain else condition)


def _listed(conditions: Sequence[Condition]) -> str:
    names = list(dict.fromkeys(map(_name, sorted(conditions, key=lambda c: bool(c.sizes)))))
    more = len(names[_MOST_NAMED:])
    return "; ".join(names[:_MOST_NAMED]) + f"; and {more:,} more" * bool(more)


def _labelled(entry: _Entry) -> Change:
    conditions = [condition for condition in entry.shown_by if condition]
    if None in entry.shown_by or not entry.change.failed:
        return entry.change
    parts = (
        replace(
            part,
            likeness=digest((part.likeness, _whens(conditions))),
            lines=(0, *(at + 1 for at in part.lines)),
        )
        for part in entry.change.parts
    )
    lines = ((" ", f"only {_listed(conditions)}"), *entry.change.lines)
    return replace(entry.change, lines=lines, parts=tuple(parts))


def _whens(conditions: Sequence[Condition]) -> Hashable:
    """The sizes that a model is tried at are its own, but a threshold is part of the cause."""
    limits = (When.ABOVE, When.BELOW)
    return unordered(c if c.when in limits or not c.sizes else None for c in conditions)


def _own_change(
    kinds: tuple[str, ...], lines: tuple[Line, ...], policy: Policy, likeness: Hashable
) -> Change:
    part = Part(digest((kinds, likeness)), tuple(range(len(lines))))
    return Change(kinds, ("",), lines, any(map(policy.fails, kinds)), "conditions", parts=(part,))


def _outcome_text(outcome: Outcome) -> str:
    if isinstance(outcome, Raises):
        return f"the call raises {outcome.error}"
    if isinstance(outcome, Unrecorded):
        return f"not recorded: {outcome.reason}"
    return "the call runs" if outcome else "no such condition"


def _unpaired(found: Sequence[Unpaired], policy: Policy) -> list[Change]:
    alike: dict[tuple[str, str, str], list[Condition]] = {}
    for one in found:
        key = (one.kind, _outcome_text(one.before), _outcome_text(one.after))
        alike.setdefault(key, []).append(one.condition)
    return [
        _own_change(
            (kind,),
            ((" ", f"only {_listed(conditions)}"), ("-", was), ("+", now)),
            policy,
            (_whens(conditions), was, now),
        )
        for (kind, was, now), conditions in alike.items()
    ]


def _other_axes(old: Snapshot, new: Snapshot, compared: Compared, policy: Policy) -> Change:
    def text(snapshot: Snapshot) -> str:
        if not snapshot.varied:
            return "recorded without `vary=`"
        sizes = ", ".join(f"{name} {size:,}" for name, size in snapshot.varied.sizes.items())
        return f"recorded with `vary=`, {f'first at {sizes}' if sizes else 'with no free axis'}"

    lines = (("-", text(old)), ("+", text(new)))
    kinds = ("compute", "interface") if compared.axes_changed else ("interface",)
    axes = tuple(side.varied and tuple(side.varied.sizes.items()) for side in (old, new))
    return _own_change(kinds, lines, policy, axes)
