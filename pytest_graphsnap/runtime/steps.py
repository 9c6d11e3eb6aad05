"""The numbers that a node names, and whether its result steps or bends at one of them."""

from __future__ import annotations

from ..graph.literals import literal_numbers as literal_numbers
from ..graph.literals import with_numbers as with_numbers
from ..graph.node import Node
from ..graph.ops import base_name, words
from ..graph.types import tensors_in
from ..graph.values import Ref, Sym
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
