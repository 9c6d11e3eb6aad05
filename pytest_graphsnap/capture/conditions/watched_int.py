"""Integers that know how they follow the inputs' sizes, and report what they are compared with."""

from __future__ import annotations

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import Any

from ...graph.conditions import Condition, Sizes, When

#: No input is this long; such a number stands for "no limit".
_ENDLESS = 2**31
#: A number that took more steps than this, as a sum in a loop does, is no longer followed.
_DEEPEST = 32
#: The sampled sizes have each remainder by this.
_SAMPLED_REMAINDERS = 4
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

#: A number, for any sizes.
SizeFunction = Callable[[Sizes], Any]


class Crossings:
    """The nearest sizes at which a run would go another way."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        #: Where a comparison comes out the other way.
        self.thresholds: set[Condition] = set()
        #: Where a second chunk begins or the last is full. There are ever more of these.
        self.chunks: set[Condition] = set()

    def compared(self, how: str, a: SizeFunction, b: SizeFunction) -> None:
        """Note where the comparison `how`, such as "lt", would give the other answer."""
        if how not in ("eq", "ne"):
            compare = getattr(operator, how)
            _note(self.thresholds, self._nearest(lambda sizes: compare(a(sizes), b(sizes))))
        elif a(self.sizes) != b(self.sizes):
            reached = operator.ge if a(self.sizes) < b(self.sizes) else operator.le
            crossings = self._nearest(lambda sizes: reached(a(sizes), b(sizes)))
            points = (
                (crossing.sizes[0][0], crossing.resolved(self.sizes)) for crossing in crossings
            )
            _note(
                self.thresholds,
                (_exactly(name, sizes[name]) for name, sizes in points if a(sizes) == b(sizes)),
            )

    def cut(self, size: SizeFunction, chunk: int) -> None:
        """Note where an axis that is cut into chunks gets its second."""
        if 0 < size(self.sizes) < chunk:
            _note(self.chunks, self._nearest(lambda sizes: size(sizes) > chunk))

    def divided(self, size: SizeFunction, chunk: int) -> None:
        """Callback for `size // chunk`. Note where an axis gets its second chunk."""
        self.cut(size, chunk)
        if abs(size(self.sizes) // chunk) == 1:  # As in `(n + chunk - 1) // chunk`.
            crossings = self._nearest(lambda sizes: size(sizes) // chunk)
            _note(
                self.chunks, (t for t in crossings if t.sizes[0][1] > 2 * self.sizes[t.sizes[0][0]])
            )

    def left_over(self, size: SizeFunction, chunk: int) -> None:
        """Callback for `size % chunk`."""
        self.cut(size, chunk)
        if chunk > _SAMPLED_REMAINDERS and size(self.sizes) % chunk:
            _note(self.chunks, self._multiples(size, chunk))

    def _multiples(self, size: SizeFunction, chunk: int) -> Iterator[Condition]:
        """Yield, for each axis, its next size at which `size` is a multiple of `chunk`."""
        now = size(self.sizes)
        for name, start in self.sizes.items():
            slope = size({**self.sizes, name: start + 1}) - now
            if not now % (common := math.gcd(slope, chunk)):
                period = chunk // common
                steps = -now // common * pow(slope // common, -1, period) % period
                yield _exactly(name, start + steps)

    def _nearest(self, outcome: SizeFunction) -> Iterator[Condition]:
        """Yield, for each axis and direction, the last size at which `outcome` is as it is now."""
        now = outcome(self.sizes)
        for name, start in self.sizes.items():

            def differs(size: int, name: str = name) -> bool:
                return bool(outcome({**self.sizes, name: size}) != now)

            # Size 1 is always recorded.
            for when, way in (
                (When.ABOVE, range(start, _ENDLESS)),
                (When.BELOW, range(start, 1, -1)),
            ):
                if way and differs(way[-1]):
                    yield Condition(when, ((name, way[bisect_left(way, True, key=differs) - 1]),))


def _exactly(name: str, size: int) -> Condition:
    return Condition(When.EXACTLY, ((name, size),))


def _note(found: set[Condition], crossings: Iterator[Condition]) -> None:
    """Add the crossing with the shortest input, where several axes have one."""
    crossing = min(crossings, key=lambda one: one.sizes[0][1], default=None)
    if crossing and crossing.sizes[0][1] < _ENDLESS:
        found.add(crossing)


class WatchedInt(int):
    """A size, or a number computed from sizes in `depth` steps."""

    crossings: Crossings
    function: SizeFunction
    depth: int

    @staticmethod
    def of(function: SizeFunction, crossings: Crossings, depth: int = 0) -> WatchedInt:
        result = WatchedInt(function(crossings.sizes))
        result.crossings, result.function, result.depth = crossings, function, depth
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __neg__(self) -> int:
        return self * -1

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other


def function_of(value: Any, crossings: Crossings) -> SizeFunction | None:
    """Return how a number follows the sizes. One that an earlier run cached is a constant."""
    if type(value) is WatchedInt:
        return (
            value.function if value.crossings is crossings else function_of(int(value), crossings)
        )
    return (lambda _: value) if type(value) in (int, float) else None


def _comparison(how: str) -> Callable[[WatchedInt, Any], Any]:
    def method(self: WatchedInt, other: Any) -> Any:
        if function := function_of(other, self.crossings):
            self.crossings.compared(how, self.function, function)
        return getattr(int, f"__{how}__")(self, other)

    return method


def _arithmetic(name: str) -> Callable[[WatchedInt, Any], Any]:
    apply, reflected = getattr(operator, name.removeprefix("r")), name.startswith("r")

    def method(self: WatchedInt, other: Any) -> Any:
        result = getattr(int, f"__{name}__")(self, other)
        depth = self.depth + getattr(other, "depth", 0) + 1 if isinstance(other, int) else 0
        if not 0 < depth <= _DEEPEST or not (theirs := function_of(other, self.crossings)):
            return result
        a, b = (theirs, self.function) if reflected else (self.function, theirs)
        return WatchedInt.of(lambda sizes: apply(a(sizes), b(sizes)), self.crossings, depth)

    return method


def _division(
    name: str, tell: Callable[[Crossings, SizeFunction, int], None]
) -> Callable[..., Any]:
    plain = getattr(int, f"__{name}__")
    followed = _arithmetic(name) if name == "floordiv" else plain

    def method(self: WatchedInt, other: Any) -> Any:
        if type(other) is not int or other < 1:
            return plain(self, other)
        tell(self.crossings, self.function, other)
        return followed(self, other)

    return method


for _name in COMPARISONS:
    setattr(WatchedInt, f"__{_name}__", _comparison(_name))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul"):
    setattr(WatchedInt, f"__{_name}__", _arithmetic(_name))
for _name, _tell in (
    ("floordiv", Crossings.divided),
    ("truediv", Crossings.cut),
    ("mod", Crossings.left_over),
):
    setattr(WatchedInt, f"__{_name}__", _division(_name, _tell))
