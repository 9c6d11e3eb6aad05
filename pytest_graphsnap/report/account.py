"""Gives an account of a comparison: its causes, and remarks on the whole."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..diff import differences as d
from ..diff.compare import Comparison
from ..diff.evidence import Follows
from ..diff.judge import Status
from ..diff.match.matching import Matching
from ..graph import ops
from ..graph.collector import paused
from ..graph.modes import BACKWARD
from ..graph.regions import cuts
from ..graph.snapshot import Recording
from ..verify.answer import Same
from .causes import gather
from .findings import Findings, is_real
from .pictures.views import real_in_forward, views_of
from .verdict import Verdict, ordered_kinds
from .wording.results_wording import outputs_word, results_text
from .wording.words import count

#: Below this share of matched nodes, two graphs of some size are called unrelated.
_RELATED = 0.25
_SUBJECTS = {
    "state": "the checkpoint",
    "interface": "the interface",
    "cost": "the cost",
    "init": "the weights that training starts from",
}


@paused()
def verdict_on(comparison: Comparison) -> Verdict:
    findings = Findings(comparison)
    changes = gather(findings.found, comparison.new, comparison.modules)
    failing = [change for change in changes if change.failed]
    results = results_text(comparison.outputs)
    if isinstance(comparison.outputs, Same):
        subjects = [_SUBJECTS[kind] for kind in ordered_kinds(failing) if kind in _SUBJECTS]
        results += f": only {' and '.join(subjects)} changed" * bool(subjects)
    # One cause needs its effect told once.
    alone = len(failing) == 1 and not failing[0].is_rewrite
    changes = [
        replace(c, effect="") if c.failed and (alone or c.effect == results) else c for c in changes
    ]
    remarks = [*_on_the_forward_pass(comparison, findings.resized), *findings.remarks]
    remarks += _on_collectives(comparison.old.main, comparison.new.main)
    return Verdict(
        comparison.old,
        comparison.new,
        any(one.failed for one in comparison.judged),
        tuple(changes),
        comparison.checkpoints_load,
        outputs_word(comparison.outputs),
        results,
        tuple(remarks) if changes else (),
        tuple(findings.warnings) if changes else (),
        sum(one.status is Status.IGNORED for one in comparison.judged),
        tuple(views_of(comparison)),
    )


def _on_the_forward_pass(comparison: Comparison, resized: int) -> list[str]:
    matching, remarks = comparison.matching, list[str]()
    if matching is None:
        return remarks
    sizes = len(matching.old.sequence), len(matching.new.sequence)
    if min(sizes) > 50 and len(matching.to_new) < _RELATED * min(sizes):
        remarks.append(
            f"summary: the graphs have little in common; only {len(matching.to_new):,} of "
            f"{sizes[0]:,} old and {sizes[1]:,} new nodes pair up"
        )
    followed = resized + sum(one.evidence is Follows.SIZES for one in comparison.judged)
    if followed and any(one.failed and is_real(one) for one in comparison.judged):
        verb = "follows" if followed == 1 else "follow"
        remarks.append(f"{count(followed, 'shape or dtype change')} {verb} from the above")
    return remarks + (_lost_cuts(matching) if _may_lose_cuts(comparison, matching) else [])


def _may_lose_cuts(comparison: Comparison, matching: Matching) -> bool:
    """Other literals alone leave the flow as it was, and cuts are slow to find."""
    literals = all(isinstance(one.difference, d.ArgumentChanged) for one in comparison.judged)
    return bool(real_in_forward(comparison)) and not (literals and matching.in_step)


def _lost_cuts(matching: Matching) -> list[str]:
    old, new = (side.draft.graph for side in matching.sides)
    remaining = {crossing for _, crossing in cuts(new)}
    # A cut that has only moved past a node put in behind it is still there.
    for index in sorted(remaining - matching.to_old.keys()):
        remaining.update(ref.index for ref in ops.value_refs(new.nodes[index]))
    # What the model now returns is the end of the chain, and no cut.
    remaining.update(ref.index for ref in ops.value_refs(new.nodes[-1]))
    kept = (matching.to_new.get(crossing) for _, crossing in cuts(old))
    lost = [matching.new.nodes[j].name for j in kept if j is not None and j not in remaining]
    places = ", ".join(lost[:3]) + (f" and {len(lost) - 3:,} more" if len(lost) > 3 else "")
    return [f"this removes {count(len(lost), 'cut')} between regions: after {places}"] * bool(lost)


def _totals(recording: Recording) -> dict[tuple[str, str, int], tuple[int, int]]:
    calls: Counter[tuple[str, str, int]] = Counter()
    sizes: Counter[tuple[str, str, int]] = Counter()
    later = [n for n in recording.joint.nodes if BACKWARD in n.modes] if recording.joint else []
    for phase, nodes in (("forward", recording.forward.nodes), ("backward", later)):
        for one in (one for node in nodes if node.tags for one in ops.collectives(node)):
            calls[phase, one.name, one.group] += 1
            sizes[phase, one.name, one.group] += one.size or 0
    return {key: (calls[key], sizes[key]) for key in calls}


def _on_collectives(old: Recording, new: Recording) -> list[str]:
    before, after = _totals(old), _totals(new)
    remarks = []
    for key in before | after if before != after else ():
        sides = (totals.get(key, (0, 0)) for totals in (before, after))
        was, now = (f"{count(calls, 'call')}, {count(size, 'byte')}" for calls, size in sides)
        remarks.append(f"collectives, {key[0]} {key[1]} in a group of {key[2]}: {was} -> {now}")
    return remarks
