"""Tries one claim: on free values first, and then with more of what really produces them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from ...graph import ops
from ...graph.facts import facts
from ...graph.modes import NO_GRAD
from ...graph.values import Ref, State
from ...runtime.budget import OVERHEAD, Refused
from ...runtime.question import Question
from ...verify.answer import Answer, Aspect, Different, Reason, Same, Unknown, is_plain
from . import side_effects
from .cuts import Cuts, Key
from .domains import Origins
from .evaluator import Evaluator, can_run
from .extraction import Writer
from .subgraphs import Claim, Cone, TooLarge, cone_of

#: How many cuts are given up to make both sides read the same values, and how many times the
#: region then grows by the producers of its leaves.
_BALANCE, _DEPTH = 16, 3
_MOST_ENCLOSED = 1_000
#: The work of writing one node into a question, and as how many nodes an empty one counts.
_WRITING, _LEAST = 6 * OVERHEAD, 10
_PRECISION = (Aspect.LOWER_PRECISION, Aspect.HIGHER_PRECISION)


@dataclass(frozen=True)
class Attempt:
    answer: Answer
    #: None if they were too large to collect.
    cones: tuple[Cone, Cone] | None = None
    #: A witness from a wider region, which agrees on the ordinary values that tell this one apart.
    rarer: Different | None = None


class _Everything:
    def __contains__(self, _: object) -> bool:
        return True


class Prover:
    def __init__(self, cuts: Cuts, evaluator: Evaluator, is_joint: bool, with_joint: bool) -> None:
        self._cuts, self._evaluator = cuts, evaluator
        self._is_joint, self._with_joint = is_joint, with_joint
        self._origins = {side: Origins(side) for side in cuts.matching.sides}

    def cones(self, claim: Claim, uncut: Container[int] = ()) -> tuple[Cone, Cone] | None:
        old, new = self._cuts.matching.sides
        try:
            return cone_of(self._cuts, old, claim.old, uncut), cone_of(
                self._cuts, new, claim.new, uncut
            )
        except TooLarge:
            return None

    def can_afford(self, claims: int) -> bool:
        """Whether the budget is enough even to write down so many claims about one node each."""
        return self._evaluator.budget.covers(claims * _WRITING * (_LEAST + 2))

    def attempt(
        self, claim: Claim, uncut: frozenset[int] = frozenset(), depth: int = _DEPTH
    ) -> Attempt:
        first = self._once(claim, uncut)
        if first.cones and _may_be_impossible(first.answer):
            for wider in self._wider(claim, uncut, first.cones, depth):
                if isinstance((attempt := self._once(claim, wider)).answer, Same):
                    return attempt
                if is_plain(first.answer) and isinstance(attempt.answer, Different):
                    first = (
                        first if is_plain(attempt.answer) else replace(first, rarer=attempt.answer)
                    )
        return first

    def _wider(
        self, claim: Claim, uncut: frozenset[int], cones: tuple[Cone, Cone] | None, depth: int
    ) -> Iterator[frozenset[int]]:
        """Yield other sets of cuts to give up, the smallest first."""
        tried = {uncut}
        for step in range(depth + 1):
            if cones is None or self._evaluator.budget.exhausted:
                return
            for wider in (
                uncut,
                self._balanced(claim, uncut, cones),
                uncut | self._enclosed(cones),
            ):
                yield from [wider] * (wider not in tried)
                tried.add(wider)
            uncut = uncut | self._producers(cones)
            cones = self.cones(claim, uncut) if step < depth and uncut not in tried else None

    def _enclosed(self, cones: tuple[Cone, Cone]) -> set[int]:
        """Return the cuts between the region's own nodes and its leaves, which are not free."""
        side, inside = cones[1].side, cones[1].nodes
        start = min(map(side.order.__getitem__, inside), default=len(side.sequence))
        upstream = [value.index for value, _ in cones[1].keys if isinstance(value, Ref)]
        seen: set[int] = set()
        while upstream and len(seen) < _MOST_ENCLOSED:
            if (index := upstream.pop()) not in seen and side.order[index] >= start:
                seen.add(index)
                upstream += [ref.index for ref in ops.value_refs(side.nodes[index])]
        between = set(inside)
        for index in sorted(seen, key=side.order.__getitem__):
            if any(ref.index in between for ref in ops.value_refs(side.nodes[index])):
                between.add(index)
        found = {j for j in between - inside if self._cuts.pair(side, j) is not None}
        nodes = [side.nodes[j] for j in found]
        can_open = all(can_run(node) and not side_effects.is_of_the_loss(node) for node in nodes)
        return found if can_open and not upstream else set()

    def glance(self, claim: Claim, uncut: Container[int] | None = None) -> Answer:
        """Say how far apart the sides are on ordinary values; by default, from the inputs."""
        cones = self.cones(claim, _Everything() if uncut is None else uncut)
        return self._ask(claim, cones, only_measure=True) if cones else Unknown(Reason.TOO_LARGE)

    def _once(self, claim: Claim, uncut: frozenset[int]) -> Attempt:
        cones = self.cones(claim, uncut)
        if cones is None:
            return Attempt(Unknown(Reason.TOO_LARGE))
        answer = self._ask(claim, cones)
        if isinstance(answer, Same) or (
            isinstance(answer, Different) and answer.aspect is not Aspect.VALUES
        ):
            answer = side_effects.hazard(claim, cones, self._cuts, self._with_joint) or answer
        return Attempt(answer, cones)

    def _ask(self, claim: Claim, cones: tuple[Cone, Cone], only_measure: bool = False) -> Answer:
        if all(self._reads_own_weights(cone, other) for cone, other in (cones, cones[::-1])):
            return Unknown(Reason.OTHER_WEIGHTS)
        if any(map(self._is_sampled, cones)):
            return Unknown(Reason.NOT_PURE, "flex_attention")
        readers = [cones[1].side.nodes[reader] for _, reader in claim.new.reads]
        stopped = bool(readers) and all(NO_GRAD in node.modes for node in readers)
        with_gradients = not (self._is_joint or stopped or side_effects.has_custom_gradient(cones))
        try:
            self._evaluator.budget.next_question()
            self._evaluator.budget.spend(
                _WRITING * (_LEAST + sum(len(cone.nodes) for cone in cones))
            )
            question = Writer(self._cuts, self._origins, claim, with_gradients).question(cones)
        except TooLarge:
            return Unknown(Reason.TOO_LARGE)
        except Refused as refusal:
            return refusal.answer
        if not only_measure and any(
            map(side_effects.strides_are_read, cones, (claim.old, claim.new))
        ):
            question = replace(question, about_strides=True)
        return self._evaluator.answer(_without_hidden_dropouts(question, cones), only_measure)

    def _is_sampled(self, cone: Cone) -> bool:
        read = (value.index for value, _ in cone.keys if isinstance(value, Ref))
        samples = self._origins[cone.side].samples
        return bool(samples) and not samples.isdisjoint((*cone.nodes, *read))

    def _reads_own_weights(self, cone: Cone, other: Cone) -> bool:
        """Whether it reads a parameter that the other model lacks, or has by another name."""
        tensors = (value for value, _ in cone.keys if isinstance(value, State))
        weights = filter(self._origins[cone.side].is_parameter, tensors)
        return any(cone.side.state_key(one.path) not in other.side.entries for one in weights)

    def _balanced(
        self, claim: Claim, uncut: frozenset[int], cones: tuple[Cone, Cone]
    ) -> frozenset[int]:
        """Give up the cuts that only one side reads, the latest first, since it may be computed
        from what the other side reads."""
        order, wider = self._cuts.matching.new.order, uncut
        for _ in range(_BALANCE):
            old, new = ({_pair_of(key) for key in cone.keys.values()} for cone in cones)
            one_sided = [j for j in old ^ new if j is not None and self._can_open(j)]
            if not one_sided:
                return wider
            wider |= {max(one_sided, key=order.__getitem__)}
            if not (found := self.cones(claim, wider)):
                break
            cones = found
        return uncut

    def _producers(self, cones: tuple[Cone, Cone]) -> set[int]:
        """Return the cuts that may be bounded or related. One that applies weights is neither."""
        new = self._cuts.matching.new
        keys = (key for cone in cones for key in cone.keys.values())
        pairs = map(_pair_of, keys)
        return {
            j
            for j in pairs
            if j is not None
            and self._can_open(j)
            and not any(
                isinstance(o, State) and self._origins[new].is_parameter(o) for o in new.operands[j]
            )
        }

    def _can_open(self, j: int) -> bool:
        """Two draws are two, even where each alone looks the same; so are two idle dropouts."""
        node = self._cuts.matching.new.nodes[j]
        free = self._origins[self._cuts.matching.new].is_free
        floats = any(map(free, [Ref(j), *(Ref(j, (at,)) for at in range(2))])) or node.type is None
        unique = ops.draws(node) or facts(node.op).dropout or side_effects.is_of_the_loss(node)
        return floats and can_run(node) and not unique


