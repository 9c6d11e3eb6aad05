"""The FLOPs of a node's matrix products and convolutions, from shapes alone."""

from __future__ import annotations

import math
from collections.abc import Callable

from .node import Node
from .ops import base_name
from .values import Value, items_of

Shape = tuple[int, ...]
#: For each product, the position of the operand whose last axis is summed over.
_PRODUCTS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "mv", "dot", "inner", "cdist"), 0),
    **dict.fromkeys(("grouped_mm", "_grouped_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv", "addbmm"), 1),
}


def flops(node: Node, result: Shape, shape_of: Callable[[Value], Shape]) -> int:
    """`result` is the shape of the node's first result. Elementwise work counts for nothing."""
    name = base_name(node.op).rstrip("_")
    shapes = [shape_of(operand) for operand in node.operands]
    if name in _PRODUCTS and len(shapes) > _PRODUCTS[name]:
        return 2 * math.prod(result) * math.prod(shapes[_PRODUCTS[name]][-1:])
    if len(shapes) < 2:
        return 0
    if name.startswith("conv"):
        transposed = "transpose" in name or node.kwargs.get("transposed")
        return 2 * math.prod(shapes[0] if transposed else result) * math.prod(shapes[1][1:])
    if "scaled_dot_product" in name:
        widths = sum(shapes[0][-1:] + result[-1:])
        return 2 * math.prod(result[:-1]) * math.prod(shapes[1][-2:-1]) * widths
    if name == "einsum" and type(node.args[0] if node.args else None) is str:
        return 2 * _einsum(node.args[0], shapes, result)
    if name == "tensordot":
        return 2 * math.isqrt(math.prod(result) * math.prod(shapes[0]) * math.prod(shapes[1]))
    return 0


def _einsum(equation: str, shapes: list[Shape], result: Shape) -> int:
    terms, _, kept = equation.partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), shapes):
        front, _, back = term.partition("...")
        for letter, size in (*zip(front, shape), *zip(reversed(back), reversed(shape))):
            sizes[letter] = max(size, sizes.get(letter, 1))
    summed = [size for letter, size in sizes.items() if letter not in kept]
    return math.prod(result) * math.prod(summed) if summed else 0


def window(node: Node) -> int:
    """Return how many elements a pooling reads for each that it writes, at most."""
    size = node.kwargs.get("kernel_size", 1)
    sizes = items_of(size) or (size,) * 3
    return math.prod(abs(one) for one in sizes if type(one) is int)
