"""Pairs the recordings of two snapshots by condition, and compares each pair."""

from __future__ import annotations

from dataclasses import replace

from ..graph.conditions import Condition, Raises, When
from ..graph.resizing import same_graphs
from ..graph.snapshot import Recording, Snapshot
from ..text.older.comparable import comparable
from .compare import Comparison, compare
from .condition_pairs import ConditionPairs
from .differences import AxesChanged, ConditionChanged, Result
from .dropped_guards import assuming, covered_guards
from .explain.evaluator import Evaluator
from .judge import Judged, judge
from .policy import Policy
from .seen_elsewhere import in_view_of, verified_calls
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
                if condition.when is When.AT and all(size == 1 for _, size in condition.sizes):
                    found = in_view_of(verified_calls(first), found, policy)
                others[condition] = found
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
