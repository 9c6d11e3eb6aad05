"""Tests one target: on free values first, and then with more of what really produces them."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from ...graph import ops
from ...graph.facts import facts
from ...graph.modes import NO_GRAD
from ...graph.traversal import producers, reachable
from ...graph.values import Operand, Ref, State
from ...relations.rewrite.sides import Rewrite
from ...runtime.budget import OVERHEAD
from ...runtime.program import Program
from ...verify.answer import Answer, Aspect, Different, Reason, Refused, Same, Unknown, is_plain
from ...verify.leaves import Leaf
from . import side_effects
from .cuts import Cuts, Key
from .domains import Domains
from .evaluator import Evaluator, can_run
from .extraction import Extraction
from .subgraphs import Region, Subgraph, subgraph_for
from .targets import Target

#: How many cuts are given up to make both sides read the same values, and how many times the
#: region then grows by the producers of its leaves.
_BALANCE, _DEPTH = 16, 3
_MOST_ENCLOSED = 1_000
#: The work of extracting one node, and as how many nodes an empty region counts.
_EXTRACTING, _LEAST = 6 * OVERHEAD, 10
#: More of the real producers cannot change these answers.
_SETTLED = (Aspect.LOWER_PRECISION, Aspect.HIGHER_PRECISION, Aspect.BREAKS_BACKWARD)
#: With more of them, these may go away: both sides may turn out to be the same operations.
_UNSETTLED = (
    Reason.CANNOT_RUN, Reason.TURNED_OFF, Reason.NOT_PURE, Reason.NO_TORCH, Reason.NO_MEMORY,
)  # fmt: skip


@dataclass(frozen=True)
class Attempt:
    """The answer for a target in one region."""

    answer: Answer
    #: None if it was too large to collect.
    region: Region | None = None
    #: A witness from a larger region, which agrees on the ordinary values that tell this one apart.
    rarer: Different | None = None


class Tester:
    """Evaluates targets. `with_joint` says that the backward pass is compared by itself."""

    def __init__(
        self, cuts: Cuts, evaluator: Evaluator, with_gradients: bool, with_joint: bool
    ) -> None:
        self._cuts, self._evaluator = cuts, evaluator
        self._with_gradients, self._with_joint = with_gradients, with_joint
        self._new = cuts.matching.new
        self._domains = {side: Domains(side, cuts.has_changed) for side in cuts.matching.sides}

    def region(self, target: Target, uncut: Container[int] = ()) -> Region | None:
        """Return a target's region, unless it is too large."""
        old, new = self._cuts.matching.sides
        try:
            before = subgraph_for(self._cuts, old, target.old, uncut)
            return before, subgraph_for(self._cuts, new, target.new, uncut)
        except Refused:
            return None

    def can_afford(self, targets: int) -> bool:
        """Return whether the budget is enough even to extract so many regions of one node each."""
        return targets * _EXTRACTING * (_LEAST + 2) <= self._evaluator.budget.left

    def applies_weights(self, j: int) -> bool:
        """Return whether a node computes with a parameter, and does not just view it."""
        reads = any(map(self._domains[self._new].is_parameter, self._new.operands[j]))
        return reads and not ops.is_view(self._new.nodes[j].op)

    def test(
        self, target: Target, uncut: frozenset[int] = frozenset(), depth: int = _DEPTH
    ) -> Attempt:
        """Evaluate a target. If it differs, that may be on values which the model cannot have, so
        try larger regions too."""
        first = self._attempt(target, uncut)
        if not (first.region and _is_unsettled(first.answer)):
            return first
        blind = None
        for larger in self._larger(target, uncut, first.region, depth):
            attempt = self._attempt(target, larger)
            if isinstance(found := attempt.answer, Same):
                return attempt
            if isinstance(found, Unknown) and found.reason is Reason.BLIND:
                blind = blind or attempt  # Its trials agree, so the first witness cannot occur.
            if is_plain(first.answer) and isinstance(found, Different) and not is_plain(found):
                first = replace(first, rarer=found)
        return blind or first

    def glance(self, target: Target, uncut: Container[int]) -> Answer:
        """Compare a target on ordinary values only."""
        return self._ask(target, self.region(target, uncut), quick=True)

    def whole(self, outputs: Target, live: Mapping[Hashable, Any] | None = None) -> Answer:
        """Run both graphs from their inputs, on ordinary values or else on the `live` tensors."""
        region = self.region(outputs, range(len(self._new.nodes)))
        answer = self._ask(outputs, region, quick=True, live=live)
        if not (region and isinstance(answer, Different)):
            return answer
        stand_ins = (
            self._domains[one.side].constant(value)
            and not self._domains[one.side].stored_values(value)
            for one in region
            for value in one.state
        )
        return replace(answer, at_outputs=live is not None or not any(stand_ins))

    def _attempt(self, target: Target, uncut: frozenset[int]) -> Attempt:
        region = self.region(target, uncut)
        answer = self._ask(target, region)
        other_values = isinstance(answer, Different) and answer.aspect is Aspect.VALUES
        if region and not (other_values or isinstance(answer, Unknown)):
            answer = (
                side_effects.side_effect(target, region, self._cuts, self._with_joint) or answer
            )
        return Attempt(answer, region)

    def _ask(
        self,
        target: Target,
        region: Region | None,
        quick: bool = False,
        live: Mapping[Hashable, Any] | None = None,
    ) -> Answer:
        if region is None:
            return Unknown(Reason.TOO_LARGE)
        if all(map(self._reads_own_weights, region, region[::-1])):
            return Unknown(Reason.OTHER_WEIGHTS)
        if any(map(self._is_in_flex_attention, region)):
            return Unknown(Reason.NOT_PURE, "flex_attention")
        readers = [self._new.nodes[reader] for _, reader in target.new.reads]
        stopped = bool(readers) and all(NO_GRAD in node.modes for node in readers)
        learns = self._with_gradients and not (stopped or side_effects.has_custom_gradient(region))
        extraction, budget = (
            Extraction(self._cuts, self._domains, target, learns),
            self._evaluator.budget,
        )
        try:
            budget.next_region()
            budget.spend(_EXTRACTING * (_LEAST + sum(len(one.indices) for one in region)))
            rewrite = _without_hidden_dropouts(extraction.rewrite(region))
        except Refused as refusal:
            return refusal.answer
        if live is not None:
            found = map(partial(self._live_tensor, live), extraction.new_values, rewrite.leaves)
            given = tuple((at, tensor) for at, tensor in enumerate(found) if tensor is not None)
            if len(given) < len(rewrite.leaves) or not given:
                return Unknown(Reason.OTHER_INPUTS)
            rewrite = replace(rewrite, given=given)
        if not quick and any(map(side_effects.strides_are_read, region, target.sides)):
            rewrite = replace(rewrite, about_strides=True)
        return self._evaluator.answer(rewrite, quick)

    def _live_tensor(self, live: Mapping[Hashable, Any], value: Operand | None, leaf: Leaf) -> Any:
        """Return the test's own tensor for a leaf, or None if it has none of that type."""
        if value is None:
            return None
        key = value.path if isinstance(value, State) else self._new.nodes[value.index].args
        tensor, recorded = live.get(key), (f"torch.{leaf.type.dtype}", leaf.type.shape)
        fits = tensor is not None and (str(tensor.dtype), tensor.shape) == recorded
        return tensor if fits else None

    def _is_in_flex_attention(self, subgraph: Subgraph) -> bool:
        samples = self._domains[subgraph.side].flex_samples
        return bool(samples) and not samples.isdisjoint((*subgraph.indices, *subgraph.sources))

    def _reads_own_weights(self, mine: Subgraph, other: Subgraph) -> bool:
        """Return whether it reads a parameter that has no partner in the other model."""
        weights = filter(self._domains[mine.side].is_parameter, mine.state)
        return any(mine.side.state_key(one.path) not in other.side.entries for one in weights)

    # Larger regions, each given by the cuts that it gives up.

    def _larger(
        self, target: Target, uncut: frozenset[int], region: Region | None, depth: int
    ) -> Iterator[frozenset[int]]:
        """Yield other sets of cuts to give up, the smallest first."""
        tried = {uncut}
        for step in range(depth + 1):
            if region is None or self._evaluator.budget.exhausted:
                return
            balanced = self._balanced(target, uncut, region)
            for larger in (uncut, balanced, uncut | self._enclosed(region[1])):
                if larger not in tried:
                    tried.add(larger)
                    yield larger
            uncut |= self._producers(region)
            region = self.region(target, uncut) if step < depth and uncut not in tried else None

    def _balanced(self, target: Target, uncut: frozenset[int], region: Region) -> frozenset[int]:
        """Give up the cuts that only one side reads, the latest first, since it may be computed
        from what the other side reads."""
        larger = uncut
        for _ in range(_BALANCE):
            old, new = (set(map(_cut_of, subgraph.keys.values())) for subgraph in region)
            one_sided = [j for j in old ^ new if j is not None and self._can_give_up(j)]
            if not one_sided:
                return larger
            larger |= {max(one_sided, key=self._new.order.__getitem__)}
            if not (found := self.region(target, larger)):
                break
            region = found
        return uncut

    def _enclosed(self, new: Subgraph) -> set[int]:
        """Return the cuts that are computed from the region's own nodes, and so are not free."""
        side = self._new
        start = min(map(side.order.__getitem__, new.indices), default=len(side.sequence))

        def later(indices: list[int]) -> list[int]:
            return [index for index in indices if side.order[index] >= start]

        walk = reachable(later(new.sources), lambda at: later(producers(side.nodes[at])))
        above = set(islice(walk, _MOST_ENCLOSED))
        between = reachable(new.indices, lambda at: above.intersection(side.draft.users(at)))
        found = {j for j in set(between) - new.indices if self._cuts.pair(side, j) is not None}
        nodes = [side.nodes[j] for j in found]
        can_open = all(can_run(node) and not side_effects.starts_backward(node) for node in nodes)
        return found if can_open and len(above) < _MOST_ENCLOSED else set()

    def _producers(self, region: Region) -> set[int]:
        """Return the cuts that may be bounded or related. One that applies weights is neither."""
        cuts = {_cut_of(key) for subgraph in region for key in subgraph.keys.values()}
        return {
            j
            for j in cuts
            if j is not None and self._can_give_up(j) and not self.applies_weights(j)
        }

    def _can_give_up(self, j: int) -> bool:
        """Return whether a cut may be computed inside a region.

        A random operation may not: two draws that look the same would get the same value. Nor may
        a dropout that is off, which draws in training.
        """
        node, is_free = self._new.nodes[j], self._domains[self._new].is_free
        is_leaf = node.type is None or any(is_free(Ref(j, item)) for item in ((), (0,), (1,)))
        unique = ops.draws(node) or facts(node.op).dropout or side_effects.starts_backward(node)
        return is_leaf and can_run(node) and not unique


