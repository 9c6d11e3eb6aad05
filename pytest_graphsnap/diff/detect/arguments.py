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

#: Each argument as Python source, by position or keyword.
Sources = tuple[tuple[int | str, str], ...]


def flat_numbers(value: Value) -> list[Value]:
    if type(value) is Make or type(value) is tuple:
        return [number for item in items_of(value) for number in flat_numbers(item)]
    return [value]


def close_constants(a: Node, b: Node) -> bool:
    """Whether two written-out constants differ by no more than machines do."""
    if a.op != b.op or a.type != b.type or a.kwargs != b.kwargs or a.operands or b.operands:
        return False
    if a.op == "gap" and len(a.args) == len(b.args) == 2 and a.args[0] == b.args[0]:
        try:
            return same_constant(parse_digest(a.args[1]), parse_digest(b.args[1]), a.dtype or "")
        except (ValueError, TypeError):
            return False
    # In half precision, the next number is another one that somebody could have typed.
    typed = a.dtype in ("float16", "bfloat16") and Flag.GLOBAL not in b.tags
    rtol = 0.0 if typed else tolerance(CONSTANT_RTOL, a.dtype or "")
    before, after = flat_numbers(a.args), flat_numbers(b.args)
    return (
        a.op == "torch.tensor"
        and len(before) == len(after)
        and all(
            x == y or (type(x) is type(y) is float and math.isclose(x, y, rel_tol=rtol))
            for x, y in zip(before, after)
        )
    )


def sources(node: Node) -> Sources:
    """The positions of `torch.tensor` are those of its elements."""
    positional = flat_numbers(node.args) if node.op == "torch.tensor" else node.args
    given: tuple[tuple[int | str, Value], ...] = (*enumerate(positional), *node.kwargs.items())
    return tuple([(key, value_text(value, lambda _: "a tensor")) for key, value in given])


def differing(a: Node, b: Node) -> tuple[int | str, ...]:
    """Return the positions and keywords at which two nodes have other arguments."""
    before, after = dict(sources(a)), dict(sources(b))
    return tuple(key for key in before | after if before.get(key) != after.get(key))


def only_sizes_differ(a: Node, b: Node, keys: tuple[int | str, ...]) -> bool:
    """Whether two calls of one operation differ only in sizes, or in other whole numbers."""
    if any(key not in _SIZED for key in keys if isinstance(key, str)):
        return False
    return all(isinstance(key, str) for key in keys) or _outline(a.args) == _outline(b.args)


def _outline(value: Value) -> Value:
    if type(value) is Make and value.kind == "slice":
        return EVERYTHING
    if type(value) is Make or type(value) is tuple:
        return tuple(map(_outline, items_of(value)))
    return type(value) if type(value) is int else Ref if type(value) in (Ref, State) else value