def _pair_of(key: Key) -> int | None:
    """Return the cut to give up in order to see how a value came about."""
    return key.write if key.write is not None else key.source if type(key.source) is int else None


def _may_be_impossible(answer: Answer) -> bool:
    """Whether values that the model could never have here may be what told the sides apart."""
    if isinstance(answer, Unknown):
        return answer.reason in (
            Reason.CANNOT_RUN,
            Reason.TURNED_OFF,
            Reason.NOT_PURE,
            Reason.NO_TORCH,
            Reason.NO_MEMORY,
        )
    return isinstance(answer, Different) and answer.aspect not in (
        *_PRECISION,
        Aspect.BREAKS_BACKWARD,
    )


def _without_hidden_dropouts(question: Question, cones: tuple[Cone, Cone]) -> Question:
    """Outside training, fused attention is not told its rate of dropout, so that is unknown."""
    sides = []
    for program, cone, hidden in zip(question.sides, cones, side_effects.idle_dropouts(cones)):
        names = {cone.side.nodes[index].name for index in hidden}
        nodes = (
            node.calling(node.op, *node.args, p=0.0, training=False) if node.name in names else node
            for node in program.nodes
        )
        sides.append(replace(program, nodes=tuple(nodes)) if names else program)
    return replace(question, old=sides[0], new=sides[1])
