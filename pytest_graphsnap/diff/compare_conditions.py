"""Pairs the recordings of two snapshots by condition, and compares each pair."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from ..graph.conditions import Condition, Raises, When
from ..graph.literals import literal_numbers
from ..graph.resizing import same_graphs
from ..graph.snapshot import Recording, Snapshot
from ..text.older.comparable import comparable
from ..verify.answer import Reason, Same, Unknown
from .compare import Comparison, compare
from .condition_pairs import ConditionPairs
from .differences import AxesChanged, ConditionChanged, NodeDifference, Result
from .dropped_guards import assuming, covered_guards
from .effects import outputs_of
from .evidence import Evaluated
from .explain.evaluator import Evaluator
from .judge import Judged, judge
from .policy import Policy
from .verdict import Verdict


def compare_conditions(old: Snapshot, new: Snapshot, policy: Policy) -> Verdict:
    comparer, others = _Comparer(old, new, policy), dict[Condition, Comparison]()
    if old.varied and new.varied:
        pairs = ConditionPairs(old, new)
        first = comparer.compare(*pairs.first)
        judged = [] if pairs.aligned else [_other_axes(old, new, pairs.lost_an_axis, policy)]
        # Where the axes fail, each condition would only repeat that.
        rest = {} if any(one.failed for one in judged) else pairs.others
    else:
        first = comparer.compare(old.as_tested, new.as_tested)
        judged, rest = [_other_axes(old, new, False, policy)], {}
    for condition, (was, now) in rest.items():
        if isinstance(was, Recording) and isinstance(now, Recording):
            if was.step != now.step or not same_graphs(was, now):
                found = comparer.compare(was, now)
                others[condition] = _in_view_of(first, found, condition, policy)
        elif type(was) is not type(now):
            judged.append(_unpaired(condition, was, now, policy))
    old, new = old.with_main(first.old.main), new.with_main(first.new.main)
    return Verdict(old, new, first, others, tuple(judged))


def _other_axes(old: Snapshot, new: Snapshot, lost_an_axis: bool, policy: Policy) -> Judged:
    kinds = frozenset({"compute", "interface"} if lost_an_axis else {"interface"})
    return judge(AxesChanged(kinds=kinds, before=old.varied, after=new.varied), None, policy)


def _unpaired(condition: Condition, was: Result, now: Result, policy: Policy) -> Judged:
    computes = condition.optional or isinstance(was, Raises) or isinstance(now, Raises)
    kinds = frozenset({"compute" if computes else "interface"})
    found = ConditionChanged(kinds=kinds, condition=condition, before=was, after=now)
    return judge(found, None, policy)


class _Comparer:
    """Compares recordings of two snapshots, all within one budget for evaluation."""

    def __init__(self, old: Snapshot, new: Snapshot, policy: Policy) -> None:
        self._sides, self._policy, self._evaluator = (old, new), policy, Evaluator(policy.evaluate)
        self._guards = covered_guards(old, new), covered_guards(new, old)

    def compare(self, *recordings: Recording) -> Comparison:
        old, new = (
            replace(side, recordings=(assuming(guards, recording),))
            for side, guards, recording in zip(self._sides, self._guards, recordings)
        )
        return compare(*comparable(old, new), self._policy, self._evaluator)


def _in_view_of(
    first: Comparison, found: Comparison, condition: Condition, policy: Policy
) -> Comparison:
    """Judge again where trials at one size say too little about this condition."""
    single = condition.when is When.AT and all(size == 1 for _, size in condition.sizes)
    blind = _seen_at_first(first, found) if single else []

    def again(one: Judged) -> Judged:
        if isinstance(one.evidence, Evaluated) and one.evidence in blind:
            return judge(one.difference, replace(one.evidence, answer=Same(0)), policy)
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
    for side, index in one.ends:
        node, is_old = side.nodes[index], side is one.matching.old
        numbers = {n for n in literal_numbers(node) if abs(n) not in (0, 1)}
        found |= {(is_old, node.module, node.op, node.modes, n) for n in (None, *numbers)}
    return found
