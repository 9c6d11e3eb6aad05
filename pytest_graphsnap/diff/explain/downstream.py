"""Follows a target that differs downstream, to where the two sides may agree again.

A scale that moved from the scores to the query makes the product between them differ, and nothing
after it.
"""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from ...canonical.layouts import may_copy
from ...graph import ops
from ...graph.facts import facts
from ...graph.traversal import producers, reachable
from ...graph.types import tensors_in
from ...runtime.budget import FOR_A_REGION, Budget
from ...verify.answer import Answer, Aspect, Case, Different, Reason, Same, Unknown, is_plain
from .cuts import Cuts
from .evaluator import can_run
from .targets import Target, Targets
from .upstream import Attempt, Tester

#: How many unchanged operations a difference is followed through. One that only some trials show is
#: slow to find, so that each of its steps counts as several.
_MOST_STEPS, _RARE_STEP = 16, 4
#: The work that may go into regions which plainly differ. Each is larger than the last, and the one
#: that agrees has to be run in all trials.
_MOST_IN_VAIN = FOR_A_REGION // 12
#: A smaller difference cannot be relied on to change a choice, such as an argmax, in few trials.
_FAINT = 0.05
_MAY_HEAL = (
    Aspect.VALUES, Aspect.SHAPES, Aspect.GRADIENTS, Aspect.ALIASING, Aspect.STRIDES, Aspect.DRAWS,
    Aspect.BRANCH,
)  # fmt: skip
#: What shows only on hostile floats could be lost on the way, and so is never followed.
_FOLLOWED = (
    Case.ORDINARY, Case.FULL_MASK, Case.LEFT_PADDING, Case.HOLES, Case.EMPTY_ROW, Case.TRAINING,
    Case.OTHER_INTEGERS,
)  # fmt: skip


def may_heal(answer: Answer) -> bool:
    """Return whether a later node may undo what an answer found."""
    if isinstance(answer, Unknown):
        return answer.reason is Reason.CANNOT_RUN
    return isinstance(answer, Different) and answer.aspect in _MAY_HEAL and answer.case in _FOLLOWED


def _is_one_to_one(op: str) -> bool:
    known = facts(op)
    return known.regroups or known.reorders or known.injective


@dataclass(frozen=True)
class Followed:
    heals: bool
    #: The attempts at which the difference ends; or else those that failed, the largest last.
    attempts: list[Attempt]
    #: Whether the last attempt took in all that was still open.
    complete: bool = False


@dataclass
class _Walk:
    """The state of following one difference."""

    #: The cuts that are no longer taken as equal, so that regions go on past them.
    uncut: set[int]
    #: The cuts that read what this difference has changed.
    reached: set[int]
    #: The answers at the last cut that differed.
    latest: list[Answer]
    #: How many of the reached cuts are yet to be visited.
    open_ends: int = 1
    steps: int = 0
    in_vain: int = 0
    #: Whether it has gone through weights since the last edit. Only an edit can then undo it.
    mixed: bool = False
    agreeing: list[Attempt] = field(default_factory=list)
    failing: list[Attempt] = field(default_factory=list)

    def shows(self, aspect: Aspect, below: float = float("inf")) -> bool:
        witnesses = (answer for answer in self.latest if isinstance(answer, Different))
        return any(one.aspect is aspect and one.amount < below for one in witnesses)


class _Lost(Exception):
    """The difference does not heal. `complete` is as in `Followed`."""

    def __init__(self, complete: bool = False) -> None:
        self.complete = complete


