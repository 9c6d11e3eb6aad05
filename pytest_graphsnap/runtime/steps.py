"""The numbers that a node names, and whether its result steps or bends at one of them."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..graph.node import Node
from ..graph.ops import base_name, words
from ..graph.types import tensors_in
from ..graph.values import Make, Ref, Sym, Value, items_of
from .question import Question, Role

COMPARISONS = words("eq ne gt ge lt le")
_PIECEWISE = COMPARISONS | words(
    "clamp clamp_min clamp_max hardtanh threshold maximum minimum max min amax amin argmax argmin "
    "sort argsort topk where masked_fill relu relu6 abs sign floor ceil round trunc isin unique"
)
_STEPWISE = words("sign floor ceil round trunc")
_FOR_NON_FINITE = words(
    "nan_to_num isnan isinf isfinite isposinf isneginf nansum nanmean nanmedian fmax fmin"
)
#: Keywords that name axes or the sizes of a result, which evaluation checks by itself.
_STRUCTURAL = words(
    "dim dims dim0 dim1 shape size repeats normalized_shape split_size_or_sections output_size"
)


def is_piecewise(node: Node) -> bool:
    return base_name(node.op).rstrip("_") in _PIECEWISE


def is_stepwise(node: Node) -> bool:
    """Whether it is flat between its steps, although its result is a float."""
    return base_name(node.op).rstrip("_") in _STEPWISE


def is_comparison(node: Node) -> bool:
    return base_name(node.op) in COMPARISONS and len(node.args) == 2


def token_tests(question: Question) -> list[int]:
    """Return the shared nodes that compare integers of the input, as with a special token."""
    leaves = enumerate(question.leaves)
    tokens, found = {at for at, leaf in leaves if leaf.role is Role.INTEGER}, []
    for at, node in enumerate(question.shared):
        if any(type(o) is Ref and o.index in tokens for o in node.operands):
            if is_comparison(node) or base_name(node.op) == "isin":
                found.append(at)
            elif any(not t.floating for t in tensors_in(node.type)):
                tokens.add(len(question.leaves) + at)
    return found


def breaks_ties(node: Node) -> bool:
    """Whether it picks among equal values, in an order that torch does not promise."""
    return base_name(node.op) in ("max", "min", "argmax", "argmin", "sort", "argsort", "topk")


def handles_non_finite(node: Node) -> bool:
    if is_comparison(node) and (node.args[0] == node.args[1] or Sym in map(type, node.args)):
        return True
    return base_name(node.op).rstrip("_") in _FOR_NON_FINITE


def literal_numbers(node: Node) -> list[int | float]:
    given = node.args[:1] if node.op in ("branch", "expect") else node.args
    pending = [*given, *(value for key, value in node.kwargs.items() if key not in _STRUCTURAL)]
    found: list[int | float] = []
    for value in pending:
        if type(value) in (int, float):
            found += [value] * (abs(value) < 1e300 and math.isfinite(value))
        else:
            pending += items_of(value)
    return found


def with_numbers(node: Node, change: Callable[[int | float], int | float]) -> Node:
    """Return the node with `change` applied to each of its `literal_numbers`."""

    def visit(value: Value) -> Value:
        if type(value) is tuple:
            return tuple(map(visit, value))
        if type(value) is Make:
            return Make(value.kind, visit(value.items))
        return change(value) if type(value) in (int, float) else value

    kwargs = {k: value if k in _STRUCTURAL else visit(value) for k, value in node.kwargs.items()}
    return node.calling(node.op, *visit(node.args), **kwargs)
