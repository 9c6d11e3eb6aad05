"""What rules use to check the form of a call, and to edit it."""

from __future__ import annotations

from functools import lru_cache
from typing import TypeGuard

from ...graph.node import Node
from ...graph.values import Make, Ref, State, Value

#: How many producers a rule looks back through, so that a long chain costs no more than a short.
MAX_LOOKBACK = 16


def is_number(value: Value) -> TypeGuard[int | float]:
    return type(value) is int or type(value) is float


def are_ints(value: Value) -> TypeGuard[tuple[int, ...]]:
    return type(value) is tuple and all(type(item) is int for item in value)


def is_slice(value: Value) -> TypeGuard[Make]:
    return type(value) is Make and value.kind == "slice"


def as_float(value: Value) -> Value:
    """Return an integer as a float, where that is exact. Anything else stays."""
    return float(value) if type(value) is int and abs(value) < 2**53 else value


def axes_of(dims: Value, rank: int) -> list[int] | None:
    """Return one axis or several, counted from the front; None if they are no axes."""
    found = []
    for dim in dims if type(dims) is tuple else (dims,):
        if type(dim) is not int or not -rank <= dim < rank:
            return None
        found.append(dim % rank)
    return found


def axis_of(dim: Value, rank: int) -> int | None:
    return dim % rank if type(dim) is int and -rank <= dim < rank else None


def reshape_argument(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    """Return a shape with -1 for a size that depends on values."""
    return tuple([-1 if size is None else size for size in shape])


def reshaped(node: Node, source: Value, shape: tuple[int, ...]) -> Node:
    """Return the node as a reshape of `source`. Reshapes to one shape share a `Pattern`."""
    if node.tags or type(source) not in (Ref, State):
        return node.calling("torch.reshape", source, shape=shape)
    return _reshape_to(shape).in_place_of(node, [source])


@lru_cache(maxsize=1024)
def _reshape_to(shape: tuple[int, ...]) -> Node:
    return Node("torch.reshape", (Ref(0),), {"shape": shape})


def without(node: Node, *keys: str) -> dict[str, Value]:
    return {key: value for key, value in node.kwargs.items() if key not in keys}


def updated(node: Node, kwargs: dict[str, Value]) -> Node | None:
    """Return the node with other keyword arguments, or None if they read the same."""
    if kwargs == node.kwargs and repr(kwargs) == repr(node.kwargs):
        return None
    return node.calling(node.op, *node.args, **kwargs)