def _cut_of(key: Key) -> int | None:
    """Return the cut to give up in order to see how a value came about."""
    return key.write if key.write is not None else key.source if type(key.source) is int else None


def _is_unsettled(answer: Answer) -> bool:
    if isinstance(answer, Unknown):
        return answer.reason in _UNSETTLED
    return isinstance(answer, Different) and answer.aspect not in _SETTLED


def _without_hidden_dropouts(rewrite: Rewrite) -> Rewrite:
    """Outside training, fused attention is not told its rate of dropout. So where one side is
    fused, leave out the other's dropout of the attention weights."""
    old, new = (sum("scaled_dot_product" in node.op for node in p.own) for p in rewrite.sides)
    if old < new:
        return replace(rewrite, old=_without_attention_dropout(rewrite.old))
    return replace(rewrite, new=_without_attention_dropout(rewrite.new)) if new < old else rewrite


def _without_attention_dropout(program: Program) -> Program:
    def viewed(at: int) -> list[int]:
        is_view = at >= program.start and ops.is_view(program.node(at).op)
        return producers(program.node(at))[:1] if is_view else []

    def is_softmax(at: int) -> bool:
        return at >= program.start and program.node(at).op == "torch.softmax"

    return program.with_nodes({
        at: node.calling(node.op, *node.args, p=0.0, training=False)
        for at, node in program.indexed()
        if facts(node.op).dropout and not ops.draws(node)
        if any(map(is_softmax, reachable(producers(node), viewed)))
    })  # fmt: skip
