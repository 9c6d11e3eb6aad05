"""Compares the arguments of two matched nodes."""

from __future__ import annotations

import math

from ...graph.digest import CONSTANT_RTOL, same_constant, tolerance
from ...graph.node import Node
from ...graph.syntax import value_text
from ...graph.tags import Flag
from ...graph.values import EVERYTHING, Make, Ref, State, Value, items_of
from ...text.annotation import parse_digest
from .node_kinds import SIZE_KEYS

_SIZED = SIZE_KEYS | {"dtype", "pad", "length", "start"}


def flat_numbers(value: Value) -> list[Value]:
    """Return the leaves of nested tuples and lists."""
    if type(value) is Make or type(value) is tuple:
        return [number for item in items_of(value) for number in flat_numbers(item)]
    return [value]


def close_constants(a: Node, b: Node) -> bool:
    """Return whether two written-out constants differ by no more than machines do."""
    if (a.op, a.type, a.kwargs) != (b.op, b.type, b.kwargs) or a.operands or b.operands:
        return False
    if a.op == "gap" and len(a.args) == len(b.args) == 2 and a.args[0] == b.args[0]:
        try:
            return same_constant(parse_digest(a.args[1]), parse_digest(b.args[1]), a.dtype or "")
        except (ValueError, TypeError):
            return False
    return a.op == "torch.tensor" and _close_elements(a, b)


def _close_elements(a: Node, b: Node) -> bool:
    # In half precision, the next number is another one that somebody could have typed.
    typed = a.dtype in ("float16", "bfloat16") and Flag.GLOBAL not in b.tags
    rtol = 0.0 if typed else tolerance(CONSTANT_RTOL, a.dtype or "")
    before, after = flat_numbers(a.args), flat_numbers(b.args)
    return len(before) == len(after) and all(
        x == y or (type(x) is type(y) is float and math.isclose(x, y, rel_tol=rtol))
        for x, y in zip(before, after)
    )


def by_key(node: Node) -> dict[int | str, Value]:
    """Return the arguments by position or keyword. Those of `torch.tensor` are its elements."""
    positional = flat_numbers(node.args) if node.op == "torch.tensor" else node.args
    given: list[tuple[int | str, Value]] = [*enumerate(positional), *node.kwargs.items()]
    return dict(given)


def sources(node: Node) -> dict[int | str, str]:
    """Return each argument as Python source."""
    return {key: value_text(value, lambda _: "a tensor") for key, value in by_key(node).items()}


def differing(a: Node, b: Node) -> tuple[int | str, ...]:
    """Return the positions and keywords at which two nodes have other arguments."""
    before, after = sources(a), sources(b)
    return tuple(key for key in before | after if before.get(key) != after.get(key))


def only_sizes_differ(a: Node, b: Node, keys: tuple[int | str, ...]) -> bool:
    """Whether two calls of one operation differ only in sizes, or in other whole numbers."""
    if any(key not in _SIZED for key in keys if isinstance(key, str)):
        return False
    return all(isinstance(key, str) for key in keys) or _outline(a.args) == _outline(b.args)


def _outline(value: Value) -> Value:
    """Return an argument without its integers, slice bounds and which tensors it names."""
    if type(value) is Make and value.kind == "slice":
        return EVERYTHING
    if type(value) is Make or type(value) is tuple:
        return tuple(map(_outline, items_of(value)))
    return type(value) if type(value) is int else Ref if type(value) in (Ref, State) else value
