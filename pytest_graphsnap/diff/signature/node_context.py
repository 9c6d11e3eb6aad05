"""Describes where a node is in its module, in terms that hold in every layer and every model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache, cached_property

from ...graph import ops
from ...graph.node import Calls, Node
from ...graph.paths import last_part, relative, within
from ...graph.traversal import producers
from ...graph.values import Ref, State
from ..differences import Slot
from ..group_by import group_by
from ..match.side import Side
from .forms import unordered

#: How many views to look through for the operation that uses a value.
_MOST_VIEWS = 16


class NodeContext:
    """Says what the nodes of one graph read, and what reads them.

    A value goes by a *label*, which says something like "the second `linear` of this module".
    """

    def __init__(self, side: Side) -> None:
        self._side = side
        self._labels = cache(self._labels_in)

    def label(self, value: Slot, reader: int) -> Hashable:
        """Return a value's label in the module of the node `reader`."""
        if isinstance(value, Ref):
            node = self._side.nodes[reader]
            return self._labels(node.module, node.calls).get(value.index), value.item
        return last_part(value.path) if isinstance(value, State) else value

    def operands(self, index: int) -> Hashable:
        """Return the labels of a node's operands."""
        node = self._side.nodes[index]
        return _in_order(node, [self.label(operand, index) for operand in node.operands])

    def submodules_read(self, index: int) -> Hashable:
        """As `operands`, with None for each that is not the result of a submodule."""
        node, found = self._side.nodes[index], list[Hashable]()
        for operand in node.operands:
            home = self._side.nodes[operand.index].module if type(operand) is Ref else node.module
            in_submodule = home != node.module and within(home, node.module)
            found.append(self.label(operand, index) if in_submodule else None)
        return _in_order(node, found)

    def uses(self, index: int) -> Hashable:
        """Return the operations of its module that read a node's result, and as which operand."""
        side, found = self._side, []
        for user in side.draft.users(index):
            value = index
            for _ in range(_MOST_VIEWS):
                if not (ops.is_view(side.nodes[user].op) and (later := side.draft.users(user))):
                    break
                value, user = user, min(later, key=side.order.__getitem__)
            node = side.nodes[user]
            if within(node.module, side.nodes[index].module):
                read = [] if ops.commutes(node) else producers(node)
                found.append((node.op, read.index(value) if value in read else None))
        return unordered(found)

    def equal_calls_before(self, index: int) -> int:
        """Return how often a node's module has made the same call before, on any operands."""
        side, node = self._side, self._side.nodes[index]
        same_op = (i for i in self._members[node.module, node.calls] if side.nodes[i].op == node.op)
        return [i for i in same_op if side.calls[i] == side.calls[index]].index(index)

    @cached_property
    def _members(self) -> dict[tuple[str, Calls], list[int]]:
        """The nodes of each call of each module, without those of its submodules."""
        nodes = self._side.nodes
        return group_by(self._side.sequence, lambda at: (nodes[at].module, nodes[at].calls))

    def _labels_in(self, module: str, calls: Calls) -> dict[int, Hashable]:
        """Label the values that one call of a module computes or reads.

        A label is the operation, the submodule if that is needed to tell, and a count. If only one
        value comes from outside, it is just "input": what produces it differs from layer to layer.
        """
        nodes, own = self._side.nodes, self._members[module, calls]
        values = sorted({*own, *(source for at in own for source in producers(nodes[at]))})
        inside = {at for at in values if within(nodes[at].module, module)}
        times = Counter(nodes[at].op for at in inside)
        labels, seen = dict[int, Hashable](), Counter[Hashable]()
        for at in values:
            op, submodule = nodes[at].op, None
            if at in inside:
                submodule = relative(nodes[at].module, module) if times[op] > 1 else ""
            elif len(values) == len(inside) + 1:
                labels[at] = "input"
                continue
            seen[op, submodule] += 1
            labels[at] = op, submodule, seen[op, submodule]
        return labels


def _in_order(node: Node, labels: Sequence[Hashable]) -> tuple[Hashable, ...]:
    """Return the labels of a node's operands, sorted if their order does not matter."""
    return tuple(sorted(labels, key=ascii) if ops.commutes(node) else labels)
