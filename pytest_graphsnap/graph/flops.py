"""The FLOPs of a node, from shapes alone: products, convolutions, attention and RNNs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from functools import lru_cache

from .facts import Flops, facts_by_name
from .gaps import FLEX
from .node import Node
from .ops import base_name
from .values import Value, items_of

Shape = tuple[int, ...]
#: Takes a node, the shapes of its operands, and that of its first result.
_Formula = Callable[[Node, list[Shape], Shape], int]


def flops(node: Node, result: Shape, shape_of: Callable[[Value], Shape]) -> int:
    """Return a node's FLOPs, given the shape of its first result. Elementwise work counts as 0.

    A multiply-add is two, as in `torch.utils.flop_counter`.
    """
    formula = _formula(node.op)
    if formula is None or len(node.operands) < 2:
        return 0
    return 2 * formula(node, [shape_of(operand) for operand in node.operands], result)


def _product(summed: int) -> _Formula:
    """`summed` is the position of the operand whose last axis is summed over."""
    return lambda _, shapes, result: math.prod(result) * math.prod(shapes[summed][-1:])


def _grouped(_: Node, shapes: list[Shape], result: Shape) -> int:
    split_along_the_sum = len(shapes[0]) == len(shapes[1]) == 2
    return math.prod(result[1:] if split_along_the_sum else result) * math.prod(shapes[0][-1:])


def _convolution(node: Node, shapes: list[Shape], result: Shape) -> int:
    transposed = "transpose" in node.op or node.kwargs.get("transposed")
    return math.prod(shapes[0] if transposed else result) * math.prod(shapes[1][1:])


def _convolution_backward(node: Node, shapes: list[Shape], _: Shape) -> int:
    wanted = items_of(node.kwargs.get("output_mask")) or (True, True)
    return sum(map(bool, wanted[:2])) * _convolution(node, [shapes[1], shapes[-1]], shapes[0])


def _attention(_: Node, shapes: list[Shape], result: Shape) -> int:
    widths = sum(shapes[0][-1:] + result[-1:])
    return math.prod(result[:-1]) * math.prod(shapes[1][-2:-1]) * widths


def _attention_backward(_: Node, shapes: list[Shape], __: Shape) -> int:
    """It computes the scores again, and then four gradients."""
    gradient, query, key = (*shapes, ())[:3]
    widths = 3 * sum(query[-1:]) + 2 * sum(gradient[-1:])
    return math.prod(query[:-1]) * math.prod(key[-2:-1]) * widths


def _multi_head_attention(_: Node, shapes: list[Shape], __: Shape) -> int:
    query, key, value = (*shapes, ())[:3]
    projections = 2 * math.prod(query) + math.prod(key) + math.prod(value)
    return projections * sum(query[-1:]) + 2 * math.prod(query) * sum(key[:1])


def _recurrent(node: Node, shapes: list[Shape], _: Shape) -> int:
    """Each matrix of weights meets each step of each sequence once."""
    states = 2 if "lstm" in node.op else 1
    weights = shapes[1 + states :] if "cell" in node.op else shapes[1:]
    return math.prod(shapes[0][:-1]) * sum(math.prod(one) for one in weights if len(one) == 2)


def _rnn_layer_backward(_: Node, shapes: list[Shape], __: Shape) -> int:
    return 2 * math.prod(shapes[0][:-1]) * sum(map(math.prod, shapes[1:3]))


def _gap(node: Node, shapes: list[Shape], result: Shape) -> int:
    return _attention(node, shapes, result) if node.args[:1] == (FLEX,) else 0


def _einsum(node: Node, shapes: list[Shape], result: Shape) -> int:
    """Count one product over all its indices, although torch may contract them in steps."""
    equation = node.args[0] if node.args and type(node.args[0]) is str else ""
    terms, arrow, kept = equation.replace(" ", "").partition("->")
    if not arrow:
        kept = "".join(letter for letter, times in Counter(terms).items() if times == 1)
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), shapes):
        front, _, back = term.partition("...")
        for letter, size in (*zip(front, shape), *zip(reversed(back), reversed(shape))):
            sizes[letter] = max(size, sizes.get(letter, 1))
    summed = [size for letter, size in sizes.items() if letter not in kept]
    return math.prod(result) * math.prod(summed) if summed else 0


_FORMULAS: dict[Flops | str, _Formula] = {
    # By what the table says of an operation.
    Flops.PRODUCT: _product(0),
    Flops.ADDED_PRODUCT: _product(1),
    Flops.GROUPED_PRODUCT: _grouped,
    Flops.RECURRENT: _recurrent,
    # By the name of one that has a formula to itself.
    "addbmm": lambda _, shapes, result: math.prod(shapes[1]) * math.prod(result[-1:]),
    "bilinear": lambda _, s, result: math.prod(result + s[0][-1:] + s[1][-1:]),
    "tensordot": lambda _, s, result: math.isqrt(math.prod(result + s[0] + s[1])),
    "linear_cross_entropy": lambda _, s, __: math.prod(s[0][:-1] + s[1]),
    "einsum": _einsum,
    "convolution_backward": _convolution_backward,
    "multi_head_attention_forward": _multi_head_attention,
    "mkldnn_rnn_layer_backward": _rnn_layer_backward,
    "gap": _gap,
}


@lru_cache(maxsize=4096)
def _formula(op: str) -> _Formula | None:
    """Attention and convolutions go by a part of the name, since each backend adds kernels."""
    name = base_name(op).rstrip("_")
    if formula := _FORMULAS.get(facts_by_name(name).flops or name):
        return formula
    if "scaled_dot_product" in name:
        return _attention_backward if name.endswith("backward") else _attention
    return _convolution if name.startswith("conv") else None


def window(node: Node) -> int:
    """Return how many elements a pooling reads for each that it writes, at most."""
    size = node.kwargs.get("kernel_size", 1)
    sizes = items_of(size) or (size,) * 3
    return math.prod(abs(one) for one in sizes if type(one) is int)
