"""Sorts the changes of a whole run by cause, so that each is told once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..diff.group_by import group_by
from ..graph.paths import natural
from .grouping import by_cause
from .schema import OUTPUTS, Cause, Change, Effect, Part, Report, Run, Single, worst
from .wording import change_wording, run_wording


class _Occurrence(NamedTuple):
    """One part of one change, and the place of its report in the run."""

    number: int
    change: Change
    part: Part

    @property
    def edit(self) -> Hashable:
        return edit_of(self.change, self.part)


def edit_of(change: Change, part: Part) -> Hashable:
    """Return what is equal for the same edit in any snapshot."""
    return change.failed, part.signature or part.lines


def decision_on(report: Report) -> Hashable:
    """Return what is equal for two snapshots only if one decision does for both."""
    edits = (edit_of(change, part) for change in report.changes for part in change.parts)
    return frozenset(edits), report.checkpoints_load, frozenset(report.warnings)


def noteworthy(reports: Iterable[Report]) -> list[Report]:
    """Return those that a person should look at: errors, then failures, then the rest."""
    found = [report for report in reports if report.status != "unchanged" or report.changes]
    return sorted(found, key=lambda r: (r.status != "error", not r.failed, r.path))


def causes_of(reports: Iterable[Report]) -> list[Cause]:
    """Return every change once, also those that only one snapshot has."""
    return [cause for _, cause in _causes(noteworthy(reports))]


def sorted_by_cause(reports: Iterable[Report]) -> Run:
    """Make a shared cause of what fails in several snapshots, and leave each one its own failures.

    A note stays with its snapshots if no change is shared, or if only a failing one has it.
    """
    listed = noteworthy(reports)
    causes = _causes(listed)
    any_shared = any(len(members) > 1 for members, _ in causes)
    shared, notes = list[Cause](), list[Cause]()
    own: dict[int, list[Change]] = defaultdict(list)
    among: dict[int, list[int]] = defaultdict(list)
    for members, cause in causes:
        failed, alone = cause.changes[0].failed, len(members) == 1
        if failed and not alone:
            shared.append(cause)
            for number in members:
                among[number].append(len(shared))
        elif failed or not any_shared or (alone and members[0] in own):
            own[members[0]] += cause.changes
        else:
            notes.append(cause)
    told = _share_warnings(listed, shared, among)
    singles = []
    for number, report in enumerate(listed):
        warnings = tuple(warning for warning in report.warnings if warning not in told)
        if number in own or warnings or report.status != "changed" or not report.changes:
            singles.append(Single(report, tuple(own[number]), warnings, tuple(among[number])))
    return Run(tuple(shared), tuple(singles), tuple(notes))


def _share_warnings(
    listed: Sequence[Report], shared: list[Cause], among: dict[int, list[int]]
) -> set[str]:
    """Give each warning to the last cause that holds all who have it, and return those warnings."""
    rows = ((n, text) for n, report in enumerate(listed) for text in dict.fromkeys(report.warnings))
    told = set()
    for warning, same in group_by(rows, lambda row: row[1]).items():
        if same[1:] and (common := set.intersection(*(set(among[n]) for n, _ in same))):
            cause = shared[max(common) - 1]
            shared[max(common) - 1] = replace(
                cause, warnings=(*cause.warnings, (warning, len(same)))
            )
            told.add(warning)
    return told


def _causes(listed: Sequence[Report]) -> list[tuple[list[int], Cause]]:
    """Return each cause with the places of its reports.

    Those that fail come first, then those known to change results, then the most widespread.
    """
    occurrences = (
        _Occurrence(number, change, part)
        for number, report in enumerate(listed)
        for change in report.changes
        for part in change.parts
    )
    grouped = by_cause(
        occurrences, lambda o: o.edit, lambda o: [o.number], lambda o: o.change.failed
    )
    found = [(sorted(members), _cause(listed, edits)) for members, edits in grouped]

    def rank(pair: tuple[list[int], Cause]) -> tuple[bool, bool, int, list[int]]:
        members, cause = pair
        unproven = worst(cause.effects).outputs != OUTPUTS[0]
        return not cause.changes[0].failed, unproven, -len(members), members

    return sorted(found, key=rank)


def _cause(listed: Sequence[Report], edits: list[list[_Occurrence]]) -> Cause:
    """Return the cause that consists of these edits, each with all its occurrences."""
    in_report = group_by((one for same in edits for one in same), lambda one: one.number)
    members = sorted(in_report)
    first = min(members, key=lambda n: sum(len(change.lines) for change in listed[n].changes))
    effects = tuple(_own_effect(listed[n], in_report[n]) for n in members)
    breaking = (n for n in members if any(one.part.breaks_checkpoints for one in in_report[n]))
    broken = tuple(listed[n].checkpoints_load for n in breaking if not listed[n].checkpoints_load)
    changes = _changes(listed, first, {same[0].edit: same for same in edits}, effects)
    return Cause(tuple(listed[n] for n in members), tuple(changes), listed[first], effects, broken)


def _own_effect(report: Report, own: list[_Occurrence]) -> Effect:
    """Return the report's effect if it has no other cause, and else what these edits do."""
    edits = {one.edit for one in own}
    real = (change for change in report.changes if not change.is_harmless)
    if report.effect and all(edit_of(c, part) in edits for c in real for part in c.parts):
        return report.effect
    return worst(one.part.effect for one in own)


