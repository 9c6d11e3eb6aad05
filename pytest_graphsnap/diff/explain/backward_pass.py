"""Says which differences of two joint graphs only mirror those of the forward graphs.

torch derives its own backward operations from the forward ones, so they are judged through those.
What the user's code does in the backward pass never is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from ...graph import ops
from ...graph.facts import facts
from ...graph.modes import BACKWARD, CUSTOM_BACKWARD, CUSTOM_GRAD, HOOK, RECOMPUTE
from ...graph.node import Node
from ...graph.tags import Flag, PartOf
from ...graph.traversal import producers
from ...graph.values import Operand, Ref
from ...verify.answer import Same, Unknown
from ..differences import (
    Added,
    ArgumentRenamed,
    Difference,
    FlagChanged,
    Moved,
    NodeDifference,
    OutputChanged,
    Removed,
    Rewired,
)
from ..evidence import Evaluated, Evidence, Follows, Respelled
from ..match.matching import Matching
from ..match.module_map import ModuleMap, layers_around
from ..match.side import Side

_RESIZING = frozenset({"shape", "dtype", "interface", "state", "sharding"})


class Mirror:
    """Built from the differences of the `forward` graphs, and the evidence on those."""

    def __init__(
        self,
        forward: Matching,
        found: Iterable[Difference],
        evidence: Mapping[Difference, Evidence],
        modules: ModuleMap,
    ) -> None:
        self._modules = modules
        real = [d for d in found if not isinstance(d, ArgumentRenamed | FlagChanged)]
        self._any = bool(real)
        self._touched = {one.module for one in real if not isinstance(one, Moved)}
        # A rewrite may change sizes within itself, and nowhere else.
        rewrites = {
            d
            for d in real
            if isinstance(e := evidence.get(d), Evaluated) and isinstance(e.answer, Same)
        }
        self._kinds = {kind for one in real if one not in rewrites for kind in one.kinds}
        self._reshaped = any(isinstance(one, OutputChanged) for one in real if one not in rewrites)
        self._has_custom = any(
            CUSTOM_GRAD in ops.counted_modes(n) for side in forward.sides for n in side.nodes
        )
        #: Where an autograd.Function came or went in a rewrite, whose gradients were not evaluated.
        self._unchecked = {
            one.module
            for one in rewrites
            if isinstance(one, NodeDifference) and any(CUSTOM_GRAD in n.modes for n in one.nodes)
        }

    def explained(self, found: list[NodeDifference]) -> dict[Difference, Follows]:
        """Return those differences of the joint graphs that need no verdict of their own."""
        if not found:
            return {}
        joint = found[0].matching
        users = any(HOOK in n.modes for side in joint.sides for n in side.nodes) or self._has_custom
        forward_part = Counter(_call(one) for one in found if BACKWARD not in one.node.modes)
        recomputing = set.intersection(*(_recomputing(side) for side in joint.sides))
        evidence: dict[Difference, Follows] = {}
        for one in found:
            node = one.node
            if Flag.VALUE_DEPENDENT in node.tags:
                evidence[one] = Follows.VALUES
            elif self._only_goes_along(one):
                evidence[one] = Follows.FORWARD_PASS
            elif RECOMPUTE in node.modes:
                in_step = isinstance(one, Added | Removed) or forward_part[_call(one)] > 0
                if (in_step and self._was_edited(one, recomputing)) or self._is_whole_module(one):
                    evidence[one] = Follows.FORWARD_PASS
            elif self._any and self._is_derived(one, users):
                evidence[one] = Follows.FORWARD_PASS
        return evidence

    def _only_goes_along(self, one: NodeDifference) -> bool:
        """Whether only a node's module differs, or sizes that the forward graph has changed."""
        resized = one.sizes_only and not self._kinds.isdisjoint(_RESIZING)
        return one.inherited or resized or isinstance(one, Moved)

    def _was_edited(self, one: NodeDifference, recomputing: set[str]) -> bool:
        """Whether a recomputed node is in a module that changed, and that both graphs recompute."""
        restores_a_generator = ops.draws(one.node) and not one.node.tagged(PartOf)
        edited = _layer(one.module) in recomputing and one.module in self._touched
        return edited and not restores_a_generator

    def _is_whole_module(self, one: NodeDifference) -> bool:
        """Whether it came or went with its module, which the forward graph shows."""
        root = self._modules.removed_root if one.new is None else self._modules.added_root
        return (
            isinstance(one, Added | Removed)
            and one.module in self._touched
            and bool(root(one.node.module))
        )

    def _is_derived(self, one: NodeDifference, with_users_code: bool) -> bool:
        """Whether the forward graphs' differences account for it.

        `with_users_code` says that either graph has a hook or an autograd.Function.
        """
        node = one.node
        if CUSTOM_BACKWARD in node.modes or HOOK in node.modes or one.module in self._unchecked:
            return False
        if "sharding" in one.kinds:
            return "sharding" in self._kinds or self._is_whole_module(one)
        if isinstance(one, OutputChanged):  # Which inputs get a gradient.
            return bool(self._kinds & {"compute", "gradient", "interface"}) and not with_users_code
        if _is_loss(node):
            return self._reshaped or bool(self._kinds & _RESIZING)
        if not with_users_code:
            return True
        # A custom backward that returns None, or returns its gradients in another order, has no
        # node of its own that differs. It shows only in where the gradients go.
        if node.op == "accumulate":
            return _hands_on_as_before(one)
        if isinstance(one, Rewired):
            return one.module in self._touched and _follows_unmatched_nodes(one)
        return one.module in self._touched or "gradient" in self._kinds