class Follower:
    """Follows the cuts that `failed`, in the order of the graph."""

    def __init__(
        self, cuts: Cuts, targets: Targets, tester: Tester, budget: Budget, failed: Iterable[int]
    ) -> None:
        self._budget = budget
        self._cuts, self._targets, self._tester = cuts, targets, tester
        self._new = cuts.matching.new
        self._failed = set(failed)
        #: The cuts that differ, inside regions that agree as a whole.
        self._inside: set[int] = set()

    def follow(self, start: int, answers: list[Answer], ends_at_weights: bool) -> Followed:
        """Visit the cuts downstream of `start`, and return whether the sides agree again.

        `ends_at_weights` says that no later edit can undo this one once weights have mixed it.
        """
        order, walk = self._new.order, _Walk(set(self._inside), {start}, answers)
        # A later cut that failed may be the other half of the same rewrite.
        queued = {j for j in self._failed if order[j] >= order[start]}
        queue = sorted((order[j], j) for j in queued)
        try:
            while walk.open_ends:
                j = heapq.heappop(queue)[1]
                if j != start and j in walk.reached and self._tester.applies_weights(j):
                    if ends_at_weights:
                        raise _Lost
                    walk.mixed = True
                walk.mixed &= j not in self._failed
                if self._visit(j, walk, is_start=j == start):
                    for user in set(self._spread(j, walk)) - queued:
                        queued.add(user)
                        heapq.heappush(queue, (order[user], user))
        except _Lost as lost:
            return Followed(False, walk.failing, lost.complete)
        self._inside |= walk.uncut & walk.reached
        return Followed(True, walk.agreeing)

    def _visit(self, j: int, walk: _Walk, is_start: bool) -> bool:
        """Return whether the walk goes on past the cut `j`. Raises `_Lost` if it cannot heal."""
        was_tested = is_start and not walk.uncut and not self._may_absorb(j)
        is_sure = was_tested or walk.mixed or self._keeps_differences(j, walk.uncut)
        targets = [] if is_sure else self._targets_at(j, walk.uncut)
        if j in walk.reached:
            return self._reached_cut_differs(j, walk, targets)
        # Another edit, which gets a walk of its own. Until then, ordinary values are enough.
        agrees = [isinstance(self._tester.glance(t, walk.uncut), Same) for t in targets]
        return not (agrees and all(agrees)) and not self._is_final(j)

    def _reached_cut_differs(self, j: int, walk: _Walk, targets: list[Target]) -> bool:
        """Test a cut that the difference has reached. Without targets, it is sure to differ."""
        walk.open_ends -= 1
        if walk.shows(Aspect.STRIDES) and self._may_redirect_a_write(j):
            raise _Lost
        left = self._budget.left
        attempts = [self._tester.test(target, frozenset(walk.uncut), depth=1) for target in targets]
        wrong = [one for one in attempts if not isinstance(one.answer, Same)]
        if any(is_plain(one.answer) and not one.rarer for one in wrong):
            walk.in_vain += left - self._budget.left
        if attempts and not wrong:
            if walk.shows(Aspect.VALUES, below=_FAINT) and self._is_discrete(j):
                raise _Lost
            walk.agreeing += attempts
            return False
        self._go_on(j, walk, wrong)
        return True

    def _go_on(self, j: int, walk: _Walk, wrong: list[Attempt]) -> None:
        """Count a step past a cut that differs. Give up if it is one too many, or cannot heal."""
        answers = [one.answer for one in wrong]
        walk.failing += wrong
        walk.latest = answers or walk.latest
        rare = any(isinstance(one, Different) and one.case is not Case.ORDINARY for one in answers)
        walk.steps = 0 if j in self._failed else walk.steps + (_RARE_STEP if rare else 1)
        too_far = walk.steps > _MOST_STEPS or walk.in_vain > _MOST_IN_VAIN
        if too_far or not all(map(may_heal, answers)) or self._is_final(j):
            raise _Lost(complete=not walk.open_ends and len(wrong) == 1)

    def _spread(self, j: int, walk: _Walk) -> list[int]:
        """Stop taking the cut `j` as equal, and return the cuts that read it. May raise `_Lost`."""
        walk.uncut.add(j)
        users = list(self._cuts.after(j))
        if j in walk.reached:
            reordered = any(self._new.order[user] <= self._new.order[j] for user in users)
            if reordered or self._feeds_a_lone_branch(j):
                raise _Lost
            walk.open_ends += len(set(users) - walk.reached)
            walk.reached.update(users)
        return users

    def _targets_at(self, j: int, uncut: Container[int]) -> list[Target]:
        node, is_edited = self._new.nodes[j], j in self._cuts.edited
        if node.op in ops.BRANCHES:
            return list(self._targets.on_checks(uncut, self._new.home(j)))
        if can_run(node) or (is_edited and node.type is not None):
            return [self._targets.on_result(j)]
        return [] if is_edited else list(self._targets.on_operands(j, uncut))

    def _may_absorb(self, j: int) -> bool:
        """Return whether a cut's result may agree, although its operands were found to differ.

        `(2 * q) @ k` and `q @ (2 * k)` agree, and so does a clamp at 0 with and without a relu.
        """
        if j in self._cuts.edited:  # Its result is what was compared.
            return False
        node = self._new.nodes[j]
        keeps_all = _is_one_to_one(node.op) or self._tester.applies_weights(j) or not can_run(node)
        return not keeps_all or len(list(self._targets.on_operands(j))) > 1

    def _keeps_differences(self, j: int, uncut: Container[int]) -> bool:
        """Return whether a cut is sure to differ because exactly one of its operands does."""
        if j in self._failed or not _is_one_to_one(self._new.nodes[j].op):
            return False
        sides = zip(self._cuts.matching.sides, (self._cuts.matching.to_old[j], j))
        read = [self._cuts.pair(side, i) for side, at in sides for i in producers(side.nodes[at])]
        differing = sum(cut in uncut for cut in read)
        return None not in read and differing == 2  # One operand, counted on each side.

    def _is_discrete(self, j: int) -> bool:
        node = self._new.nodes[j]
        return facts(node.op).steps or not all(t.floating for t in tensors_in(node.type))

    def _may_redirect_a_write(self, j: int) -> bool:
        """A copy and a view have equal values, but only one of them shares a later write."""
        return may_copy(self._new.nodes[j].op) and self._new.draft.memory.written_after(j)

    def _is_final(self, j: int) -> bool:
        """Return whether a cut matters for its own sake, whatever comes after it."""
        matching, node = self._cuts.matching, self._new.nodes[j]
        for side, index in zip(matching.sides, (matching.to_old[j], j)):
            memory = side.draft.memory
            if any(memory.storage(o) in side.outside for o in memory.writes.get(index, ())):
                return True
        return node.op in ops.SINKS or not can_run(node)

    def _feeds_a_lone_branch(self, j: int) -> bool:
        """A branch with no partner was judged with this cut taken as equal, which it is not."""
        matching = self._cuts.matching

        def readers(index: int) -> Iterable[int]:
            return (
                i for i in matching.old.readers(index) if self._cuts.pair(matching.old, i) is None
            )

        reached = reachable([matching.to_old[j]], readers)
        return any(
            matching.old.nodes[i].op == "branch" and i not in matching.to_new for i in reached
        )
