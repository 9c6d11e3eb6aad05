"""Python numbers that remember which node they came from, so the graph holds for other values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

from ...graph.values import Ref


class Follower(Protocol):
    def arithmetic(self, op: str, operands: tuple[Any, ...], result: Any) -> Any:
        """Record a step on traced numbers, and return its result, traced in turn."""

    def used_plainly(self, value: Traced) -> None:
        """Note that Python is about to use a traced number without its origin."""

    def shown(self, value: Traced) -> None:
        """Note that a traced number was turned into text."""


class Traced:
    """A number that is the result of node `ref`, and reports its uses to `follower`."""

    ref: Ref
    follower: Follower

    @property
    def plain(self) -> Any:
        return float.__float__(self) if isinstance(self, float) else int.__int__(self)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.plain), (self.plain,)

    def __hash__(self) -> int:
        self.follower.used_plainly(self)
        return hash(self.plain)

    def __format__(self, spec: str) -> str:
        self.follower.shown(self)
        return format(self.plain, spec)

    def __repr__(self) -> str:
        return self.__format__("")


class TracedInt(Traced, int):
    def __int__(self) -> int:
        self.follower.used_plainly(self)
        return int(self.plain)


class TracedFloat(Traced, float):
    pass


def traced(value: Any, ref: Ref, follower: Follower) -> Any:
    result = TracedFloat(value) if isinstance(value, float) else TracedInt(value)
    result.ref, result.follower = ref, follower
    return result


def plain(value: Any) -> Any:
    return value.plain if isinstance(value, Traced) else value


def _method(op: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """Return a special method that computes `function`, and has it recorded as `op`."""

    def method(self: Traced, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        return self.follower.arithmetic(op, operands, function(*map(plain, operands)))

    return method


for _name in "add sub mul truediv floordiv mod pow".split():
    _function = getattr(operator, _name)
    setattr(Traced, f"__{_name}__", _method(f"operator.{_name}", _function))
    setattr(Traced, f"__r{_name}__", _method(f"operator.{_name}", _function, reflected=True))
for _name in "eq ne lt le gt ge neg pos abs".split():
    setattr(Traced, f"__{_name}__", _method(f"operator.{_name}", getattr(operator, _name)))
for _name in "floor ceil trunc".split():
    setattr(Traced, f"__{_name}__", _method(f"math.{_name}", getattr(math, _name)))
for _name, _op, _function in (
    ("bool", "operator.truth", bool),
    ("round", "round", round),
    ("float", "float", float),
):
    setattr(Traced, f"__{_name}__", _method(_op, _function))
setattr(TracedFloat, "__int__", _method("int", int))  # noqa: B010
