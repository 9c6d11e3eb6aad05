"""Notices where the model's code compares a size with a number."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...graph.conditions import Condition, When

#: No input is this long; such a number stands for "no limit".
_ENDLESS = 2**31


class SizeWatcher(TorchFunctionMode):
    """Gives the model sizes that tell of their comparisons. A size is known by its value."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self._names = {size: name for name, size in sizes.items() if size > 1}
        self.sizes = sizes
        self.found: set[Condition] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if type(result) is torch.Size:
            return torch.Size([self._watched(size) for size in result])
        return self._watched(result) if func is torch.Tensor.size else result

    def _watched(self, size: Any) -> Any:
        name = self._names.get(size) if type(size) is int else None
        return _Watched.of(size, self, name, 1) if name else size

    def note(self, when: When, name: str, size: int) -> None:
        condition = Condition(when, ((name, size),))
        if 1 < condition.resolved({})[name] < _ENDLESS:  # Size 1 is always recorded.
            self.found.add(condition)


class _Watched(int):
    """A number that grows by `slope` with each step of the size `name`."""

    watcher: SizeWatcher
    name: str
    slope: int

    @staticmethod
    def of(value: int, watcher: SizeWatcher, name: str, slope: int) -> int:
        if not slope:
            return value
        result = _Watched(value)
        result.watcher, result.name, result.slope = watcher, name, slope
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def compared(self, compare: Callable[[Any, Any], bool], other: float) -> None:
        size = self.watcher.sizes[self.name]
        meeting = math.floor(size + (other - int(self)) / self.slope)
        now = compare(int(self), other)
        near = range(meeting - 1, meeting + 3)
        flipped = [n for n in near if compare(int(self) + self.slope * (n - size), other) != now]
        if compare in (operator.eq, operator.ne):
            if len(flipped) == 1:
                self.watcher.note(When.EXACTLY, self.name, flipped[0])
        elif flipped and flipped[0] > size:
            self.watcher.note(When.ABOVE, self.name, flipped[0] - 1)
        elif flipped:
            self.watcher.note(When.BELOW, self.name, flipped[-1] + 1)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _ENDLESS**2


def _comparison(name: str) -> Callable[[_Watched, Any], Any]:
    def method(self: _Watched, other: Any) -> Any:
        if _is_number(other):
            self.compared(getattr(operator, name), other)
        return getattr(int, f"__{name}__")(self, other)

    return method


def _linear(name: str, slope: Callable[[int, int, int], int]) -> Callable[[_Watched, Any], Any]:
    def method(self: _Watched, other: Any) -> Any:
        result = getattr(int, f"__{name}__")(self, other)
        if result is NotImplemented:
            return result
        theirs = other.slope if type(other) is _Watched and other.name == self.name else 0
        return _Watched.of(result, self.watcher, self.name, slope(self.slope, int(other), theirs))

    return method


def _division(name: str) -> Callable[[_Watched, Any], Any]:
    """A size that is divided into larger chunks has a second one past the first."""

    def method(self: _Watched, other: Any) -> Any:
        if type(other) is int and _is_number(other) and 0 < int(self) < other:
            self.compared(operator.gt, other)
        return getattr(int, f"__{name}__")(self, other)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Watched, f"__{_name}__", _comparison(_name))
for _name in ("floordiv", "mod", "truediv"):
    setattr(_Watched, f"__{_name}__", _division(_name))
for _names, _slope in (
    (("add", "radd"), lambda own, _, theirs: own + theirs),
    (("sub",), lambda own, _, theirs: own - theirs),
    (("rsub",), lambda own, _, theirs: theirs - own),
    (("mul", "rmul"), lambda own, factor, theirs: 0 if theirs else own * factor),
):
    for _name in _names:
        setattr(_Watched, f"__{_name}__", _linear(_name, _slope))
