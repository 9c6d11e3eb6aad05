"""Where one side's values come from, which says what trials may put in their place."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from ...graph import ops
from ...graph.modes import NO_GRAD
from ...graph.node import Node
from ...graph.types import TensorType, tensors_in
from ...graph.values import Operand, Ref, State, Sym
from ..match.side import Side
from .oracle import can_run

#: What comes from integers alone is computed, except by these: the sine of 0 hides mistakes.
_WAVES = ops.words("sin cos polar")
_MINUS_INFINITY = Sym("-torch.inf")
_COMPARE = ops.words("eq ne gt ge lt le clamp")
_POLES = ops.words(
    "log log2 log10 log1p log_softmax softmax logsumexp exp sqrt rsqrt reciprocal acos asin atanh "
    "logit"
)
_KEEP_INFINITY = ops.words(
    "add sub mul div to clone cat stack log_softmax masked_fill where gather triu tril repeat "
    "neg sum mean amax"
)


def _fills_in_infinity(node: Node) -> bool:
    given = (*node.args, *node.kwargs.values())
    return _MINUS_INFINITY in given and ops.base_name(node.op) not in _COMPARE


def _has_poles(node: Node) -> bool:
    name = ops.base_name(node.op).rstrip("_")
    return name in _POLES or (name == "div" and type(node.args[-1]) is Ref)


class Origins:
    def __init__(self, side: Side) -> None:
        self._side = side

    def is_free(self, value: Operand) -> bool:
        """Whether trials may choose it. If not, its real producer has to run."""
        side, result = self._side, self._side.draft.type_of(value)
        if isinstance(value, State) or (node := side.nodes[value.index]).op == "input":
            return True
        if not can_run(node) or value.index in self._unknown_tables:
            return True
        plain = isinstance(result, TensorType) and result.static and result.floating
        return plain and value.index not in self._determined

    def learns(self, value: Operand) -> bool:
        if isinstance(value, Ref):
            return value.index in self._learning
        entry = self._side.draft.state.get(value.path)
        return bool(entry and entry.kind == "param" and not (entry.frozen and self._trains))

    def is_parameter(self, value: State) -> bool:
        entry = self._side.draft.state.get(value.path)
        return entry is not None and entry.kind == "param"

    def is_masked_out(self, value: Operand) -> bool:
        return isinstance(value, Ref) and value.index in self._masked_out

    def may_be_singular(self, value: Operand) -> bool:
        """Whether it is no number for some inputs, as after `log` or a division."""
        return isinstance(value, Ref) and value.index in self._singular

    def table_size(self, value: Operand) -> int | None:
        """Return the rows of the smallest embedding that an input is looked up in."""
        return self._table_sizes.get(value)

    def _is_float(self, value: Operand) -> bool:
        return any(t.differentiable for t in tensors_in(self._side.draft.type_of(value)))

    @cached_property
    def _trains(self) -> bool:
        """A model that is frozen as a whole says nothing of what its users train."""
        return any(e.kind == "param" and not e.frozen for e in self._side.draft.state.values())

    @cached_property
    def _determined(self) -> set[int]:
        found: set[int] = set()
        for index in self._side.sequence:
            node = self._side.nodes[index]
            simple = ops.base_name(node.op) not in _WAVES and can_run(node)
            floats = (o for o in node.operands if self._is_float(o))
            if (
                simple
                and not ops.draws(node)
                and all(type(o) is Ref and o.index in found for o in floats)
            ):
                found.add(index)
        return found

    @cached_property
    def _masked_out(self) -> set[int]:
        return self._after(_fills_in_infinity)

    @cached_property
    def _singular(self) -> set[int]:
        return self._after(_has_poles)

    def _after(self, is_source: Callable[[Node], bool]) -> set[int]:
        """Return the sources of an infinity, and the nodes that would hand it on."""
        found: set[int] = set()
        for index in self._side.sequence:
            node = self._side.nodes[index]
            hands_on = ops.is_view(node.op) or ops.base_name(node.op).rstrip("_") in _KEEP_INFINITY
            if is_source(node) or (
                hands_on and any(r.index in found for r in ops.value_refs(node))
            ):
                found.update([index, *self._sharing(index)])
        return found

    @cached_property
    def _unknown_tables(self) -> set[int]:
        """Slices of tensors whose values are not stored, which can be far larger than the slice."""
        side = self._side
        return {
            index
            for index in side.sequence
            if (node := side.nodes[index]).op == "getitem"
            and isinstance(node.type, TensorType)
            and node.type.static
            and len(node.operands) == 1
            and isinstance(table := node.operands[0], State)
            and not side.stored_values(table)
        }

    @cached_property
    def _learning(self) -> set[int]:
        found: set[int] = set()
        for index in self._side.sequence:
            node = self._side.nodes[index]
            if NO_GRAD in node.modes or ops.base_name(node.op) == "detach":
                continue
            reached = any(
                o.index in found if type(o) is Ref else self.learns(o) for o in node.operands
            )
            if reached or node.op in ("input", "gap") or ops.base_name(node.op) == "requires_grad_":
                if self._is_float(Ref(index)):
                    found.add(index)
                # What is written into a buffer brings its gradient along.
                found.update(self._sharing(index))
        return found

    def _sharing(self, index: int) -> list[int]:
        """Return the floats that a node writes to, and all that those are views of."""
        pending, found = list(self._side.draft.memory.writes.get(index, ())), list[int]()
        for operand in pending:
            if isinstance(operand, Ref) and self._is_float(operand) and len(found) < 64:
                found.append(operand.index)
                pending += self._side.shares(operand.index)
        return found

    @cached_property
    def _table_sizes(self) -> dict[Operand, int]:
        side, found = self._side, dict[Operand, int]()
        for node in (side.nodes[index] for index in side.sequence):
            if node.op == "F.embedding" and len(node.operands) == 2:
                ids, table = node.operands[0], side.draft.tensor(node.operands[1])
                while isinstance(ids, Ref) and side.nodes[ids.index].op == "torch.reshape":
                    ids = next(iter(side.nodes[ids.index].operands), State(""))
                if table and table.shape and (rows := table.shape[0]):
                    found[ids] = min(rows, found.get(ids, rows))
        return found