def _call(one: NodeDifference) -> Hashable:
    """Return a key that an edit shares with its copy in the recomputed forward pass."""
    sides = zip(one.matching.sides, (one.old, one.new))
    return (
        type(one).__name__,
        one.module,
        *(index is not None and side.calls[index] for side, index in sides),
    )


def _layer(module: str) -> str:
    return next(iter(layers_around(module)), "")


def _recomputing(side: Side) -> set[str]:
    return {_layer(side.home(i)) for i in side.sequence if RECOMPUTE in side.nodes[i].modes}


def _is_loss(node: Node) -> bool:
    """The loss is no part of the forward graph, so its operations belong to no node of that."""
    moves = ops.is_view(node.op) or facts(node.op).copies or node.op in ("accumulate", "gradient")
    return not (node.module or moves or node.tagged(PartOf))


def _follows_unmatched_nodes(one: Rewired) -> bool:
    """Whether each operand that was replaced is a removed node, or gave way to an added one."""
    matching = one.matching

    def is_unmatched(side: Side, value: Operand) -> bool:
        return isinstance(value, Ref) and matching.pair_of(side, value.index) is None

    return all(any(map(is_unmatched, matching.sides, pair)) for pair in one.operands)


def _hands_on_as_before(one: NodeDifference) -> bool:
    """Whether each summand that both sides have is passed on as often as it was."""
    joint = one.matching
    summands = (joint.pair_of(side, i) for side, at in one.ends for i in producers(side.nodes[at]))
    for j in (j for j in summands if j is not None):
        if _passes(joint, joint.old, joint.to_old[j]) != _passes(joint, joint.new, j):
            return False
    return not isinstance(one, Rewired) or _follows_unmatched_nodes(one)


def _passes(joint: Matching, side: Side, index: int) -> int:
    """Count the sums and the matched nodes that read a gradient."""
    users = side.draft.users(index)
    return sum(
        side.nodes[u].op == "accumulate" or joint.pair_of(side, u) is not None for u in users
    )


def respelled(
    rest: list[NodeDifference], evidence: Mapping[Difference, Evidence]
) -> dict[Difference, Evidence]:
    """Explain what could not be evaluated, where one forward operation runs as other ATen ones."""

    def is_builtin(node: Node) -> bool:
        own = node.tagged(PartOf) or node.op == "accumulate"
        return bool(own) and set(node.modes) <= {BACKWARD} and not ops.collectives(node)

    derived = [one for one in rest if is_builtin(one.node)]
    modules = {one.module for one in derived if BACKWARD not in one.node.modes}
    return {
        one: Respelled()
        for one in derived
        if one.module in modules
        and (not isinstance(e := evidence.get(one), Evaluated) or isinstance(e.answer, Unknown))
    }
