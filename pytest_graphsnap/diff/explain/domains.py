"""Where one side's values come from, which says what trials may put in their place."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property, partial
from typing import Literal

from ...graph import ops
from ...graph.gaps import FLEX
from ...graph.modes import NO_GRAD
from ...graph.node import Node
from ...graph.traversal import Upstream
from ...graph.types import TensorType, tensors_in
from ...graph.values import Operand, Ref, State, Sym
from ..match.side import Side
from .evaluator import can_run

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
#: A node; or its result after so many writes to that.
_Place = int | tuple[int, int]


def _latest_first(operands: list[Operand]) -> list[int]:
    """A residual connection would lead a search past all the layers."""
    return sorted([o.index for o in operands if type(o) is Ref], reverse=True)


def _fills_in_infinity(node: Node) -> bool:
    given = (*node.args, *node.kwargs.values())
    return _MINUS_INFINITY in given and ops.base_name(node.op) not in _COMPARE


def _has_poles(node: Node) -> bool:
    name = ops.base_name(node.op).rstrip("_")
    return name in _POLES or (name == "div" and type(node.args[-1]) is Ref)


class Origins:
    def __init__(self, side: Side) -> None:
        self._side = side
        #: What depends on floats that are not worked out from integers alone.
        self._arbitrary = Upstream(self._arbitrary_step)
        self._learning = Upstream(self._learning_step)
        self._masked_out = Upstream(partial(self._infinity_step, _fills_in_infinity))
        self._singular = Upstream(partial(self._infinity_step, _has_poles))

    def is_free(self, value: Operand) -> bool:
        """Whether trials may choose it. If not, its real producer has to run."""
        side, result = self._side, self._side.draft.type_of(value)
        if isinstance(value, State) or (node := side.nodes[value.index]).op == "input":
            return True
        if not can_run(node) or self._is_unknown_table(node):
            return True
        plain = isinstance(result, TensorType) and result.static and result.floating
        return plain and value.index in self._arbitrary

    def learns(self, value: Operand) -> bool:
        if isinstance(value, Ref):
            return self._in_the_end(value) in self._learning
        entry = self._side.draft.state.get(value.path)
        return bool(entry and entry.kind == "param" and not (entry.frozen and self._trains))

    def is_parameter(self, value: State) -> bool:
        entry = self._side.draft.state.get(value.path)
        return entry is not None and entry.kind == "param"

    def is_masked_out(self, value: Operand) -> bool:
        return isinstance(value, Ref) and self._in_the_end(value) in self._masked_out

    def may_be_singular(self, value: Operand) -> bool:
        """Whether it is no number for some inputs, as after `log` or a division."""
        return isinstance(value, Ref) and self._in_the_end(value) in self._singular

    @cached_property
    def samples(self) -> set[int]:
        """The nodes of flex_attention's functions, whose values on zeros say nothing of them."""
        side, above, found = self._side, set[int](), set[int]()
        calls = (node for node in side.nodes if node.op == "gap" and node.args[:1] == (FLEX,))
        pending = [arg.index for node in calls for arg in node.args[4:6] if type(arg) is Ref]
        while pending:
            if (index := pending.pop()) not in above:
                above.add(index)
                node = side.nodes[index]
                if ops.base_name(node.op).endswith("zeros") and node.shape in ((), (4,)):
                    found.add(index)
                else:
                    pending += [ref.index for ref in ops.value_refs(node)]
        for index in sorted(above, key=side.order.__getitem__):
            if any(ref.index in found for ref in ops.value_refs(side.nodes[index])):
                found.add(index)
        return found

    def table_size(self, value: Operand) -> int | None:
        """Return the rows of the smallest embedding that an input is looked up in."""
        return self._table_sizes.get(value)

    def _is_float(self, value: Operand) -> bool:
        return any(t.differentiable for t in tensors_in(self._side.draft.type_of(value)))

    @cached_property
    def _trains(self) -> bool:
        """A model that is frozen as a whole says nothing of what its users train."""
        return any(e.kind == "param" and not e.frozen for e in self._side.draft.state.values())

    def _arbitrary_step(self, index: int) -> Literal[True] | list[int]:
        node = self._side.nodes[index]
        if ops.base_name(node.op) in _WAVES or not can_run(node) or ops.draws(node):
            return True
        floats = list(filter(self._is_float, node.operands))
        return State in map(type, floats) or _latest_first(floats)

    def _learning_step(self, place: _Place) -> Literal[True] | list[_Place]:
        if isinstance(place, tuple):
            return self._makers(place) if self._is_float(Ref(place[0])) or place[1] else []
        node = self._side.nodes[place]
        name = ops.base_name(node.op)
        if NO_GRAD in node.modes or name == "detach":
            return []
        if node.op in ("input", "gap") or name == "requires_grad_":
            return True
        return any(type(o) is State and self.learns(o) for o in node.operands) or self._reads(place)

    def _infinity_step(
        self, is_source: Callable[[Node], bool], place: _Place
    ) -> Literal[True] | list[_Place]:
        if isinstance(place, tuple):
            return self._makers(place)
        node = self._side.nodes[place]
        hands_on = ops.is_view(node.op) or ops.base_name(node.op).rstrip("_") in _KEEP_INFINITY
        return is_source(node) or (self._reads(place) if hands_on else [])

    def _makers(self, value: tuple[int, int]) -> list[_Place]:
        """What is written into a buffer brings its gradient, or its infinity, along."""
        index, writes = value
        return [self._writers[index][writes - 1], (index, writes - 1)] if writes else [index]

    def _reads(self, reader: int) -> list[_Place]:
        order = self._side.order if self._writers else {reader: 0}
        return [
            (index, bisect_left(self._writers.get(index, ()), order[reader], key=order.__getitem__))
            for index in _latest_first(self._side.nodes[reader].operands)
        ]

    def _in_the_end(self, value: Ref) -> _Place:
        return value.index, len(self._writers.get(value.index, ()))

    @cached_property
    def _writers(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        for write in self._side.draft.memory.writes:
            for index in dict.fromkeys(self._sharing(write)):
                found.setdefault(index, []).append(write)
        return found

    def _is_unknown_table(self, node: Node) -> bool:
        """A slice of a tensor whose values are not stored can be far smaller than that."""
        return (
            node.op == "getitem"
            and isinstance(node.type, TensorType)
            and node.type.static
            and len(node.operands) == 1
            and isinstance(table := node.operands[0], State)
            and not self._side.stored_values(table)
        )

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
