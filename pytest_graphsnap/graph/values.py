"""What a node's arguments are made of.

A value is None, a bool, an int, a finite float, a str, a tuple of values, or one of the four
classes below.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, dataclass_transform

Value: TypeAlias = Any
Kind = TypeVar("Kind")


@dataclass_transform(frozen_default=True)
def _operand(kind: type[Kind]) -> type[Kind]:
    """Make a dataclass that is frozen for mypy only, since real frozen ones are slow to create."""
    return dataclass(slots=True, unsafe_hash=True)(kind)


@_operand
class Ref:
    """The result of the node at `index`, or the part of it that `item` subscripts."""

    index: int
    item: tuple[int, ...] = ()


@_operand
class State:
    """Something that the model holds, by its dotted path."""

    path: str


@dataclass(frozen=True, slots=True)
class Sym:
    """A named constant, such as `torch.float32`, `torch.inf` or `...`."""

    text: str


@dataclass(frozen=True, slots=True)
class Make:
    """A value built from others: a list, a slice, a dict, a complex number, a process group."""

    kind: str
    items: tuple[Value, ...]


Operand: TypeAlias = Ref | State

ELLIPSIS = Sym("...")
EVERYTHING = Make("slice", (None, None, None))
#: Kinds whose items alternate between key and value: a mapping, an object, a named tuple.
KEYED = frozenset({"dict", "fields", "row"})


def number(value: float) -> Value:
    """Return a float as a value. Those with no literal get a name, so NaN equals itself."""
    if math.isfinite(value):
        return value
    return Sym("torch.nan" if value != value else "torch.inf" if value > 0 else "-torch.inf")


def keyed(kind: str, pairs: Iterable[tuple[Value, Value]]) -> Make:
    return Make(kind, tuple(part for pair in pairs for part in pair))


def pairs_of(value: Make) -> list[tuple[Value, Value]]:
    return list(zip(value.items[::2], value.items[1::2]))


def items_of(value: Value) -> tuple[Value, ...]:
    """Return what a tuple or a built value holds; nothing for any other."""
    return value.items if type(value) is Make else value if type(value) is tuple else ()


def collect_operands(values: Iterable[Value], into: list[Operand]) -> list[Operand]:
    for value in values:
        kind = type(value)
        if kind is Ref or kind is State:
            into.append(value)
        elif kind is tuple:
            collect_operands(value, into)
        elif kind is Make:
            collect_operands(value.items, into)
    return into


def same_literals(before: Sequence[Value], after: Sequence[Value]) -> bool:
    """Whether two lists of values are equal apart from their operands. 1 and 1.0 differ."""
    if len(before) != len(after):
        return False
    for a, b in zip(before, after):
        kind = type(a)
        if kind is not type(b):
            return False
        if kind is Ref or kind is State:
            continue
        if kind is tuple:
            same = same_literals(a, b)
        elif kind is Make:
            same = a.kind == b.kind and same_literals(a.items, b.items)
        else:
            same = a == b and (kind is not float or math.copysign(1, a) == math.copysign(1, b))
        if not same:
            return False
    return True


def substitute(value: Value, swap: Callable[[Any], Value]) -> Value:
    """Return `value` with `swap` applied to each operand in it."""
    kind = type(value)
    if kind is Ref or kind is State:
        return swap(value)
    if kind is tuple:
        return substitute_each(value, swap)
    if kind is Make:
        return Make(value.kind, substitute_each(value.items, swap))
    return value


def substitute_each(values: Iterable[Value], swap: Callable[[Any], Value]) -> tuple[Value, ...]:
    found = []
    for value in values:
        kind = type(value)
        if kind is Ref or kind is State:
            found.append(swap(value))
        else:
            found.append(substitute(value, swap) if kind is tuple or kind is Make else value)
    return tuple(found)
