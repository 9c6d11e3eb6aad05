"""Follows a claim that failed downstream, to where the two sides may agree again.

A scale that moved from the scores to the query makes the product between them differ, and nothing
after it.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable
from dataclasses import dataclass

from ...canonical.layouts import may_copy
from ...graph import ops
from ...graph.facts import facts
from ...graph.node import Node
from ...graph.types import tensors_in
from ...runtime.steps import is_stepwise
from ...verify.answer import Answer, Aspect, Case, Different, Reason, Same, Unknown
from .cuts import Cuts
from .evaluator import can_run
from .targets import Claims
from .upstream import Attempt, Prover

#: How many unchanged operations a difference is followed through.
_MOST_STEPS = 16
_INJECTIVE = ("torch.add", "torch.sub", "torch.cat", "F.linear", "F.dropout")
_MAY_HEAL = (
    Aspect.VALUES,
    Aspect.SHAPES,
    Aspect.GRADIENTS,
    Aspect.ALIASING,
    Aspect.STRIDES,
    Aspect.DRAWS,
    Aspect.BRANCH,
)
#: What shows only on hostile floats could be lost on the way, and so is never followed.
_FOLLOWED = (
    Case.ORDINARY, Case.FULL_MASK, Case.LEFT_PADDING, Case.HOLES, Case.EMPTY_ROW, Case.TRAINING,
    Case.OTHER_INTEGERS,
)  # fmt: skip


def may_heal(answer: Answer) -> bool:
    if isinstance(answer, Unknown):
        return answer.reason is Reason.CANNOT_RUN
    return isinstance(answer, Different) and answer.aspect in _MAY_HEAL and answer.case in _FOLLOWED


def _is_faint(answer: Answer) -> bool:
    """Whether it is too small to be sure of changing a choice, such as an argmax, in few trials."""
    return isinstance(answer, Different) and answer.aspect is Aspect.VALUES and answer.amount < 0.05


def _is_of_layout(answer: Answer) -> bool:
    return isinstance(answer, Different) and answer.aspect is Aspect.STRIDES


def _is_discrete(node: Node) -> bool:
    return not all(result.floating for result in tensors_in(node.type)) or is_stepwise(node)


@dataclass(frozen=True)
class Followed:
    holds: bool
    #: The attempts at which the difference ends; or else those that failed, the widest last.
    attempts: list[Attempt]
    #: Whether the last attempt took in all that was still open.
    complete: bool = False


class Widening:
    def __init__(self, cuts: Cuts, claims: Claims, prover: Prover, failed: Iterable[int]) -> None:
        self._cuts, self._claims, self._prover = cuts, claims, prover
        self._new = cuts.matching.new
        #: The pairs whose claims failed and that have not been followed yet, the first at the end.
        self._waiting = sorted(failed, key=self._new.order.__getitem__, reverse=True)
        self._failed = set(self._waiting)
        #: The pairs that differ, inside regions that hold as a whole.
        self._inside: frozenset[int] = frozenset()

    def next_pair(self) -> int | None:
        return self._waiting.pop() if self._waiting else None

    def follow(self, start: int, first: list[Answer]) -> Followed:
        order, closing, steps = self._new.order, list[Attempt](), 0
        uncut, mine = set(self._inside), {start}
        heap, queued, later = [(order[start], start)], {start}, list(self._waiting)
        open_ends, witnesses = 1, list[Attempt]()
        faint, relaid = any(map(_is_faint, first)), any(map(_is_of_layout, first))
        while open_ends:
            # Another failed claim before this one may be the other half of the same rewrite.
            while later and order[later[-1]] <= heap[0][0]:
                if (j := later.pop()) not in queued:
                    queued.add(j)
                    heapq.heappush(heap, (order[j], j))
            j = heapq.heappop(heap)[1]
            open_ends -= j in mine
            if relaid and j in mine and self._may_redirect_a_write(j):
                return Followed(False, witnesses)
            tried = j == start and not uncut and not self._may_regroup(j)
            known = tried or self._keeps_differences(j, uncut)
            attempts = [] if known else self._attempts(j, frozenset(uncut), j in mine)
            wrong = [one for one in attempts if not isinstance(one.answer, Same)]
            if attempts and not wrong:
                if faint and j in mine and _is_discrete(self._new.nodes[j]):
                    return Followed(False, witnesses)
                closing += attempts * (j in mine)
                continue
            if j in mine:
                witnesses += wrong
                faint = any(_is_faint(one.answer) for one in wrong) if wrong else faint
                relaid = any(_is_of_layout(one.answer) for one in wrong) if wrong else relaid
                # A difference that only some trials show is slow to find, and is given up sooner.
                rare = any(
                    getattr(one.answer, "case", Case.ORDINARY) is not Case.ORDINARY for one in wrong
                )
                steps = steps + (4 if rare else 1) if j not in self._failed else 0
                hopeless = not all(may_heal(one.answer) for one in wrong) or self._is_final(j)
                if hopeless or steps > _MOST_STEPS:
                    return Followed(False, witnesses, not open_ends and len(wrong) == 1)
            elif self._is_final(j):
                continue
            uncut.add(j)
            for user in self._cuts.after(j):
                if order[user] <= order[j] and j in mine:
                    return Followed(False, witnesses)  # The sides run in different orders.
                if user not in queued:
                    queued.add(user)
                    heapq.heappush(heap, (order[user], user))
                if j in mine and user not in mine:
                    mine.add(user)
                    open_ends += 1
            if j in mine and self._feeds_a_lone_branch(j):
                return Followed(False, witnesses)
        self._inside |= uncut & mine
        return Followed(True, closing)

    def _may_regroup(self, j: int) -> bool:
        """Whether a pair has been asked only about its operands, several of which differ."""
        return j not in self._cuts.edited and len(list(self._claims.on_operands(j))) > 1

    def _keeps_differences(self, j: int, uncut: Container[int]) -> bool:
        """Whether a pair differs if one operand does, so that it need not be evaluated."""
        node = self._new.nodes[j]
        known = facts(node.op)
        if j in self._failed or not (known.regroups or known.reorders or node.op in _INJECTIVE):
            return False
        sides = zip(self._cuts.matching.sides, (self._cuts.matching.to_old[j], j))
        pairs = [
            self._cuts.pair(side, r.index)
            for side, at in sides
            for r in ops.value_refs(side.nodes[at])
        ]
        return None not in pairs and sum(pair in uncut for pair in pairs) == 2

    def _may_redirect_a_write(self, j: int) -> bool:
        """A copy and a view have equal values, but only one of them shares a later write."""
        return may_copy(self._new.nodes[j].op) and self._new.draft.memory.written_after(j)

    def _is_final(self, j: int) -> bool:
        """Whether a pair matters for its own sake, so that nothing later can make up for it."""
        matching, node = self._cuts.matching, self._new.nodes[j]
        for side, index in zip(matching.sides, (matching.to_old[j], j)):
            memory = side.draft.memory
            if any(memory.storage(o) in side.outside for o in memory.writes.get(index, ())):
                return True
        return node.op in ops.SINKS or not can_run(node)

    def _feeds_a_lone_branch(self, j: int) -> bool:
        """A branch with no partner was judged with this pair as a cut, which it is not."""
        old, i = self._cuts.matching.old, self._cuts.matching.to_old[j]
        pending, seen = [i], {i}
        for index in pending:
            if old.nodes[index].op == "branch" and index not in self._cuts.matching.to_new:
                return True
            fresh = [
                u for u in old.readers(index) if u not in seen and self._cuts.pair(old, u) is None
            ]
            seen.update(fresh)
            pending += fresh
        return False

    def _attempts(self, j: int, uncut: frozenset[int], thorough: bool) -> list[Attempt]:
        """Another claim's difference only needs a glance, since it has a turn of its own."""
        claims, node = self._claims, self._new.nodes[j]
        if node.op in ("branch", "expect"):
            wanted = list(claims.on_checks(uncut, self._new.home(j)))
        elif node.type is None and j in self._cuts.edited:
            return []
        elif node.type is None or (not can_run(node) and j not in self._cuts.edited):
            wanted = list(claims.on_operands(j, uncut))
        else:
            wanted = [claims.on_result(j)]
        if not thorough:
            return [Attempt(self._prover.glance(claim, uncut)) for claim in wanted]
        return [self._prover.attempt(claim, uncut, depth=1) for claim in wanted]
