"""Finds the stretches of a body that repeat from one numbered layer to the next."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..graph.paths import is_index, without_indices
from .fold import Hole, Local, Statement

_LONGEST_PERIOD = 64
_PERIODS_TRIED = 6


@dataclass(frozen=True)
class Loop:
    """The statements from `start` repeat with `period`, once for each of `indices`."""

    start: int
    period: int
    indices: range
    #: For a result that the next round reads, by statement and output: what the first round reads.
    carried: dict[tuple[int, int], Hole]

    @property
    def end(self) -> int:
        return self.start + self.period * len(self.indices)


def find_loops(statements: Sequence[Statement]) -> Iterator[Loop]:
    numbered = list(accumulate(map(_numbered, statements), initial=0))
    if numbered[-1] < 2:
        return
    numbers: dict[object, int] = {}
    shapes = [numbers.setdefault(_shape(statement), len(numbers)) for statement in statements]
    start = 0
    while start < len(statements):
        ahead = shapes[start + 1 : start + 1 + _LONGEST_PERIOD]
        periods = [p for p, shape in enumerate(ahead, 1) if shape == shapes[start]]
        best: Loop | None = None
        for period in periods[:_PERIODS_TRIED]:
            if numbered[start + period] > numbered[start] and not (
                best and period % best.period == 0
            ):
                loop = _try(statements, shapes, start, period)
                best = loop if loop and (not best or loop.end > best.end) else best
        if best:
            yield best
        start = best.end if best else start + 1


def _paths(statement: Statement) -> list[str]:
    return [statement.module, *(hole for hole in statement.holes if isinstance(hole, str))]


def _numbered(statement: Statement) -> bool:
    return any(is_index(part) for path in _paths(statement) if path for part in path.split("."))


def _shape(statement: Statement) -> Statement:
    return statement._replace(holes=(), module=without_indices(statement.module))


def moving_parts(first: str, second: str) -> dict[int, tuple[int, int]] | None:
    """Return, by position, the indices in which two paths differ; None if more than that does."""
    a, b = first.split("."), second.split(".")
    differing = [(at, x, y) for at, (x, y) in enumerate(zip(a, b)) if x != y]
    if len(a) != len(b) or not all(is_index(x) and is_index(y) for _, x, y in differing):
        return None
    return {at: (int(x), int(y)) for at, x, y in differing}


def _advance(first: str, second: str, rounds: int) -> str:
    parts = first.split(".")
    for at, (x, y) in (moving_parts(first, second) or {}).items():
        parts[at] = str(x + (y - x) * rounds)
    return ".".join(parts)


def _try(
    statements: Sequence[Statement], shapes: list[int], start: int, period: int
) -> Loop | None:
    pattern = shapes[start : start + period]
    if shapes[start + period : start + 2 * period] != pattern:
        return None
    first, second = (statements[start + n * period : start + (n + 1) * period] for n in (0, 1))
    moves: list[tuple[int, int]] = []
    carried: dict[tuple[int, int], Hole] = {}
    for offset, (a, b) in enumerate(zip(first, second)):
        if a.op in ("input", "return"):
            return None
        for x, y in ((a.module, b.module), *zip(a.holes, b.holes)):
            if isinstance(x, str) and isinstance(y, str):
                if (moving := moving_parts(x, y)) is None:
                    return None
                moves += moving.values()
            elif isinstance(y, Local) and y.statement >= start + period:
                if x != y._replace(statement=y.statement - period):
                    return None
            elif isinstance(y, Local) and y.statement >= start:
                initial = _initial(x, y, start)
                overwritten = y.statement < start + offset
                if initial is None or overwritten or carried.setdefault(y[:2], initial) != initial:
                    return None
            elif _inside(x, start) or (x != y and a.callee < 0):
                return None
    steps = {y - x for x, y in moves}
    if len(steps) != 1:
        return None
    count = 2
    while shapes[(at := start + count * period) : at + period] == pattern and all(
        _continues(a, b, c, start, period, count)
        for a, b, c in zip(first, second, statements[at : at + period])
    ):
        count += 1
    if count < 3 and all(statement.callee < 0 for statement in first):
        return None
    origin, step = moves[0][0], steps.pop()
    return Loop(start, period, range(origin, origin + step * count, step), carried)


def _inside(hole: Hole, start: int) -> bool:
    return isinstance(hole, Local) and hole.statement >= start


def _initial(first: Hole, later: Local, start: int) -> Hole | None:
    """Return what a carried variable starts as, if the first round can read it the same way."""
    if _inside(first, start):
        return None
    if not later.item:
        return first
    return (
        first._replace(item=()) if isinstance(first, Local) and first.item == later.item else None
    )


def _continues(a: Statement, b: Statement, c: Statement, start: int, period: int, n: int) -> bool:
    """Whether `c`, in round `n`, goes on from `a` and `b` in the first two rounds."""
    for x, y, z in ((a.module, b.module, c.module), *zip(a.holes, b.holes, c.holes)):
        if isinstance(x, str) and isinstance(y, str):
            good = z == _advance(x, y, n)
        elif isinstance(y, Local) and y.statement >= start:
            good = z == y._replace(statement=y.statement + (n - 1) * period)
        else:  # A call may take another outside value in each round, such as one of two masks.
            good = z == y or (c.callee >= 0 and not _inside(z, start))
        if not good:
            return False
    return True
