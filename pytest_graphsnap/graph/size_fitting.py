"""Finds a formula for each number that differs between recordings of one model at several sizes.

A *column* is what stands in one place of a node, in each recording. If a shape is `(3, 8)` at
length 7 and `(3, 12)` at length 11, the column `(8, 12)` gets the formula `length + 1`, and the
*general form* of the shape is `(3, Varying(length + 1))`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from .conditions import Sizes
from .formulas import Arithmetic, Column, Formula, column_of, fit, names_in, quotient, value_of
from .model import Graph
from .names import Namer
from .node import Node
from .types import TensorType, tensors_in
from .values import Make

_LONGEST_STRIDE = 64
#: By a node's name: the general form of its type, and that of its arguments and keywords.
GeneralForms = dict[str, tuple[Any, Any]]
#: One node as each recording has it, with its graph there.
_Versions = Sequence[tuple[Graph, Node]]


@dataclass(frozen=True, slots=True)
class Varying:
    """Stands for a number in a general form."""

    formula: Formula


class NoFormula(Exception):
    """Some number has no formula, or its formula gives no valid graph."""


def parts_of(value: Any) -> tuple[Any, ...] | None:
    """Return the items of a tuple or a `Make`, or the sizes of a tensor type. None for others."""
    kind = type(value)
    if kind is tuple:
        return value  # type: ignore[no-any-return]
    return value.items if kind is Make else value.shape if kind is TensorType else None


def with_parts(value: Any, parts: tuple[Any, ...]) -> Any:
    """Return a value with these in place of its `parts_of`."""
    if type(value) is TensorType:
        return TensorType(value.dtype, parts, value.layout)
    return Make(value.kind, parts) if type(value) is Make else parts


class Fitter:
    """Finds general forms. `points` are the recordings' sizes, of which those in `names` vary.

    With `strides`, it also tries the floor divisions that convolutions, pools and slices make.
    """

    def __init__(self, points: Sequence[Sizes], names: Sequence[str], strides: bool) -> None:
        self._points, self._names, self._strides = [dict(p) for p in points], names, strides
        #: The formula of each column so far. The key has the type too, since 2 == 2.0.
        self.formulas: dict[tuple[type, Column], Formula] = {}
        #: Each shape of a result that varies, with formulas for sizes. It is an ordered set.
        self.shapes: dict[tuple[Formula | None, ...], None] = {}
        #: The floor divisions by their names, such as `height_by_2`.
        self.derived: dict[str, Formula] = {}
        #: For each name: the input's axis that it comes from, and the stride from there to it.
        self._origins = {name: (name, 1) for name in names}
        self._namer = Namer()
        self._types: dict[Column, Any] = {}

    def forms(self, graphs: Sequence[Graph]) -> GeneralForms:
        """Fit one graph of each recording. They must have the same nodes. Raises `NoFormula`."""
        forms = {}
        for nodes in zip(*(graph.nodes for graph in graphs)):
            versions, types = list(zip(graphs, nodes)), tuple([node.type for node in nodes])
            if types not in self._types:
                self._types[types] = general = self._general(types, versions)
                self._note_shapes(general)
            arguments = tuple([(*node.args, *node.kwargs.values()) for node in nodes])
            forms[nodes[0].name] = self._types[types], self._general(arguments, versions)
        return forms

    def _note_shapes(self, general_type: Any) -> None:
        for tensor in tensors_in(general_type):
            if Varying in map(type, tensor.shape):
                self.shapes[tuple([getattr(n, "formula", n) for n in tensor.shape])] = None

    def _general(self, column: Column, versions: _Versions) -> Any:
        """Return the general form of a column of types or arguments."""
        first = column[0]
        if column.count(first) == len(column):
            return first
        if type(first) in (int, float):
            return Varying(self._formula(column, versions))
        parts = [parts_of(value) or () for value in column]
        containers = {(with_parts(value, ()), len(own)) for value, own in zip(column, parts)}
        if len(containers) > 1 or not parts[0]:  # They differ in more than numbers.
            raise NoFormula
        return with_parts(first, tuple([self._general(inner, versions) for inner in zip(*parts)]))

    def _formula(self, column: Column, versions: _Versions) -> Formula:
        """Return the first guess that gives a column of numbers."""
        key = type(column[0]), column
        if key not in self.formulas:
            guesses = self._guesses(column, versions)
            right = (f for f in guesses if f and column_of(f, self._points) == column)
            if (found := next(right, None)) is None:
                raise NoFormula
            self.formulas[key] = self._named(found)
        return self.formulas[key]

    def _guesses(self, column: Column, versions: _Versions) -> Iterator[Formula | None]:
        """Yield formulas for a number in a node, the likeliest first."""
        graph, node = versions[0]
        operands = range(len(node.operands) if self._strides else 0)
        shapes = [self._operand_shape(position, versions) for position in operands]
        sizes = list(dict.fromkeys(size for shape in shapes for size in shape if size))
        if shapes:
            yield from _window_counts(graph, node, shapes[0])
        names = dict.fromkeys([*self._names, *(name for size in sizes for name in names_in(size))])
        yield fit(self._points, column, list(names))
        for stride, size in product(range(2, _LONGEST_STRIDE + 1), sizes):
            # A slice with a step rounds up, and most other code rounds down.
            offsets = (stride - 1, 0) if node.op == "getitem" else (0, stride - 1)
            yield from (quotient(size, offset, stride) for offset in offsets)

    def _operand_shape(self, position: int, versions: _Versions) -> list[Formula | None]:
        """Return the formula for each axis of a node's operand, or None where it does not vary."""
        types = [graph.type_of(node.operands[position]) for graph, node in versions]
        shapes = [one.shape if isinstance(one, TensorType) else () for one in types]
        return [self.formulas.get((int, column)) for column in zip(*shapes)]

    def _named(self, formula: Formula) -> Formula:
        """Make a floor division a size of its own, so that all other formulas are polynomials."""
        if not (isinstance(formula, Arithmetic) and formula.symbol == "//"):
            return formula
        axis, stride = self._origins[names_in(formula)[0]]
        stride *= value_of(formula.right, {})
        name = self._namer(f"{axis}_by_{stride}")
        self.derived[name], self._origins[name] = formula, (axis, stride)
        for sizes in self._points:
            sizes[name] = value_of(formula, sizes)
        return name


def _window_counts(graph: Graph, node: Node, shape: Sequence[Formula | None]) -> Iterator[Formula]:
    """Yield the output size along each axis of `shape`, if the node is a convolution or a pool."""
    given = node.kwargs
    weights = tensors_in(graph.type_of(node.operands[1])) if node.operands[1:] else []
    settings = (
        given.get("kernel_size", weights[0].shape[2:] if weights else None),
        given.get("stride", given.get("kernel_size", 1)),
        given.get("padding", 0),
        given.get("dilation", 1),
    )
    for from_end, size in enumerate(reversed(shape)):
        kernel, stride, padding, dilation = own = [_for_axis(s, from_end) for s in settings]
        if size and all(type(setting) is int for setting in own) and stride > 0:
            span = dilation * (kernel - 1) + 1
            rounding = stride - 1 if given.get("ceil_mode") else 0
            yield quotient(size, 2 * padding - span + stride + rounding, stride)


def _for_axis(setting: Any, from_end: int) -> Any:
    """Return what a setting such as `stride=2` or `stride=(2, 1)` says of one axis."""
    if (parts := parts_of(setting)) is None:
        return setting
    return parts[-1 - from_end] if from_end < len(parts) else None
