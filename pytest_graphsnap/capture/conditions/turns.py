"""Numbers that know how they follow the inputs' sizes, and tell where a comparison would turn."""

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
Rule = Callable[[Sizes], Any]


class Turns:
    """The nearest sizes at which a run would go another way."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        #: Where a comparison comes out the other way.
        self.thresholds: set[Condition] = set()
        #: Where a second chunk begins or the last is full. There are ever more of these.
        self.chunks: set[Condition] = set()

    def compared(self, how: str, a: Rule, b: Rule) -> None:
        if how not in ("eq", "ne"):
            compare = getattr(operator, how)
            _note(self.thresholds, self._crossings(lambda sizes: compare(a(sizes), b(sizes))))
        elif a(self.sizes) != b(self.sizes):
            reached = operator.ge if a(self.sizes) < b(self.sizes) else operator.le
            turns = self._crossings(lambda sizes: reached(a(sizes), b(sizes)))
            points = ((turn.sizes[0][0], turn.resolved(self.sizes)) for turn in turns)
            _note(
                self.thresholds,
                (_exactly(name, sizes[name]) for name, sizes in points if a(sizes) == b(sizes)),
            )

    def cut(self, size: Rule, chunk: int) -> None:
        if 0 < size(self.sizes) < chunk:
            _note(self.chunks, self._crossings(lambda sizes: size(sizes) > chunk))

    def divided(self, size: Rule, chunk: int) -> None:
        self.cut(size, chunk)
        if abs(size(self.sizes) // chunk) == 1:  # As in `(n + chunk - 1) // chunk`.
            turns = self._crossings(lambda sizes: size(sizes) // chunk)
            _note(self.chunks, (t for t in turns if t.sizes[0][1] > 2 * self.sizes[t.sizes[0][0]]))

    def left_over(self, size: Rule, chunk: int) -> None:
        self.cut(size, chunk)
        if chunk > _SAMPLED_REMAINDERS and size(self.sizes) % chunk:
            _note(self.chunks, self._multiples(size, chunk))

    def _multiples(self, size: Rule, chunk: int) -> Iterator[Condition]:
        now = size(self.sizes)
        for name, start in self.sizes.items():
            slope = size({**self.sizes, name: start + 1}) - now
            if not now % (common := math.gcd(slope, chunk)):
                period = chunk // common
                steps = -now // common * pow(slope // common, -1, period) % period
                yield _exactly(name, start + steps)

    def _crossings(self, outcome: Rule) -> Iterator[Condition]:
        now = outcome(self.sizes)
        for name, start in self.sizes.items():

            def turned(size: int, name: str = name) -> bool:
                return bool(outcome({**self.sizes, name: size}) != now)

            # Size 1 is always recorded.
            for when, way in (
                (When.ABOVE, range(start, _ENDLESS)),
                (When.BELOW, range(start, 1, -1)),
            ):
                if way and turned(way[-1]):
                    yield Condition(when, ((name, way[bisect_left(way, True, key=turned) - 1]),))


def _exactly(name: str, size: int) -> Condition:
    return Condition(When.EXACTLY, ((name, size),))


def _note(found: set[Condition], turns: Iterator[Condition]) -> None:
    """Where several axes can turn it, the shortest input will do."""
    if (turn := min(turns, key=lambda one: one.sizes[0][1], default=None)) is not None:
        found.update([turn] * (turn.sizes[0][1] < _ENDLESS))


class Watched(int):
    turns: Turns
    rule: Rule
    depth: int

    @staticmethod
    def of(rule: Rule, turns: Turns, depth: int = 0) -> Watched:
        result = Watched(rule(turns.sizes))
        result.turns, result.rule, result.depth = turns, rule, depth
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __neg__(self) -> int:
        return self * -1

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other


def rule_of(value: Any, turns: Turns) -> Rule | None:
    """A cache may hand back one of an earlier run, which is a plain number by now."""
    if type(value) is Watched:
        return value.rule if value.turns is turns else rule_of(int(value), turns)
    return (lambda _: value) if type(value) in (int, float) else None


def _comparison(how: str) -> Callable[[Watched, Any], Any]:
    def method(self: Watched, other: Any) -> Any:
        if rule := rule_of(other, self.turns):
            self.turns.compared(how, self.rule, rule)
        return getattr(int, f"__{how}__")(self, other)

    return method


def _arithmetic(name: str) -> Callable[[Watched, Any], Any]:
    apply, reflected = getattr(operator, name.removeprefix("r")), name.startswith("r")

    def method(self: Watched, other: Any) -> Any:
        result = getattr(int, f"__{name}__")(self, other)
        depth = self.depth + getattr(other, "depth", 0) + 1 if isinstance(other, int) else 0
        if not 0 < depth <= _DEEPEST or not (theirs := rule_of(other, self.turns)):
            return result
        a, b = (theirs, self.rule) if reflected else (self.rule, theirs)
        return Watched.of(lambda sizes: apply(a(sizes), b(sizes)), self.turns, depth)

    return method


def _division(name: str, tell: Callable[[Turns, Rule, int], None]) -> Callable[..., Any]:
    plain = getattr(int, f"__{name}__")
    followed = _arithmetic(name) if name == "floordiv" else plain

    def method(self: Watched, other: Any) -> Any:
        if type(other) is not int or other < 1:
            return plain(self, other)
        tell(self.turns, self.rule, other)
        return followed(self, other)

    return method


for _name in COMPARISONS:
    setattr(Watched, f"__{_name}__", _comparison(_name))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul"):
    setattr(Watched, f"__{_name}__", _arithmetic(_name))
for _name, _tell in (("floordiv", Turns.divided), ("truediv", Turns.cut), ("mod", Turns.left_over)):
    setattr(Watched, f"__{_name}__", _division(_name, _tell))
