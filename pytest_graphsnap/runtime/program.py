"""A part of a stored graph that can be run by itself. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ..graph import ops
from ..graph.facts import facts
from ..graph.node import Node
from ..graph.traversal import producers
from ..graph.types import Type, part_of, tensors_in
from ..graph.values import Ref, Value
from ..verify.leaves import Leaf, Role


@dataclass(frozen=True)
class Program:
    """Nodes over leaves. The index of a `Ref` counts the leaves, then `nodes`, then `guards`."""

    leaves: tuple[Leaf, ...]
    nodes: tuple[Node, ...]
    results: tuple[Ref, ...]
    #: How many of the first nodes only prepare values that cannot be chosen freely, such as
    #: positions and masks. The program that this one is compared with begins with the same.
    shared: int = 0
    #: Further nodes, among them checks. Where one of those fails, the model would not be here.
    guards: tuple[Node, ...] = ()

    @property
    def start(self) -> int:
        """The index of the first node that is not shared."""
        return len(self.leaves) + self.shared

    @property
    def own(self) -> tuple[Node, ...]:
        return self.nodes[self.shared :]

    def indexed(self) -> Iterator[tuple[int, Node]]:
        return enumerate(self.nodes, len(self.leaves))

    def node(self, index: int) -> Node:
        at = index - len(self.leaves)
        return self.nodes[at] if at < len(self.nodes) else self.guards[at - len(self.nodes)]

    def type_of(self, value: Value) -> Type:
        if type(value) is not Ref:
            return None
        if value.index < len(self.leaves):
            return self.leaves[value.index].type
        return part_of(self.node(value.index).type, value.item)

    def with_nodes(self, changed: dict[int, Node]) -> Program:
        """Return the program with other nodes at some indices."""
        return replace(self, nodes=tuple(changed.get(at, node) for at, node in self.indexed()))

    @cached_property
    def varying(self) -> set[int]:
        """The indices of the values that depend on a leaf or a draw. The others are constants."""
        found = {at for at, leaf in enumerate(self.leaves) if leaf.role is not Role.FIXED}
        for at, node in self.indexed():
            read = {ref.index for ref in ops.value_refs(node) if not self._is_only_choice(ref)}
            if (read & found and not facts(node.op).shape_only) or ops.draws(node):
                found.update([at], (o.index for o in ops.written(node) if type(o) is Ref))
        return found

    def _is_only_choice(self, value: Ref) -> bool:
        """Return whether a value is the index of the best of one, as of a single expert group."""
        if value.item != (1,) or not facts((node := self.node(value.index)).op).picks:
            return False
        scores = tensors_in(self.type_of(node.args[0]))
        return node.kwargs.get("dim") == -1 and [t.shape[-1:] for t in scores] == [(1,)]

    @cached_property
    def activations(self) -> set[int]:
        """The indices of the floats that are computed from float activations or weights."""
        found = {at for at, leaf in enumerate(self.leaves) if leaf.is_activation}
        for at, node in self.indexed():
            floating = any(tensor.floating for tensor in tensors_in(node.type))
            if floating and not found.isdisjoint(producers(node)):
                found.add(at)
        return found
