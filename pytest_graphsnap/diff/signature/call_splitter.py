"""Splits the arguments of a call into their form, their sizes and their other numbers.

`torch.reshape(x, shape=(8, -1))` has the form `(tensor, shape=(size, int))`, the size 8 and the
number -1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

from ...graph.facts import PositionalSizes, facts
from ...graph.node import Node
from ...graph.types import tensors_in
from ...graph.values import Make, Ref, State, Value, items_of
from ..detect.arguments import by_key
from ..detect.node_kinds import SIZE_KEYS
from ..differences import ArgumentChanged
from ..match.side import Side
from .forms import shape_change


class CallSplitter:
    """Returns the forms of calls, and collects what it takes out in `sizes` and `numbers`."""

    def __init__(self) -> None:
        self.sizes: list[float] = []
        self.numbers: list[float] = []

    def whole_call(self, side: Side, index: int) -> Hashable:
        """Return a node's operation, and the form of each of its arguments."""
        node = side.nodes[index]
        given: list[tuple[int | str, Value]] = [*enumerate(node.args), *sorted(node.kwargs.items())]
        found: list[Hashable] = [node.op]
        for key, value in given:
            if key == 1 and facts(node.op).subscripts:
                found.append(self._form(value, _sizes_in_an_index(side, node).__contains__))
            elif _holds_sizes(node, key, value):
                found.append((key, self._form(value, lambda _: True)))
            else:
                found.append((key, self._form(value)))
        return tuple(found)

    def changed_arguments(self, one: ArgumentChanged) -> Hashable:
        """Return the old and the new form of each argument that differs, or a shape's factors."""
        before, after = map(by_key, one.nodes)
        found: list[Hashable] = []
        for key in one.arguments:
            was, now = before.get(key), after.get(key)
            if items_of(was) and items_of(now) and _holds_sizes(one.node, key, now):
                self._form(now, lambda _: True)  # Collects the new sizes.
                found.append((key, shape_change(items_of(was), items_of(now))))
            else:
                found.append((key, key in before, key in after, self._form(was), self._form(now)))
        return tuple(found)

    def _form(self, value: Value, is_size: Callable[[int], bool] = lambda _: False) -> Hashable:
        """Return an argument with a word in place of each number and each tensor."""
        if type(value) is Make or type(value) is tuple:
            kind = value.kind if type(value) is Make else ""
            return kind, *(self._form(item, is_size) for item in items_of(value))
        if type(value) is int and value > 1 and is_size(value):
            self.sizes.append(value)
            return "size"
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            self.numbers.append(value)
            return type(value).__name__
        return "tensor" if type(value) in (Ref, State) else repr(value)


def first_operand_sizes(side: Side, node: Node) -> list[int]:
    types = (t for operand in node.operands[:1] for t in tensors_in(side.draft.type_of(operand)))
    return [size for t in types for size in t.shape if size]


def _sizes_in_an_index(side: Side, node: Node) -> set[int | None]:
    """Return which `n` count as sizes in `x[:n]`: an input's, or all or half of an axis of `x`."""
    halves = (size // share for size in first_operand_sizes(side, node) for share in (1, 2))
    return side.input_sizes.union(halves)


def _holds_sizes(node: Node, key: int | str, value: Value) -> bool:
    """Return whether the integers in the argument at this position or keyword are sizes."""
    if isinstance(key, str):
        return key in SIZE_KEYS
    rule = facts(node.op).positional_sizes
    return rule is PositionalSizes.ALL or (rule is not None and bool(items_of(value)))
