"""Gives the report on one snapshot: on a verdict, or on a snapshot that has no counterpart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..diff.signature.signatures import Signatures
from ..diff.verdict import Verdict
from ..graph.collector import paused
from ..graph.paths import without_indices
from ..graph.snapshot import Snapshot
from ..verify.answer import Reason, Unknown
from .across_conditions import told_once
from .causes import Causes
from .findings import Findings
from .hunks import hunks
from .schema import Change, Effect, Report, ordered_kinds
from .wording import condition_wording, results_wording
from .wording.remark_wording import closing_remarks
from .wording.run_wording import CHECKPOINTS
from .wording.uncovered import blind_spots
from .wording.words import count, source_path

#: What a kind of change is about, where it leaves the outputs as they are.
_SUBJECTS = {
    "state": "the model's state",
    "interface": "the interface",
    "cost": "the cost",
    "init": "the weights that training starts from",
}


@paused()
def describe(verdict: Verdict, path: str = "") -> Report:
    """Return the report on two snapshots that were compared."""
    signatures, comparisons = Signatures(), verdict.comparisons
    each = {condition: Findings(comparison) for condition, comparison in comparisons.items()}
    joined = {c: hunks(each[c].found, comparisons[c].modules, signatures) for c in each}
    findings, first = told_once(joined, signatures), each[None]
    for finding in condition_wording.condition_findings(verdict.of_conditions):
        if finding.conditions and verdict.first.failed:  # Most likely it follows from that.
            sides = " -> ".join(text for _, text in finding.lines)
            first.warnings.append(f"{condition_wording.names_of(finding.conditions)}: {sides}")
        else:
            findings.append(finding)
    changes = Causes(verdict.new, signatures).changes(findings)
    effect = _effect(verdict, changes)
    if verdict.first.outputs == Unknown(Reason.REGROUPED):
        changes = [_without_trials(change) if change.failed else change for change in changes]
    remarks = [*closing_remarks(verdict.first, first.resized), *first.remarks] if changes else []
    return Report(
        path=path,
        status="changed" if changes else "unchanged",
        failed=verdict.failed,
        summary=_headline(verdict, changes),
        changes=tuple(_without_repeats(changes, effect)),
        effect=effect,
        checkpoints_load=verdict.first.checkpoints_load,
        parameters=(verdict.old.graph.parameter_count(), verdict.new.graph.parameter_count()),
        warnings=tuple(first.warnings),
        remarks=tuple(remarks),
        ignored=verdict.ignored,
        blind_spots=tuple(blind_spots(verdict.old, verdict.new)),
    )


def describe_snapshot(snapshot: Snapshot, path: str, status: str, failed: bool = False) -> Report:
    """Return the report on a snapshot that is added, removed, or the same to the letter."""
    size = snapshot.graph.parameter_count()
    report = Report(
        path, status, failed, "graph unchanged", blind_spots=tuple(blind_spots(snapshot))
    )
    if status not in ("added", "removed"):
        return replace(report, effect=Effect("same"), parameters=(size, size))
    parameters = (None, size) if status == "added" else (size, None)
    summary = f"snapshot {status}: {count(size, 'parameter')}"
    return replace(report, summary=summary, parameters=parameters)


def named_from(report: Report, root: Path | None) -> Report:
    """Return the report with its source files named from `root`, or from the current folder."""
    changes = (
        replace(c, source=(source_path(c.source[0], root), c.source[1])) if c.source else c
        for c in report.changes
    )
    return replace(report, changes=tuple(changes))


def _effect(verdict: Verdict, changes: Sequence[Change]) -> Effect:
    answer, condition = verdict.outputs()
    effect = results_wording.of_model(answer)
    kinds = ordered_kinds(change for change in changes if change.failed)
    subjects = " and ".join(_SUBJECTS[kind] for kind in kinds if kind in _SUBJECTS)
    if effect.outputs == "same":
        return (
            replace(effect, text=f"{effect.text}: only {subjects} changed") if subjects else effect
        )
    if condition:
        return replace(effect, text=f"{condition_wording.name_of(condition)}: {effect.text}")
    return effect


def _without_trials(change: Change) -> Change:
    parts = tuple(replace(part, effect=Effect()) for part in change.parts)
    return replace(change, effect="", parts=parts)


def _without_repeats(changes: Sequence[Change], effect: Effect) -> list[Change]:
    """Leave out a change's effect where the report's second line tells it."""
    failing = [change for change in changes if change.failed]
    alone = len(failing) == 1 and not failing[0].is_rewrite
    return [
        replace(change, effect="")
        if change.failed and (alone or change.effect == effect.text)
        else change
        for change in changes
    ]


def _headline(verdict: Verdict, changes: Sequence[Change]) -> str:
    """Return the first line, which starts with "graph changed" exactly when the gate fails."""
    loads, failing = verdict.first.checkpoints_load, [c for c in changes if c.failed]
    if not changes:
        return "graph unchanged"
    if failing:
        parts = [f"graph changed: {_extent(failing)}", _parameters(verdict)]
    else:
        kinds = ", ".join(ordered_kinds(changes))
        parts = [f"graph passes with {count(len(changes), 'note')} ({kinds})"]
    if not loads or (failing and any(entry.saved for entry in verdict.old.graph.state.values())):
        parts.append(CHECKPOINTS[loads])
    return "; ".join(parts)


def _extent(failing: Sequence[Change]) -> str:
    """Return "2 changes in 13 modules (compute, state)"."""
    modules = {module for change in failing for module in change.modules}
    noun = "layer" if len(set(map(without_indices, modules))) == 1 else "module"
    spread = f" in {count(len(modules), noun)}" if len(modules) > len(failing) else ""
    return f"{count(len(failing), 'change')}{spread} ({', '.join(ordered_kinds(failing))})"


def _parameters(verdict: Verdict) -> str:
    before, after = verdict.old.graph.parameter_count(), verdict.new.graph.parameter_count()
    if before == after:
        return f"parameters unchanged at {after:,}"
    return f"parameters {before:,} -> {after:,} ({after - before:+,})"
