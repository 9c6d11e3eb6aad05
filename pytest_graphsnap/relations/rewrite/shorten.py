"""Shortens the axes along which a rewrite does the same whatever their length.

A rewrite in a layer of 53,248 channels is the same rewrite with five. An axis is left as it is
unless every operation that touches it has a rule here that frees it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ...graph import ops
from ...graph.facts import Along, facts
from ...graph.node import Node
from ...graph.traversal import Groups
from ...graph.types import TensorType, Type, tensors_in
from ...graph.values import ELLIPSIS, EVERYTHING, Make, Ref
from ...runtime.program import Program
from .sides import Rewrite

#: In any other dtype, a long sum overflows or stalls where a short one does not.
_ROOMY = ("float32", "float64", "int64", "bool")
_SIZE_KEYWORDS = {"torch.reshape": "shape", "Tensor.expand": "size"}
_FIXED = "fixed"

#: A side (or -1 for both), a value, and the position of one of its axes.
Axis: TypeAlias = Hashable
Shape: TypeAlias = list[Axis]


def shortened(rewrite: Rewrite, unit: int) -> Rewrite:
    """Return the rewrite with each free axis at about `unit`."""
    axes = _Axes()
    results = []
    for side, program in enumerate(rewrite.sides):
        for at, node in enumerate((*program.nodes, *program.guards), len(program.leaves)):
            operands = [axes.of(side, program, ref) for ref in ops.value_refs(node)]
            count = len(node.type) if type(node.type) is tuple else 0
            parts = [Ref(at, (i,)) for i in range(count)] or [Ref(at)]
            made = [axes.of(side, program, part) for part in parts]
            if not (operands and _relate(axes, node, operands, made)):
                axes.fix(*operands, *made)
        results.append([axes.of(side, program, result) for result in program.results])
    for before, after in zip(*results):
        axes.align(before, after)
    old, new = (axes.resized(side, program, unit) for side, program in enumerate(rewrite.sides))
    return replace(rewrite, old=old, new=new)


class _Axes:
    """Groups the axes whose lengths have to change together."""

    def __init__(self) -> None:
        self._groups = Groups[Axis]()
        self.sizes: dict[Axis, int] = {}

    def of(self, side: int, program: Program, value: Ref) -> Shape:
        result = program.type_of(value)
        if not isinstance(result, TensorType):
            return []
        owner = side if value.index >= program.start else -1
        shape: Shape = [(owner, value, at) for at in range(len(result.shape))]
        self.sizes.update((axis, size or 0) for axis, size in zip(shape, result.shape))
        known = value.index < len(program.leaves) and program.leaves[value.index].constant
        self.fix([axis for axis in shape if known or not self.sizes[axis]])
        return shape

    def fix(self, *shapes: Sequence[Axis]) -> None:
        self._groups.join(_FIXED, *(axis for shape in shapes for axis in shape))

    def align(self, a: Sequence[Axis], b: Sequence[Axis]) -> None:
        """Line two shapes up from the back, as broadcasting does."""
        for x, y in zip(reversed(a), reversed(b)):
            if 1 not in (self.sizes[x], self.sizes[y]):
                self._groups.join(x, y)

    def resized(self, side: int, program: Program, unit: int) -> Program:
        common = {self._groups.find(_FIXED): 1}
        for axis, size in self.sizes.items():
            common[self._groups.find(axis)] = math.gcd(size, common.get(self._groups.find(axis), 0))

        def new_type(result: Type, value: Ref) -> Type:
            if isinstance(result, tuple):
                return tuple(
                    new_type(part, Ref(value.index, (i,))) for i, part in enumerate(result)
                )
            if not isinstance(result, TensorType) or value.item[1:]:
                return result
            steps = (
                common.get(self._groups.find(axis), 1) for axis in self.of(side, program, value)
            )
            sizes = zip(result.shape, steps)
            return replace(
                result, shape=tuple(n // s * unit if n and s > unit else n for n, s in sizes)
            )

        leaves = tuple(
            replace(leaf, type=tensors_in(new_type(leaf.type, Ref(at)))[0])
            for at, leaf in enumerate(program.leaves)
        )
        nodes = []
        for at, node in enumerate((*program.nodes, *program.guards), len(leaves)):
            node = replace(node, type=new_type(node.type, Ref(at)))
            if (key := _SIZE_KEYWORDS.get(node.op)) and node.shape and None not in node.shape:
                node = node.calling(node.op, *node.args, **{key: node.shape})
            nodes.append(node)
        count = len(program.nodes)
        return replace(program, leaves=leaves, nodes=(*nodes[:count],), guards=(*nodes[count:],))


def _relate(axes: _Axes, node: Node, operands: list[Shape], results: list[Shape]) -> bool:
    """Tie the axes of a node's operands to those of its results. Return False if no rule does."""
    along = facts(node.op).along
    if ops.is_elementwise(node):
        return _broadcast(axes, node, operands, results[0])
    if node.op.startswith("torch.ops."):  # ATen's operations spell sizes in too many ways.
        return False
    if along is Along.KEEPS:
        return _keep_axes(axes, node, operands, results)
    rule = _reduce if along else _RULES.get(node.op)
    return rule is not None and rule(axes, node, operands, results[0])


def dims_of(node: Node) -> list[int]:
    given = node.kwargs.get("dim", node.kwargs.get("dims"))
    dims = list(given) if type(given) is tuple else [given]
    return dims if all(type(dim) is int for dim in dims) else []


