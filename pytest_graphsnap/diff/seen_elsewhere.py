"""Lets a rewrite that one call is too small to verify borrow the evidence of a larger call.

With one token, no trial can see what attention does. A call with more has run the same rewrite.
"""

from __future__ import annotations

from collections.abc import Hashable, Set
from dataclasses import replace

from ..graph.literals import literal_numbers
from ..verify.answer import Reason, Same, Unknown
from .compare import Comparison
from .differences import NodeDifference
from .effects import outputs_of
from .evidence import Evaluated
from .judge import Judged, judge
from .policy import Policy


def verified_calls(comparison: Comparison) -> set[Hashable]:
    """Return the calls in the regions that were shown to compute the same."""
    return {call for one in comparison.judged if one.is_rewrite for call in _calls(one)}


def in_view_of(verified: Set[Hashable], found: Comparison, policy: Policy) -> Comparison:
    """Judge again each region that its trials were blind to, if it holds only `verified` calls."""
    covered: dict[Evaluated, bool] = {}
    for one in found.judged:
        evidence, calls = one.evidence, _calls(one)
        if isinstance(evidence, Evaluated) and isinstance(answer := evidence.answer, Unknown):
            known = bool(calls) and answer.reason is Reason.BLIND and calls <= verified
            covered[evidence] = covered.get(evidence, True) and known

    def again(one: Judged) -> Judged:
        if isinstance(one.evidence, Evaluated) and covered.get(one.evidence):
            return judge(one.difference, replace(one.evidence, answer=Same(0)), policy)
        return one

    if not any(covered.values()):
        return found
    judged = tuple(map(again, found.judged))
    return replace(found, judged=judged, outputs=outputs_of(judged, lambda: found.outputs))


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