def _changes(
    listed: Sequence[Report],
    first: int,
    edits: dict[Hashable, list[_Occurrence]],
    effects: Sequence[Effect],
) -> Iterator[Change]:
    """Yield the example's changes, cut down to these edits and widened to the other snapshots."""
    is_shared, left = len(effects) > 1, set(edits)
    for change in listed[first].changes:
        parts = tuple(part for part in change.parts if edit_of(change, part) in left)
        if not parts:
            continue
        if parts != change.parts:
            text = worst(part.effect for part in parts if part.effect.text).text
            change = replace(change, parts=parts, effect=text if change.effect else "")
        if is_shared:
            keys = dict.fromkeys(edit_of(change, part) for part in parts)
            left.difference_update(keys)
            change = _widened(change, [one for key in keys for one in edits[key]], listed)
            if {effect.text for effect in effects} == {change.effect}:  # The heading tells it.
                change = replace(change, effect="")
        yield change


def _widened(change: Change, found: list[_Occurrence], listed: Sequence[Report]) -> Change:
    """Return a change with the modules and the effects of all its occurrences."""
    alike = [one.change for one in found]
    others = {module for one in alike for module in one.modules}.difference(change.modules)
    shown = {(edit_of(change, part), part.particulars) for part in change.parts}
    unlike = (one for one in found if (one.edit, one.part.particulars) not in shown)
    variants = {
        text: list(dict.fromkeys(run_wording.name(listed[one.number]) for one in same))
        for text, same in group_by(unlike, lambda one: one.part.particulars).items()
    }
    return replace(
        change,
        modules=(*change.modules, *sorted(others, key=natural)),
        class_name=change.class_name if len({one.class_name for one in alike}) == 1 else None,
        source=change.source if len({one.source for one in alike}) == 1 else None,
        effect=_effects(found),
        variants=change.variants + change_wording.variants(variants),
    )


def _effects(found: list[_Occurrence]) -> str:
    """Tell each kind of effect once, with its largest amount."""
    by_report = group_by(found, lambda one: one.number).values()
    effects = [worst(o.part.effect for o in same if o.part.effect.text) for same in by_report]
    kinds = group_by((effect for effect in effects if effect.text), lambda effect: effect.kind)
    texts = []
    for _, same in sorted(kinds.items(), key=lambda pair: (-len(pair[1]), pair[0])):
        text = max(same, key=lambda effect: effect.amount).text
        if len({effect.amount for effect in same}) > 1 and len({e.text for e in same}) > 1:
            text += " (the largest)"
        texts.append(text if len(same) == len(effects) else f"in {len(same):,}, {text}")
    return "; ".join(texts)