def _keep_axes(axes: _Axes, node: Node, operands: list[Shape], results: list[Shape]) -> bool:
    if not dims_of(node) or (operands[1:] and node.op != "torch.cat"):
        return False
    for shape in filter(None, (*operands, *results)):
        axes.fix([shape[dim % len(shape)] for dim in dims_of(node)])
        axes.align(shape, results[0])
    return True


def _broadcast(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    for operand in operands:
        axes.align(operand, result)
    return True


def _reduce(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    source = operands[0]
    gone = [source[dim % len(source)] for dim in dims_of(node) if source] or source
    axes.align(
        source if len(source) == len(result) else [a for a in source if a not in gone], result
    )
    narrow = any(tensor.dtype not in _ROOMY for tensor in tensors_in(node.type))
    if narrow or facts(node.op).along is Along.AVERAGES:
        axes.fix(gone)
    return True


def _reshape(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    """Where axes are merged or split, only the outermost of each group may change."""
    sides = [[axis for axis in shape if axes.sizes[axis] != 1] for shape in (operands[0], result)]
    products = [1, 1]
    while all(sides):
        groups: list[Shape] = [[], []]
        while not groups[0] or products[0] != products[1]:
            side = int(products[1] < products[0])
            if not sides[side] or not axes.sizes[sides[side][0]]:
                return False
            groups[side].append(sides[side].pop(0))
            products[side] *= axes.sizes[groups[side][-1]]
        axes.align(groups[0][:1], groups[1][:1])
        axes.fix(groups[0][1:], groups[1][1:])
    return True


def _reorder(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    order = list(range(len(operands[0])))
    a, b, dims = (node.kwargs.get(key) for key in ("dim0", "dim1", "dims"))
    if type(a) is int and type(b) is int and a in order and b in order:
        order[a], order[b] = b, a
    elif type(dims) is tuple and set(dims) == set(order):
        order = list(dims)
    else:
        return False
    axes.align([operands[0][at] for at in order], result)
    return True


def _slice(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    source, index = operands[0], node.args[-1]
    parts = list(index) if type(index) is tuple else [index]
    if parts[:1] == [ELLIPSIS]:
        parts[:1] = [EVERYTHING] * (len(source) - len(parts) + 1)
    parts += [EVERYTHING] * (len(source) - len(parts))
    kept = [(axis, part) for axis, part in zip(source, parts) if type(part) is Make]
    if operands[1:] or len(parts) != len(source) or len(kept) != len(result):
        return False
    axes.align([axis for axis, _ in kept], result)
    axes.fix([axis for axis, part in zip(source, parts) if part != EVERYTHING])
    axes.fix([axis for axis, (_, part) in zip(result, kept) if part != EVERYTHING])
    return all(part.kind == "slice" for _, part in kept)


def _last_axis_norm(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    axes.align(operands[0], result)
    axes.fix(*(shape[-1:] for shape in operands))
    return node.kwargs.get("normalized_shape") == (axes.sizes[result[-1]],) if result else False


def _batch_norm(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    axes.align(operands[0], result)
    for per_channel in operands[1:]:
        axes.align(per_channel, result[1:2])
    if node.kwargs.get("training"):  # The running variance depends on how many are averaged.
        axes.fix(result[:1], result[2:])
    return True


def _linear(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    if len(operands) < 2 or min(len(operands[1]), len(result)) < 2:
        return False
    source, weight, *bias = operands
    axes.align(source, weight[1:])
    return _broadcast(axes, node, [[*source[:-1], weight[0]], *bias], result)


def _matmul(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    if len(operands) != 2 or min(map(len, (*operands, result))) < 2:
        return False
    a, b = operands
    axes.align(a, b[-2:-1])
    axes.align(a[:-1], result[:-1])
    axes.align(b[:-2], result[:-2])
    axes.align(b[-1:], result)
    return True


def _convolution(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    if len(operands) < 2 or not len(operands[0]) == len(operands[1]) == len(result):
        return False
    source, weight, *bias = operands
    axes.fix(source[2:], weight[2:], result[2:])
    axes.align(source[:2], [result[0], weight[1]])
    if node.kwargs.get("groups", 1) != 1:
        axes.fix(source[1:], weight, result[1:])
    return _broadcast(axes, node, [weight[:1], *bias], result[:2])


def _attention(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    if len(operands) < 3 or min(map(len, (*operands[:3], result))) < 2:
        return False
    query, key, value, *mask = operands
    axes.fix([query[-1], key[-1]])  # The default scale comes from it.
    axes.align([*query[:-1], value[-1]], result)
    axes.align(key[:-1], value[:-1])
    axes.align(key[:-2], query[:-2])
    if node.kwargs.get("is_causal"):
        axes.fix([query[-2], key[-2]])
    return _broadcast(axes, node, mask, [*query[:-1], key[-2]])


def _embedding(axes: _Axes, node: Node, operands: list[Shape], result: Shape) -> bool:
    if len(operands) != 2 or len(operands[1]) != 2 or node.kwargs:
        return False
    ids, (rows, width) = operands
    axes.fix([rows])
    axes.align([*ids, width], result)
    return True


_RULES: dict[str, Callable[[_Axes, Node, list[Shape], Shape], bool]] = {
    "Tensor.expand": _broadcast,
    "torch.reshape": _reshape,
    "torch.transpose": _reorder,
    "torch.permute": _reorder,
    "getitem": _slice,
    "F.layer_norm": _last_axis_norm,
    "F.rms_norm": _last_axis_norm,
    "F.batch_norm": _batch_norm,
    "F.linear": _linear,
    **dict.fromkeys(("F.conv1d", "F.conv2d", "F.conv3d"), _convolution),
    "torch.matmul": _matmul,
    "F.scaled_dot_product_attention": _attention,
    "F.embedding": _embedding,
}
