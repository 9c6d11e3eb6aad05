"""Shortens the axes along which a question does the same whatever their length.

A rewrite in a layer of 53,248 channels is the same rewrite with five. An axis is left as it is
unless every operation that touches it is known not to depend on its length.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..graph.node import Node
from ..graph.ops import base_name, words
from ..graph.types import TensorType, Type, tensors_in
from ..graph.values import ELLIPSIS, EVERYTHING, Make, Ref, Value
from .question import Program, Question

_ELEMENTWISE = words(
    "add sub mul div pow neg abs exp expm1 log log1p sqrt rsqrt reciprocal sin cos tanh sigmoid "
    "erf erfc relu relu6 gelu silu mish elu selu celu softplus softsign logsigmoid leaky_relu "
    "hardtanh hardswish hardsigmoid clamp maximum minimum where masked_fill lerp addcmul addcdiv "
    "eq ne gt ge lt le bitwise_and bitwise_or bitwise_xor bitwise_not sign floor ceil round "
    "nan_to_num isnan isinf isfinite to clone contiguous detach dropout copy softmax log_softmax "
    "accumulate"
)
#: Their result does not depend on the length of what they reduce, other than through its values.
_SUMS = words("sum amax amin any all logsumexp")
_AVERAGES = words("mean var std norm")
#: In any other dtype, a long sum overflows or stalls where a short one does not.
_ROOMY = words("float32 float64 int64 bool")
#: These treat each position of their other axes alike.
_ALONG = words("cat split roll flip cumsum cumprod repeat_interleave sort topk")
_SIZE_KEYWORDS = {"torch.reshape": "shape", "Tensor.expand": "size"}
_FIXED = "fixed"

#: A value, and the position of one of its axes.
Axis = Hashable


def is_elementwise(node: Node) -> bool:
    """Whether its result has the broadcast shape of its operands."""
    named = base_name(node.op).rstrip("_") in _ELEMENTWISE and not node.op.startswith("operator.")
    return named and (base_name(node.op) != "where" or len(node.args) == 3)


def shrunk(question: Question, unit: int) -> Question:
    """Return the question with each free axis at about `unit`."""
    return _Axes(question).shortened(unit)


class _Axes:
    def __init__(self, question: Question) -> None:
        self._question = question
        self._parent: dict[Axis, Axis] = {}
        self._sizes: dict[Axis, int] = {}
        self._side = 0
        for at, node in enumerate(question.shared, len(question.leaves)):
            self._relate(node, Ref(at))
        results = []
        for self._side, program in enumerate(question.sides):
            for at, node in enumerate((*program.nodes, *program.guards), question.start):
                self._relate(node, Ref(at))
            results.append([self._of(result) for result in program.results])
        for before, after in zip(*results):
            self._same(before, after)

    def _of(self, value: Value) -> list[Axis]:
        result = self._question.type_of(self._question.sides[self._side], value)
        if not isinstance(result, TensorType):
            return []
        axes = [self._axis(value, at) for at in range(len(result.shape))]
        for axis, size in zip(axes, result.shape):
            self._sizes[axis] = size or 0
            self._fix([axis] * (not size))
        return axes

    def _axis(self, value: Ref, at: int) -> Axis:
        return (self._side if value.index >= self._question.start else -1, value, at)

    def _find(self, axis: Axis) -> Axis:
        while (above := self._parent.get(axis, axis)) != axis:
            self._parent[axis] = axis = self._parent.get(above, above)
        return axis

    def _join(self, a: Axis, b: Axis) -> None:
        self._parent[self._find(a)] = self._find(b)

    def _fix(self, axes: Sequence[Axis]) -> None:
        for axis in axes:
            self._join(axis, _FIXED)

    def _same(self, a: Sequence[Axis], b: Sequence[Axis]) -> None:
        """Line two shapes up from the back, as broadcasting does."""
        for x, y in zip(reversed(a), reversed(b)):
            if 1 not in (self._sizes[x], self._sizes[y]):
                self._join(x, y)

    def _relate(self, node: Node, value: Ref) -> None:
        operands = [self._of(operand) for operand in node.operands]
        parts = range(len(node.type)) if isinstance(node.type, tuple) else None
        results = (
            [self._of(Ref(value.index, (at,))) for at in parts] if parts else [self._of(value)]
        )
        # ATen's operations spell sizes in too many ways, and a value that is no tensor may be one.
        plain = not node.op.startswith("torch.ops.") or is_elementwise(node)
        if not (plain and operands and self._knows(node, operands, results)):
            self._fix([axis for axes in (*operands, *results) for axis in axes])

    def _knows(self, node: Node, operands: list[list[Axis]], results: list[list[Axis]]) -> bool:
        name, first, result = base_name(node.op), operands[0], results[0]
        dim = node.kwargs.get("dim")
        if is_elementwise(node) or node.op == "Tensor.expand":
            for operand in operands:
                self._same(operand, result)
        elif node.op == "torch.reshape":
            self._regroup(first, result)
        elif node.op in ("torch.transpose", "torch.permute"):
            order = _order(node, len(first))
            self._same([first[at] for at in order], result)
            return bool(order)
        elif name in _SUMS | _AVERAGES:
            given = range(len(first)) if dim is None else dim if type(dim) is tuple else (dim,)
            gone = {at % max(len(first), 1) for at in given if type(at) is int}
            kept = [axis for at, axis in enumerate(first) if at not in gone]
            self._same(first if len(first) == len(result) else kept, result)
            narrow = any(t.dtype not in _ROOMY for t in tensors_in(node.type))
            self._fix(
                [axis for axis in first if axis not in kept and (narrow or name in _AVERAGES)]
            )
        elif (
            name in ("layer_norm", "rms_norm") and len(node.kwargs.get("normalized_shape", ())) == 1
        ):
            self._same(first, result)
            self._fix([axis for axes in operands for axis in axes[-1:]])
        elif (
            name in _ALONG and (along := _named_axes(node)) and (name == "cat" or not operands[1:])
        ):
            for axes in (*operands, *results):
                self._fix([axes[at % len(axes)] for at in along if axes])
                self._same(axes, result)
        elif node.op == "getitem" and len(operands) == 1:
            return self._slices(node.args[1], first, result)
        else:
            return self._multiplies(node, operands, result)
        return True

    def _multiplies(self, node: Node, operands: list[list[Axis]], result: list[Axis]) -> bool:
        if len(operands) < 2 or min(len(operands[1]), len(result)) < 2:
            return False
        a, b, *rest = operands
        if node.op == "F.linear":
            self._same(a, b[1:])
            for axes in ([*a[:-1], b[0]], *rest):
                self._same(axes, result)
        elif node.op == "torch.matmul" and len(a) > 1:
            self._same(a, b[-2:-1])
            self._same(a[:-1], result[:-1])
            self._same(b[:-2], result[:-2])
            self._same(b[-1:], result)
        elif node.op == "F.scaled_dot_product_attention" and rest and len(a) > 1:
            self._fix([a[-1], b[-1]])  # The default scale comes from it.
            self._same([*a[:-1], *rest[0][-1:]], result)
            self._same(b[:-1], rest[0][:-1])
            self._same(b[:-2], a[:-2])
            self._same(rest[1] if rest[1:] else [], [*a[:-1], b[-2]])
            self._fix([a[-2], b[-2]] * bool(node.kwargs.get("is_causal")))
        elif node.op == "F.embedding" and not node.kwargs:
            self._fix(b[:1])
            self._same([*a, b[1]], result)
        else:
            return False
        return True

    def _regroup(self, before: list[Axis], after: list[Axis]) -> None:
        """Where axes are merged or split, only the outermost of each group may change."""
        sides = [[axis for axis in axes if self._sizes[axis] != 1] for axes in (before, after)]
        products = [1, 1]
        while all(sides):
            groups: list[list[Axis]] = [[], []]
            while not groups[0] or products[0] != products[1]:
                side = int(products[1] < products[0])
                if not sides[side] or not self._sizes[sides[side][0]]:
                    self._fix([*before, *after])
                    return
                groups[side].append(sides[side].pop(0))
                products[side] *= self._sizes[groups[side][-1]]
            self._join(groups[0][0], groups[1][0])
            self._fix([*groups[0][1:], *groups[1][1:]])

    def _slices(self, index: Value, source: list[Axis], result: list[Axis]) -> bool:
        parts = list(index) if type(index) is tuple else [index]
        if parts[:1] == [ELLIPSIS]:
            parts[:1] = [EVERYTHING] * (len(source) - len(parts) + 1)
        parts += [EVERYTHING] * (len(source) - len(parts))
        kept = [(axis, part) for axis, part in zip(source, parts) if type(part) is Make]
        if len(parts) != len(source) or len(kept) != len(result):
            return False
        self._same([axis for axis, _ in kept], result)
        self._fix([axis for axis, part in zip(source, parts) if part != EVERYTHING])
        self._fix([axis for axis, (_, part) in zip(result, kept) if part != EVERYTHING])
        return all(part.kind == "slice" for _, part in kept)

    def shortened(self, unit: int) -> Question:
        common: dict[Axis, int] = {}
        for axis, size in self._sizes.items():
            common[self._find(axis)] = math.gcd(size, common.get(self._find(axis), 0))
        common.pop(self._find(_FIXED), None)

        def resized(result: Type, value: Ref) -> Type:
            if isinstance(result, tuple):
                return tuple(
                    resized(part, Ref(value.index, (at,))) for at, part in enumerate(result)
                )
            if not isinstance(result, TensorType):
                return result
            steps = (
                common.get(self._find(self._axis(value, at)), 0) for at in range(len(result.shape))
            )
            shape = (
                n // step * unit if n and step > unit else n for n, step in zip(result.shape, steps)
            )
            return replace(result, shape=tuple(shape))

        def nodes(given: Sequence[Node], start: int) -> tuple[Node, ...]:
            found = []
            for at, node in enumerate(given, start):
                node = replace(node, type=resized(node.type, Ref(at)))
                if (key := _SIZE_KEYWORDS.get(node.op)) and node.shape and None not in node.shape:
                    node = node.calling(node.op, *node.args, **{key: node.shape})
                found.append(node)
            return tuple(found)

        question, sides = self._question, []
        for self._side, program in enumerate(question.sides):
            guards = nodes(program.guards, question.start + len(program.nodes))
            sides.append(Program(nodes(program.nodes, question.start), program.results, guards))
        leaves = [
            replace(leaf, type=tensors_in(resized(leaf.type, Ref(at)))[0])
            for at, leaf in enumerate(question.leaves)
        ]
        shared = nodes(question.shared, len(leaves))
        return replace(question, leaves=tuple(leaves), shared=shared, old=sides[0], new=sides[1])


def _named_axes(node: Node) -> tuple[int, ...]:
    given = node.kwargs.get("dim", node.kwargs.get("dims"))
    axes = given if type(given) is tuple else (given,)
    return axes if all(type(axis) is int for axis in axes) else ()


def _order(node: Node, rank: int) -> list[int]:
    """Return a transpose or a permute as the order of its axes; nothing if it is not one."""
    order, dims = list(range(rank)), node.kwargs.get("dims")
    a, b = node.kwargs.get("dim0"), node.kwargs.get("dim1")
    if type(a) is int and type(b) is int and a in order and b in order:
        order[a], order[b] = b, a
        return order
    return list(dims) if type(dims) is tuple and set(dims) == set(order) else []
