"""Pairs the recordings of two snapshots by condition, and compares each pair."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..graph.conditions import Condition, Raises, Unrecorded, Varied, When
from ..graph.snapshot import Recording, Snapshot
from ..graph.types import Type
from ..runtime.answer import Reason, Same, Unknown
from ..text.format1 import comparable
from ..text.other_sizes import by_formulas
from .compare import Comparison, compare
from .differences import NodeDifference
from .evidence import Evaluated
from .judge import Judged, judge
from .outputs import outputs_of
from .policy import Policy

#: None if the snapshot does not have the condition.
Outcome = Recording | Raises | Unrecorded | None


@dataclass(frozen=True)
class Unpaired:
    """A condition under which at most one side has a graph."""

    condition: Condition
    before: Outcome
    after: Outcome

    @property
    def kind(self) -> str:
        sides = (self.before, self.after)
        computes = self.condition.optional or any(isinstance(side, Raises) for side in sides)
        return "compute" if computes else "interface"


@dataclass(frozen=True, repr=False)
class Compared:
    first: Comparison
    #: Those that are not the same to the letter.
    others: Mapping[Condition, Comparison]
    unpaired: tuple[Unpaired, ...]
    #: Whether one side has no `vary=`, or other free axes.
    varies_otherwise: bool


def compare_conditions(old: Snapshot, new: Snapshot, policy: Policy) -> Compared:
    def pair(a: Recording, b: Recording) -> Comparison:
        sides = comparable(replace(old, recordings=(a,)), replace(new, recordings=(b,)))
        return compare(*sides, policy)

    before, after = _outcomes(old), _outcomes(new)
    if not (old.varied and new.varied):
        a, b = _as_tested(old, before), _as_tested(new, after)
        return Compared(pair(a, b), {}, (), True)
    resized = old.varied.sizes != new.varied.sizes
    if resized and policy.fails("interface"):  # Each condition would only repeat that.
        return Compared(pair(*_at_one_size(old, new)), {}, (), True)
    if resized:
        before, after = ({c: o for c, o in x.items() if not c.sizes} for x in (before, after))
    if any(condition.when is When.OWN for condition in after):  # The test may have other sizes.
        before = {c: o for c, o in before.items() if c.when is not When.OWN or c in after}
    for snapshot, own, other in ((old, before, after), (new, after, before)):
        wanted = [c for c in other if c.optional and c not in own]
        own.update({r.condition: r for r in by_formulas(snapshot, wanted) if r.condition})
    first, others, unpaired = pair(old.main, new.main), {}, []
    for condition in after | before:
        was, now = before.get(condition), after.get(condition)
        if isinstance(was, Recording) and isinstance(now, Recording):
            if not _identical(was, now):
                others[condition] = _in_view_of(first, pair(was, now), condition, policy)
        elif type(was) is not type(now):
            unpaired.append(Unpaired(condition, was, now))
    return Compared(first, others, tuple(unpaired), resized)


def _in_view_of(
    first: Comparison, found: Comparison, condition: Condition, policy: Policy
) -> Comparison:
    """Judge again where trials at one size say too much or too little about this condition."""
    cleared = {one.difference.module for one in first.judged if one.is_rewrite}
    single = condition.when is When.AT and all(size == 1 for _, size in condition.sizes)
    halved = condition.when in (When.BFLOAT16, When.AUTOCAST)

    def again(one: Judged) -> Judged:
        difference, evidence = one.difference, one.evidence
        if halved and one.is_rewrite and _loses_bits(one):
            return judge(difference, None, policy)  # 13 positions are exact in it, and 600 not.
        if single and isinstance(evidence, Evaluated) and difference.module in cleared:
            # An axis of one hides what a rewrite does along it, which the first trials did see.
            answer = evidence.answer
            if isinstance(answer, Unknown) and answer.reason is Reason.BLIND:
                return judge(difference, replace(evidence, answer=Same(0)), policy)
        return one

    judged = tuple(map(again, found.judged))
    if judged == found.judged:
        return found
    return replace(found, judged=judged, outputs=outputs_of(judged, lambda: found.outputs))


def _loses_bits(judged: Judged) -> bool:
    one = judged.difference
    if not isinstance(one, NodeDifference) or one.inherited or one.old is None or one.new is None:
        return False
    return (one.matching.old.nodes[one.old].dtype, one.node.dtype) == ("float32", "bfloat16")


def _outcomes(snapshot: Snapshot) -> dict[Condition, Outcome]:
    recorded = {r.condition: r for r in snapshot.recordings if r.condition}
    return {**recorded, **(snapshot.varied or Varied()).graphless}


def _as_tested(snapshot: Snapshot, outcomes: Mapping[Condition, Outcome]) -> Recording:
    """Return what a snapshot without `vary=` would hold, as far as that is known."""
    for condition, own in outcomes.items():
        if condition.when is When.OWN and isinstance(own, Recording):
            return replace(snapshot.main, forward=own.forward, joint=own.joint)
    return snapshot.main


def _at_one_size(old: Snapshot, new: Snapshot) -> tuple[Recording, Recording]:
    """Where only one side has formulas for an axis, have them give the other side's sizes."""
    if moved := _at_sizes_of(new, old):
        return old.main, moved
    return _at_sizes_of(old, new) or old.main, new.main


def _at_sizes_of(snapshot: Snapshot, other: Snapshot) -> Recording | None:
    def inputs(recording: Recording) -> list[Type]:
        return [node.type for node in recording.forward.nodes if node.op == "input"]

    sizes = tuple((other.varied or Varied()).sizes.items())
    for found in by_formulas(snapshot, [Condition(When.EXACTLY, sizes)]):
        if inputs(found) == inputs(other.main):
            return replace(snapshot.main, forward=found.forward, joint=found.joint)
    return None


def _identical(a: Recording, b: Recording) -> bool:
    """To Python, 1 equals 1.0 and True; their texts differ."""

    def arguments(recording: Recording) -> str:
        nodes = (*recording.forward.nodes, *(recording.joint.nodes if recording.joint else ()))
        return repr([(node.args, node.kwargs) for node in nodes])

    return a == b and arguments(a) == arguments(b)
