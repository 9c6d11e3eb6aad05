"""A graph under rewriting, and what a rule may ask of it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from ..graph import ops
from ..graph.facts import Strides, facts_by_name
from ..graph.memory import Memory
from ..graph.model import Entry
from ..graph.modes import CUSTOM_GRAD, NO_GRAD
from ..graph.node import Node
from ..graph.types import TensorType, Type, part_of
from ..graph.values import Operand, Ref, State, Value
from .layouts import order_sensitive

#: The cached properties of a draft, which a pass makes stale.
_LOOKUPS = ("_edges", "_stride_sensitive", "_order_sensitive")


class Draft:
    """A mutable graph. A node keeps its index; `sequence` lists those in use, in running order."""

    def __init__(self, nodes: Sequence[Node], state: Mapping[str, Entry]) -> None:
        self.nodes = list(nodes)
        self.state = state
        self.sequence = list(range(len(nodes)))
        #: The storages as they were when the current pass over the nodes began.
        self.memory = Memory(self.nodes, state, self.sequence)
        #: Whether a joint graph is compared too, and shows what autograd.Functions do to gradients.
        self.gradients_shown = False
        #: The index of the node that the rules are looking at.
        self.index = 0
        self._emitted: list[int] = []
        #: Whether a rule held back because of other nodes, so that another pass may do more.
        self.blocked = False
        #: Whether something changes a tensor's shape in place, as `unsqueeze_` does.
        self._restrides = any(ops.restrides(self.nodes[index].op) for index in self.memory.writes)

    # What rules may ask and do.

    def type_of(self, value: Value) -> Type:
        if type(value) is Ref:
            result = self.nodes[value.index].type
            return part_of(result, value.item) if value.item else result
        entry = self.state.get(value.path) if type(value) is State else None
        return entry.type if entry else None

    def tensor(self, value: Value) -> TensorType | None:
        whole = type(value) is Ref and not value.item
        result = self.nodes[value.index].type if whole else self.type_of(value)
        return result if type(result) is TensorType else None

    def mergeable_producer(self, node: Node, *names: str) -> Node | None:
        """Return the first operand's producer, if its op is in `names` and the two can merge."""
        source = node.args[0] if node.args else None
        if type(source) is not Ref or source.item:
            return None
        before = self.nodes[source.index]
        plain = before.op in names and before.modes == node.modes and not ops.collectives(before)
        if not (plain and before.module == node.module and len(before.args) == 1):
            return None
        # A reshape may copy. Skipping it would then change which tensor an in-place write reaches.
        is_surely_a_view = not self._restrides and (
            before.op != "torch.reshape" or self._only_unit_axes(before)
        )
        return before if is_surely_a_view or not self.mutated(source) else None

    def _only_unit_axes(self, reshape: Node) -> bool:
        source = self.tensor(reshape.args[0])
        shapes = (source.shape if source else (None,), reshape.shape or ())
        before, after = ([size for size in shape if size != 1] for shape in shapes)
        return before == after

    def bypass(self, node: Node) -> Operand | None:
        """Return the operand to use in place of a no-op, or None if the node has to stay.

        It stays if it communicates, stops a gradient, or stands for an autograd.Function.
        """
        source = node.args[0] if node.args else None
        if not isinstance(source, (Ref, State)) or ops.collectives(node):
            return None
        if self._restrides and self.mutated(source):
            return None
        if (
            CUSTOM_GRAD in node.modes
            and not self.gradients_shown
            and self._is_whole_function(source)
        ):
            return None
        if NO_GRAD in node.modes and type(node.type) is TensorType and node.type.differentiable:
            stopped = type(source) is Ref and NO_GRAD in self.nodes[source.index].modes
            if not (stopped or self._only_read_without_grad):
                self.blocked = True
                return None
        return source

    def _is_whole_function(self, source: Operand) -> bool:
        """Whether neither the node's source nor any of its readers ran in an autograd.Function."""
        near = [*self.users(self.index), *([source.index] if type(source) is Ref else [])]
        return not any(CUSTOM_GRAD in self.nodes[index].modes for index in near)

    def mutated(self, value: Value = None) -> bool:
        """Whether anything writes to an operand's storage; by default, the current node's."""
        if not self.memory.writes:
            return False
        operand = Ref(self.index) if value is None else value
        return type(operand) in (Ref, State) and self.memory.mutated(operand)

    def strides_matter(self, to: Strides = Strides.KERNEL) -> bool:
        """Whether something later depends on how the current node's result lies in memory."""
        matter = self.index in self._stride_sensitive[to]
        self.blocked = self.blocked or matter
        return matter

    def order_matters(self) -> bool:
        """Whether swapping the current node's operands may change what a later one computes."""
        matters = self.index in self._order_sensitive
        self.blocked = self.blocked or matters
        return matters

    def emit(self, node: Node, result: Type) -> Ref:
        """Add a node just before the current one."""
        self.nodes.append(replace(node, type=result, tags=()))
        self._emitted.append(len(self.nodes) - 1)
        return Ref(len(self.nodes) - 1)

    def users(self, index: int) -> list[int]:
        """Return the nodes that read a node, in order, and each as often as it does."""
        sequence, edges = self._edges
        first, end = (bisect_left(edges, at * len(sequence)) for at in (index, index + 1))
        return [sequence[edge % len(sequence)] for edge in edges[first:end]]

    @cached_property
    def _edges(self) -> tuple[list[int], list[int]]:
        """The sequence, and each edge as `producer * len(sequence) + the reader's position`.

        A list of readers for each node would keep the garbage collector busy.
        """
        nodes, sequence, size = self.nodes, self.sequence, len(self.sequence)
        return sequence, sorted(
            [
                operand.index * size + position
                for position, index in enumerate(sequence)
                for operand in nodes[index].operands
                if type(operand) is Ref
            ]
        )

    @property
    def _only_read_without_grad(self) -> bool:
        return all(NO_GRAD in self.nodes[u].modes for u in self.users(self.index))

    @cached_property
    def _order_sensitive(self) -> set[int]:
        return order_sensitive(self.nodes, self.sequence, self.memory)

    @cached_property
    def _stride_sensitive(self) -> dict[Strides, set[int]]:
        """The nodes whose strides can change a later kernel's choice, or a later value."""
        kernel: set[int] = set()
        values: set[int] = set()
        for index in reversed(self.sequence):
            node = self.nodes[index]
            if facts_by_name(ops.base_name(node.op)).reshapes and "dtype" not in node.kwargs:
                reads = self._strides_read_by_reshape(index)
            else:
                reads = ops.strides_read(node)
            if (index in kernel or index in values) and not ops.is_contiguous(node):
                reads = Strides.VALUES if index in values else reads or Strides.KERNEL
            if reads:
                found = values if reads is Strides.VALUES else kernel
                found.update([o.index for o in node.operands if type(o) is Ref])
        return {Strides.KERNEL: kernel | values, Strides.VALUES: values}

    def _strides_read_by_reshape(self, index: int) -> Strides:
        node = self.nodes[index]
        name = ops.base_name(node.op)
        # A write through a reshape reaches its source only if the strides allow a view.
        if self.mutated(Ref(index)):
            return Strides.VALUES if self.memory.written_after(index) else Strides.KERNEL
        spelled = name != "view" or (node.shape is not None and node.shape.count(None) < 2)
        return Strides.NOTHING if spelled else Strides.KERNEL

    # What the engine does.

    def begin_pass(self) -> list[int]:
        """Return the next sequence, to which the engine adds each node that stays."""
        self.memory.settle()
        self._emitted, self.blocked = [], False
        return self._emitted

    def end_pass(self, changed: bool) -> None:
        self.sequence = self._emitted
        if changed and self.memory.writes:
            self.memory = Memory(self.nodes, self.state, self.sequence)

    def prune(self) -> None:
        """Remove the nodes that no output, check or effect depends on."""
        nodes, memory, writes = self.nodes, self.memory, self.memory.writes
        live: set[int] = set()
        # What the live nodes read is looked up only once a write may turn out to be unused.
        read: set[Hashable] | None = None
        readers: list[Node] = []
        for index in reversed(self.sequence):
            node = nodes[index]
            if not (index in live or node.op in ops.SINKS or ops.ordered(node)):
                if index not in writes:
                    continue
                read = memory.outside() if read is None else read
                read.update([memory.storage(o) for reader in readers for o in reader.operands])
                readers.clear()
                if read.isdisjoint(map(memory.storage, writes[index])):
                    continue
            live.add(index)
            readers.append(node)
            for operand in node.operands:
                if type(operand) is Ref:
                    live.add(operand.index)
        if len(live) < len(self.sequence) or not writes:
            self.sequence = [index for index in self.sequence if index in live]
            self.memory = Memory(nodes, self.state, self.sequence, bool(writes))
        for lookup in _LOOKUPS:
            self.__dict__.pop(lookup, None)
