"""A second opinion: whether two graphs that do not pair up node for node compute the same.

Each value gets a number from its operation and its operands' numbers, so a result computed once
or twice, here or in another module, has one number.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from ..graph import ops
from ..graph.facts import facts
from ..graph.model import Entry
from ..graph.modes import Autocast, Modes
from ..graph.node import Node
from ..graph.tags import Flag, GradientOf, PartOf, Tags
from ..graph.types import TensorType
from ..graph.values import Make, Operand, Ref, Value, items_of
from .side import Side


def counted_tags(node: Node) -> Tags:
    return tuple(
        [
            t
            for t in node.tags
            if not isinstance(t, PartOf | GradientOf)
            and t not in (Flag.GLOBAL, Flag.VALUE_DEPENDENT)
        ]
    )


def counted_modes(node: Node) -> Modes:
    """Return the modes that can change what a node does."""
    if not node.modes or node.op in ops.CHECKS or node.op == "keep":
        return ()
    if not node.operands or (isinstance(node.type, TensorType) and not node.type.differentiable):
        return ()
    moves_only = ops.is_view(node.op)
    return tuple([m for m in node.modes if not (moves_only and isinstance(m, Autocast))])


def flat_numbers(value: Value) -> list[Value]:
    if type(value) is Make or type(value) is tuple:
        return [number for item in items_of(value) for number in flat_numbers(item)]
    return [value]


def equivalent(old: Side, new: Side, inputs: dict[int, int]) -> bool:
    """`inputs` maps the old graph's input nodes to the new one's."""
    table: dict[Hashable, int] = {}
    before, after = _Numbering(old, table, inputs), _Numbering(new, table, None)
    lost, gained = before.checks - after.checks, after.checks - before.checks
    return (
        before.effects == after.effects
        and before.branches <= after.checks
        and not (lost and gained)
    )


class _Numbering:
    def __init__(
        self, side: Side, table: dict[Hashable, int], inputs: dict[int, int] | None
    ) -> None:
        self._side, self._table = side, table
        self._numbers: dict[int, int] = {}
        memory, last_effect = side.draft.memory, None
        twins: Counter[Hashable] = Counter()
        for index in side.sequence:
            node, key = side.nodes[index], self._key(index)
            if node.op == "input":
                key = ("input", index if inputs is None else inputs.get(index, ~index))
            elif ops.ordered(node):
                key = (key, last_effect)
            # Two of these are two tensors, although made the same way; dropouts, once training.
            apart = node.op == "gap" or facts(node.op).dropout
            if apart or (memory.mutated(Ref(index)) and not ops.is_view(node.op)):
                twins[key] += 1
                key = (key, twins[key])
            self._numbers[index] = table.setdefault(key, len(table))
            last_effect = self._numbers[index] if ops.ordered(node) else last_effect
        self.effects = Counter(self._numbers[index] for index in side.effects)
        self.checks = {self._numbers[index] for index in side.checks}
        self.branches = {self._numbers[i] for i in side.checks if side.nodes[i].op == "branch"}

    def _key(self, index: int) -> Hashable:
        side = self._side
        node = side.nodes[index]
        if node.op == "torch.tensor" and not node.operands and not counted_tags(node):
            return ("constant", node.type, *map(repr, flat_numbers(node.args[0])))
        operands = [self._operand(operand) for operand in side.operands[index]]
        if ops.commutes(node):
            operands.sort()
        seen = sorted(self._numbers[write] for write in side.sees.get(index, ()))
        place = side.places[index] if node.op == "keep" else ""
        context = (place, counted_modes(node), counted_tags(node))
        return (side.calls[index], tuple(operands), tuple(seen), context)

    def _operand(self, operand: Operand) -> tuple[int, tuple[int, ...]]:
        if isinstance(operand, Ref):
            return self._numbers[operand.index], operand.item
        entry = self._side.draft.state.get(operand.path, Entry("extra"))
        key: Hashable = ("state", self._side.state_key(operand.path))
        if (
            entry.digest
            and entry.digest.form == "values"
            and not self._side.draft.memory.mutated(operand)
        ):
            key = ("constant", entry.type, *entry.digest.numbers)
        return self._table.setdefault(key, len(self._table)), ()
