"""Pairs the recordings of two snapshots by condition, and compares each pair."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from ..graph.conditions import Condition, Raises, Unrecorded, Varied, When
from ..graph.literals import literal_numbers
from ..graph.snapshot import Recording, Snapshot
from ..graph.types import Type
from ..text.general_code import GeneralCode
from ..text.older.comparable import comparable
from ..verify.answer import Reason, Same, Unknown
from .compare import Comparison, compare
from .differences import NodeDifference
from .effects import outputs_of
from .evidence import Evaluated
from .judge import Judged, judge
from .policy import Policy

#: None if the snapshot does not have the condition.
Outcome = Recording | Raises | Unrecorded | None
_BY_THE_TEST = (When.SAMPLED, When.OWN, When.AT)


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
    #: Whether the model, and not the test, is why: an axis is refused, or lost or gained formulas.
    axes_changed: bool = False


def compare_conditions(old: Snapshot, new: Snapshot, policy: Policy) -> Compared:
    def pair(a: Recording, b: Recording) -> Comparison:
        sides = comparable(replace(old, recordings=(a,)), replace(new, recordings=(b,)))
        return compare(*sides, policy)

    before, after = _outcomes(old), _outcomes(new)
    if not (old.varied and new.varied):
        return Compared(pair(old.as_tested, new.as_tested), {}, (), True)
    resized = old.varied.sizes != new.varied.sizes
    changed = any((n in _free(old)) != (n in _free(new)) for n in old.varied.sizes)
    changed |= not old.varied.sizes.keys() <= new.varied.sizes.keys()
    if (resized and policy.fails("interface")) or (changed and policy.fails("compute")):
        # Each condition would only repeat that.
        return Compared(pair(*_at_one_size(old, new)), {}, (), True, changed)
    if resized:  # The samples and the neighbours of other sizes are others too.
        before, after = (
            {c: o for c, o in own.items() if c in other or c.when not in _BY_THE_TEST}
            for own, other in ((before, after), (after, before))
        )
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
    return Compared(first, others, tuple(unpaired), resized, changed)


def by_formulas(snapshot: Snapshot, conditions: list[Condition]) -> list[Recording]:
    if not conditions:
        return []
    general = GeneralCode(snapshot)
    found = ((c, general.at(c.resolved(general.sizes))) for c in conditions)
    return [
        Recording(r.forward, r.joint, condition=c, step=r.step and r.step.outline())
        for c, r in found
        if r
    ]


def _free(snapshot: Snapshot) -> set[str]:
    """Return the axes that have formulas."""
    sampled = (c for c in _outcomes(snapshot) if c.when is When.SAMPLED)
    return {name for condition in sampled for name, _ in condition.sizes}


def _in_view_of(
    first: Comparison, found: Comparison, condition: Condition, policy: Policy
) -> Comparison:
    """Judge again where trials at one size say too much or too little about this condition."""
    single = condition.when is When.AT and all(size == 1 for _, size in condition.sizes)
    halved = condition.when in (When.BFLOAT16, When.AUTOCAST)
    blind = _seen_at_first(first, found) if single else []

    def again(one: Judged) -> Judged:
        difference, evidence = one.difference, one.evidence
        if halved and one.is_rewrite and _loses_bits(one):
            return judge(difference, None, policy)  # 13 positions are exact in it, and 600 not.
        if isinstance(evidence, Evaluated) and evidence in blind:
            return judge(difference, replace(evidence, answer=Same(0)), policy)
        return one

    judged = tuple(map(again, found.judged))
    if judged == found.judged:
        return found
    return replace(found, judged=judged, outputs=outputs_of(judged, lambda: found.outputs))


def _seen_at_first(first: Comparison, found: Comparison) -> list[Evaluated]:
    """An axis of one hides what a rewrite does along it, which the first trials did see.

    Return the regions that the trials are blind to, and that hold only calls of that rewrite.
    """
    cleared = {call for one in first.judged if one.is_rewrite for call in _calls(one)}
    regions: dict[Evaluated, bool] = {}
    for one in found.judged:
        evidence, calls = one.evidence, _calls(one)
        if isinstance(evidence, Evaluated) and isinstance(answer := evidence.answer, Unknown):
            known = bool(calls) and answer.reason is Reason.BLIND and calls <= cleared
            regions[evidence] = regions.get(evidence, True) and known
    return [evidence for evidence, known in regions.items() if known]


def _calls(judged: Judged) -> set[Hashable]:
    """Return the operation on each side, and the numbers that it computes with."""
    one, found = judged.difference, set[Hashable]()
    if not isinstance(one, NodeDifference):
        return found
    for at, (side, index) in enumerate(zip(one.matching.sides, (one.old, one.new))):
        if index is not None:
            node = side.nodes[index]
            numbers = {n for n in literal_numbers(node) if abs(n) not in (0, 1)}
            found |= {(at, node.module, node.op, node.modes, n) for n in (None, *numbers)}
    return found


def _loses_bits(judged: Judged) -> bool:
    one = judged.difference
    if not isinstance(one, NodeDifference) or one.inherited or one.old is None or one.new is None:
        return False
    return (one.matching.old.nodes[one.old].dtype, one.node.dtype) == ("float32", "bfloat16")


def _outcomes(snapshot: Snapshot) -> dict[Condition, Outcome]:
    recorded = {r.condition: r for r in snapshot.recordings if r.condition}
    return {**recorded, **(snapshot.varied or Varied()).graphless}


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
