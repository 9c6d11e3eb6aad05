"""Follows a batch through a tape's nodes, from where it is made to where it meets a weight."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from math import prod

from ...graph import ops
from ...graph.facts import facts
from ...graph.node import Node
from ...graph.traversal import descendants, reachable
from ...graph.values import Operand, Ref, State, collect_operands
from .tape import Tape


class BatchFlow:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.nodes = tape, tape.nodes
        #: The nodes that read a parameter, and all that is computed from those.
        self.layers = parameter_readers(tape)
        self.learned = descendants(self.nodes, self.layers)
        self.users: dict[Operand, list[int]] = defaultdict(list)
        #: What is written into a tensor, as by `padded[i, :n] = tokens`.
        self._fillings: dict[Operand, list[Operand]] = defaultdict(list)
        for at, node in enumerate(self.nodes):
            for operand in node.operands:
                self.users[whole(operand)].append(at)
            if node.op in ("setitem", "Tensor.copy_"):
                for base in self.bases(node.operands[0]):
                    self._fillings[base] += collect_operands(node.args[-1:], [])

    def shape(self, operand: Operand) -> tuple[int | None, ...] | None:
        return getattr(self.tape.type_of(operand), "shape", None)

    def bases(self, operand: Operand) -> Iterator[Operand]:
        """Yield an operand, and each tensor that it is a view of."""

        def viewed(each: Operand) -> list[Operand]:
            if isinstance(each, State) or not ops.is_view(self.nodes[each.index].op):
                return []
            return self.nodes[each.index].operands[:1]

        return reachable([operand], viewed)

    def carried(self, node: Node) -> list[Operand]:
        """Return the operands whose rows become the rows of a node's result.

        They are its first argument or, if it broadcasts, those that have the result's shape.
        """
        first = collect_operands(node.args[:1], [])
        if facts(node.op).shape_only:
            return []
        if not facts(node.op).broadcasts:
            return first
        return [each for each in collect_operands(node.args, []) if self.shape(each) == node.shape]

    def sources(self, operand: Operand) -> set[Operand]:
        """Return an operand and the earlier values that its rows come from, back to any layer."""

        def before(each: Operand) -> list[Operand]:
            if isinstance(each, State) or each.index in self.learned:
                return []
            parts = [*self.carried(self.nodes[each.index]), *self._fillings.get(each, ())]
            return list(map(whole, parts))

        return set(reachable([whole(operand)], before))

    def is_broadcast(self, leaf: Operand) -> bool:
        """Return whether a leaf, or a view of it, is broadcast over a batch, as a mean would be."""

        def views(each: Operand) -> Iterator[Operand]:
            return (Ref(at) for at in self.users[each] if ops.is_view(self.nodes[at].op))

        return any(
            each not in map(whole, self.carried(self.nodes[at]))
            for each in reachable([leaf], views)
            for at in self.users[each]
            if self.nodes[at].op not in ops.SINKS and not facts(self.nodes[at].op).shape_only
        )

    def layer_inputs(self) -> Iterator[Operand]:
        """Yield what each layer is run on: the indices of an embedding, the rows of a linear."""
        for node in map(self.nodes.__getitem__, self.layers):
            rows = node.operands[1:] if node.op == "getitem" else self.carried(node)
            yield from (each for each in rows if self.shape(each))

    def targets(self, step: bool) -> Iterator[Operand]:
        """Yield the operands of each loss. With `step`, `a - b` counts as a loss too.

        What is the same for all rows, such as a prior, is left out.
        """
        return (each for each in self._compared(step) if not self._is_expanded(each))

    def _is_expanded(self, operand: Operand) -> bool:
        *_, base = self.bases(operand)
        held, shown = (prod(filter(None, self.shape(each) or ())) for each in (base, operand))
        return held < shown

    def _compared(self, step: bool) -> Iterator[Operand]:
        """Yield both sides of each loss, except a float one of lower rank, which is broadcast."""
        for node in map(self.nodes.__getitem__, self.learned):
            if facts(node.op).loss:
                pair = collect_operands(node.args[:2], [])
                rank = max((len(self.shape(each) or ()) for each in pair), default=0)
                yield from (
                    each
                    for each in pair
                    if self.is_integer(each) or len(self.shape(each) or ()) == rank
                )
            elif step and ops.base_name(node.op) == "sub" and node.shape:
                yield from self.carried(node)

    def is_integer(self, operand: Operand) -> bool:
        return "int" in getattr(self.tape.type_of(operand), "dtype", "")


def parameter_readers(tape: Tape) -> list[int]:
    """Return the indices of the nodes that have a parameter among their operands."""
    state = tape.holdings.state
    return [
        at
        for at, node in enumerate(tape.nodes)
        if any(type(o) is State and state[o.path].kind == "param" for o in node.operands)
    ]


def whole(operand: Operand) -> Operand:
    """Return the tuple that an operand is an item of, or else the operand."""
    return Ref(operand.index) if type(operand) is Ref and operand.item else operand
