"""The numbers that are written in a node's call."""

from __future__ import annotations

from collections.abc import Callable

from .node import Node
from .ops import BRANCHES, words
from .values import Make, Value, items_of

#: Keywords that name axes or the sizes of a result, and so are part of the graph's structure.
_STRUCTURAL = words(
    "dim dims dim0 dim1 shape size repeats normalized_shape split_size_or_sections output_size"
)
#: A larger number stands for an infinity, as `torch.finfo(torch.float64).min` does.
_LARGEST = 1e300


def literal_numbers(node: Node) -> list[int | float]:
    """Return a node's numbers, except huge ones, structural keywords and a branch's outcome."""
    given = node.args[:1] if node.op in BRANCHES else node.args
    pending = [*given, *(value for key, value in node.kwargs.items() if key not in _STRUCTURAL)]
    found: list[int | float] = []
    for value in pending:
        if type(value) not in (int, float):
            pending += items_of(value)
        elif abs(value) < _LARGEST:
            found.append(value)
    return found


def with_numbers(node: Node, change: Callable[[int | float], int | float]) -> Node:
    """Return the node with `change` applied to each number outside the structural keywords."""

    def visit(value: Value) -> Value:
        if type(value) is tuple:
            return tuple(map(visit, value))
        if type(value) is Make:
            return Make(value.kind, visit(value.items))
        return change(value) if type(value) in (int, float) else value

    kwargs = {k: value if k in _STRUCTURAL else visit(value) for k, value in node.kwargs.items()}
    return node.calling(node.op, *visit(node.args), **kwargs)
