"""Words for several snapshots at once, which every format shares."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath

from ...diff.group_by import group_by
from ...diff.policy import COST
from ...graph.paths import last_part, without_indices
from ..grouping import by_cause
from ..schema import STATUSES, Cause, Change, Effect, Report, Single
from .change_wording import note
from .words import count

#: By whether checkpoints load.
CHECKPOINTS = {
    True: "existing checkpoints still load",
    False: "existing checkpoints no longer load",
    None: "existing checkpoints load only if the model's load hook maps their keys",
}
_OUTPUTS = {"differ": "differ", "unknown": "may differ", "same": "are the same"}
_REWRITTEN = "rewritten: computes the same in every trial, at the recorded sizes"
_MOST_NAMED = 3
_WIDTH = 100


def tally(reports: Sequence[Report]) -> str:
    """Return "2 changed, 1 added, 9 unchanged"."""
    found = Counter(report.status for report in reports)
    parts = [
        count(found[status], status) if status == "error" else f"{found[status]:,} {status}"
        for status in STATUSES
        if found[status]
    ]
    return ", ".join(parts) or "no snapshots"


def conclusion(reports: Sequence[Report]) -> str:
    failed = sum(report.failed for report in reports)
    return f"the gate fails on {count(failed, 'snapshot')}" if failed else "the gate passes"


def state(report: Report) -> str:
    return "accepted" if report.accepted else "fails" if report.failed else "passes"


def title(number: int, cause: Cause) -> str:
    return f"cause {number}, in {count(len(cause.reports), 'snapshot')}"


def consequences(cause: Cause) -> str:
    """Return "outputs differ in 20, may differ in 4; existing checkpoints still load".

    It tells what this cause does, and nothing of what others do in the same snapshots.
    """
    said, total = [_results(cause.effects)], len(cause.reports)
    for loads, number in Counter(cause.broken).items():
        said.append(CHECKPOINTS[loads] + (f" in {number:,}" if number < total else ""))
    if not cause.broken and all(report.checkpoints_load for report in cause.reports):
        said.append(CHECKPOINTS[True])
    elif not cause.broken and any(report.checkpoints_load is False for report in cause.reports):
        said.append("it breaks no checkpoint")
    return "; ".join(said)


def _results(effects: Sequence[Effect]) -> str:
    said, *others = {effect.text for effect in effects}
    if said and not others:
        return said
    found = Counter(effect.outputs for effect in effects)
    shares = [
        verb if found[key] == len(effects) else f"{verb} in {found[key]:,}"
        for key, verb in _OUTPUTS.items()
        if found[key]
    ]
    seen = all(effect.at_outputs for effect in effects if effect.outputs == "differ")
    return f"{'outputs' if seen and found['same'] == 0 else 'its results'} {', '.join(shares)}"


def name(report: Report) -> str:
    return PurePath(report.path).stem


def rows_of_names(reports: Sequence[Report]) -> Iterator[str]:
    """Name the snapshots under their folders."""
    for folder, same in group_by(reports, lambda r: PurePath(r.path).parent.as_posix()).items():
        row = f"in {folder}/:"
        for at, stem in enumerate(map(name, same), 1):
            if at > 1 and len(row) + len(stem) + 2 > _WIDTH:
                yield row
                row = " "
            row += f" {stem}," if at < len(same) else f" {stem}"
        yield row


def remarks(report: Report) -> list[str]:
    """Return all that follows the changes of a snapshot."""
    found = [*report.warnings, *report.remarks]
    if report.ignored:
        found.append(f"{count(report.ignored, 'difference')} in ignored modules")
    return found


def own_remarks(single: Single) -> list[str]:
    """Return a pointer to the shared causes of a snapshot, and the remarks that those leave."""
    found = remarks(replace(single.report, warnings=single.warnings))
    if not single.causes:
        return found
    *others, last = map(str, single.causes)
    causes = f"causes {', '.join(others)} and {last}" if others else f"cause {last}"
    return [f"and {causes}, above", *found]


def warnings(cause: Cause) -> list[str]:
    total = len(cause.reports)
    return [text if n == total else f"in {n:,}: {text}" for text, n in cause.warnings]


def notes(causes: Sequence[Cause], whole: bool = False) -> dict[str, list[str]]:
    """Return one line for each change that passes, under the names of its snapshots.

    A note shows no code, so those that would read alike are one, as are rewrites in modules of
    one name.
    """

    def reading(pair: tuple[Cause, Change]) -> Hashable:
        change = pair[1]
        if change.is_rewrite:
            return change.kinds, min(last_part(without_indices(m)) for m in change.modules)
        return change.kinds, change.title, change.lines[:1]

    pairs = ((cause, change) for cause in causes for change in cause.changes)
    found = by_cause(pairs, reading, lambda pair: (report.path for report in pair[0].reports))
    named: dict[str, list[str]] = defaultdict(list)
    for paths, alike in sorted(found, key=lambda one: (-len(one[0]), sorted(one[0]))):
        for same in alike:
            change = same[0][1]
            modules = tuple(dict.fromkeys(module for _, one in same for module in one.modules))
            if change.is_rewrite and (same[1:] or len(paths) > 1) and COST not in change.kinds:
                change = replace(change, effect=_REWRITTEN)
            named[_some(sorted(paths), whole)].append(note(replace(change, modules=modules)))
    return named


def labelled(lines: dict[str, list[str]]) -> list[str]:
    """Put the name of its snapshots before each line."""
    return [f"{names}: {line}" for names, its in lines.items() for line in its]


def _some(paths: Sequence[str], whole: bool) -> str:
    if len(paths) == 1:
        return paths[0]
    names = [PurePath(path).stem for path in paths]
    shown = names if whole or len(names) <= _MOST_NAMED else [*names[:_MOST_NAMED], "..."]
    return f"{count(len(paths), 'snapshot')} ({', '.join(shown)})"
