"""Finds the stretches of lines that repeat, and has each rolled into a loop.

    a = block(self.layers[0], x)        a = x
    b = block(self.layers[1], a)   ->   for i in range(3):
    c = block(self.layers[2], b)            a = block(self.layers[i], a)

That stretch has three rounds. Its *period*, the number of lines in a round, is 1. `a` is
*carried* from round to round, and `x` is its initial value. A hole is a line's operand.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from .fold import Local
from .lines import BLOCK, OWN, Hole, Line
from .loops import Loop, Starts, Stretch, runs_of, spaced

_LONGEST_PERIOD = 2_000
_PERIODS_TRIED = 8
#: How many rounds back a loop may read, as a multistep sampler does.
_LONGEST_LAG = 4
#: The lines that a loop must save, unless it plainly runs over the layers of a stack.
_LEAST_SAVED = 4
#: With more runs of equal calls than this, a stack has a period rather than a few atypical layers.
_MOST_RUNS = 5
#: How many lines may be looked at, in all and for each line, before only short periods are tried.
_EFFORT, _EFFORT_PER_LINE, _SHORT = 200_000, 10, 4


def rolled(lines: list[Line], layers: bool) -> list[Line]:
    """Return the lines with their repeats replaced by loops.

    With `layers`, only where an index advances, as in `layers[0]`, `layers[1]` or a cache's keys.
    """
    if layers and sum(1 for line in lines if line.indices) < 2:
        return lines
    known: dict[object, int] = {}
    usual = dict(_atypical_layers(lines)) if layers else {}
    letters = [
        known.setdefault((usual.get(at) or line.pattern or at, line.modes), len(known))
        for at, line in enumerate(lines)
    ]
    if len(lines) - len(known) < (1 if layers else 2):
        return lines
    # With one character for each distinct pattern, `str.find` searches for repeats.
    return _Roller(lines, "".join(map(chr, letters)), layers).run()


def _atypical_layers(lines: Sequence[Line]) -> Iterator[tuple[int, str]]:
    """Yield the line of each layer that calls another function than most, and the usual pattern.

    One edited layer is such a layer. If the layers also return a cache, and that one were left out
    of the loop, the cache would be in pieces in every function that it passes through.
    """
    #: By what the calls take and return: each run through the stack, as lines by layer.
    stacks: dict[object, list[dict[tuple[str, ...], int]]] = {}
    for at, line in enumerate(lines):
        if len(line.variables) > 1 and line.indices:
            passes = stacks.setdefault((line.variables, len(line.holes), line.modes), [{}])
            if line.indices in passes[-1]:
                passes.append({})
            passes[-1][line.indices] = at
    for places in (one.values() for passes in stacks.values() for one in passes):
        patterns = [lines[at].pattern for at in places]
        if 1 < len(runs_of(patterns)) <= min(_MOST_RUNS, len(patterns) - 1):
            usual = Counter(patterns).most_common(1)[0][0]
            yield from ((at, usual) for at in places if lines[at].pattern != usual)


class _Counter(NamedTuple):
    """The index that becomes a loop's variable."""

    #: Its line within a round, and its position among that line's indices.
    line: int
    position: int
    first: int
    step: int


class _Roller:
    def __init__(self, lines: list[Line], letters: str, layers: bool) -> None:
        self._lines, self._letters, self._layers = lines, letters, layers
        self._indices = [line.indices for line in lines] if layers else []
        self._effort = _EFFORT + _EFFORT_PER_LINE * len(lines)
        #: Where each variable is to be found among the new lines, from the first loop on.
        self._moved: dict[tuple[int, int], Local] = {}
        #: No loop is looked for before this line.
        self._resume = 0
        self._last_use: dict[tuple[int, int], int] = {}

    def run(self) -> list[Line]:
        done: list[Line] = []
        start = 0
        while start < len(self._lines):
            if start >= self._resume and self._recurs(start) and (loop := self._best(start)):
                for key, (variable, item) in loop.results.items():
                    self._moved[key] = Local(len(done), variable, item)
                done.append(loop.line)
                start = loop.end
                continue
            line = self._lines[start]
            if start > len(done):
                line = line._replace(holes=tuple(map(self._renumbered, line.holes)))
                for variable in range(len(line.variables)):
                    self._moved[start, variable] = Local(len(done), variable, ())
            done.append(line)
            start += 1
        return done

    def _renumbered(self, hole: Hole) -> Hole:
        """Return where an operand is found now that the earlier loops are rolled."""
        if type(hole) is Local and (new := self._moved.get(hole[:2])):
            return Local(new.statement, new.output, new.item + hole.item) if hole.item else new
        return hole

    def _recurs(self, start: int) -> bool:
        """Return whether a loop could start here: this line recurs at once, or two do later."""
        letters, end = self._letters, start + 2 + _LONGEST_PERIOD
        pair = letters[start : start + 2]
        return pair == letters[start] * 2 or letters.find(pair, start + 1, end) >= 0

    def _periods(self, start: int) -> Iterator[int]:
        """Yield the lengths that one round might have."""
        yield from (1, 2)
        letters, at = self._letters, start + 2
        end = start + 3 + (_LONGEST_PERIOD if self._effort > 0 else _SHORT)
        for _ in range(_PERIODS_TRIED):
            if (at := letters.find(letters[start : start + 3], at + 1, end)) < 0:
                return
            yield at - start

    def _best(self, start: int) -> Loop | None:
        """Return the loop from this line that has the most rounds, of those that pay.

        It moves `_resume` on if one begins better later, or if the effort is used up.
        """
        best: tuple[Stretch, Loop] | None = None
        least = 2 if self._layers else 3
        for period in self._periods(start):
            if not self._letters.startswith(self._letters[start : start + period] * least, start):
                continue
            stretch = self._stretch(start, period)
            if stretch and len(stretch.indices) >= least:
                loop = self._loop(stretch)
                if self._pays(loop, self._lines[start : start + period]):
                    best, least = (stretch, loop), loop.rounds + 1
                    continue
                self._effort -= loop.rounds * loop.tables
                if self._effort < 0:
                    self._resume = loop.end
        if not best or self._begins_better_later(best[0]):
            return None
        stretch, loop = best
        # The index of a sequence's last item is written as -1, which follows no formula.
        if loop.tables and not self._layers and loop.rounds > _LONGEST_LAG + 1:
            shorter = self._loop(stretch._replace(indices=stretch.indices[:-1]))
            return shorter if shorter.tables < loop.tables else loop
        return loop

    def _loop(self, stretch: Stretch) -> Loop:
        return Loop(self._lines, stretch, self._renumbered, self._uses())

    def _begins_better_later(self, stretch: Stretch) -> bool:
        """Return whether a loop of as many rounds, begun at a later line, carries fewer values.

        If so, `_resume` is set to that line.
        """
        start, period, uses = stretch.start, stretch.period, self._uses()
        # Its running sum is how many variables are alive on entering each line of a round.
        changes = [0] * (period + 1)
        for at in range(start, start + period):
            for variable in range(len(self._lines[at].variables)):
                reach = uses.get((at, variable), at) - at
                if 0 < reach < period:
                    after, last = at - start + 1, at - start + reach
                    changes[after] += 1
                    changes[last % period + 1] -= 1
                    changes[0] += last >= period
        crossing = list(accumulate(changes[:-1]))
        if not (shift := crossing.index(min(crossing))):
            return False
        later = self._stretch(start + shift, period)
        if not later or len(later.indices) < len(stretch.indices):
            return False
        self._resume = start + shift
        return True

    def _uses(self) -> dict[tuple[int, int], int]:
        """Return the last line that reads each variable."""
        if not self._last_use:
            for at, line in enumerate(self._lines):
                self._last_use.update({h[:2]: at for h in line.holes if type(h) is Local})
        return self._last_use

    def _pays(self, loop: Loop, first: Sequence[Line]) -> bool:
        """Return whether a loop reads better than its rounds written out. `first` is one round."""
        if len(loop.runs) == loop.rounds:
            return False
        if self._layers and any(BLOCK in line.pattern for line in first):
            return True
        plain = self._layers and not loop.tables
        return loop.rounds >= 3 and (plain or loop.saved >= _LEAST_SAVED)

    def _stretch(self, start: int, period: int) -> Stretch | None:
        """Return the longest run of rounds with this start and period."""
        lines, letters = self._lines, self._letters
        counter = self._counter(start, period)
        if self._layers and not counter:
            return None
        first, count, starts = letters[start : start + period], 1, Starts()
        while letters.startswith(first, at := start + count * period):
            self._effort -= period
            if counter:
                index = lines[at + counter.line].indices[counter.position : counter.position + 1]
                if index != (str(counter.first + count * counter.step),):
                    break
            found = starts.copy()
            if not all(self._fits_loop(n, start, period, found) for n in range(at, at + period)):
                break
            count, starts = count + 1, found
        origin, step = (counter.first, counter.step) if counter else (0, 1)
        return Stretch(start, period, range(origin, origin + count * step, step), starts)

    def _counter(self, start: int, period: int) -> _Counter | None:
        """Return the first index that differs between the first two rounds."""
        middle, indices = start + period, self._indices
        first, second = indices[start:middle], indices[middle : middle + period]
        for offset, (a, b) in enumerate(zip(first, second) if first != second else ()):
            for position, pair in enumerate(zip(a, b) if a != b else ()):
                if (found := spaced(pair)) and 0 <= min(found) <= max(found) < 10**6:
                    return _Counter(offset, position, found.start, found.step)
        return None

    def _fits_loop(self, at: int, start: int, period: int, starts: Starts) -> bool:
        """Return whether one line of a loop can stand for this line and the one a round earlier.

        Each operand has to be one of: the loop's own result, a round later; the same outside value;
        a carried value that takes over from an initial one; or an outside value picked by round.
        """
        line = self._lines[at]
        for position, (y, z) in enumerate(zip(self._lines[at - period].holes, line.holes)):
            if type(y) is Local and y.statement >= start:
                shifted = type(z) is Local and z[:2] == (y.statement + period, y.output)
                good = shifted and len(y.item) == len(_subscripts(z))
            elif y == z:
                continue
            elif type(z) is Local and z.statement >= start:
                earlier = self._lines[start + (at - start) % period : at : period]
                good = z.statement < start + period and self._note_initial_values(
                    earlier, position, z, starts
                )
            elif any(type(hole) is Local and hole.statement == OWN for hole in (y, z)):
                good = False
            else:  # A call may take another outside value in each round, such as one of two masks.
                good = (
                    BLOCK in line.pattern
                    or _one_source(self._renumbered(y), self._renumbered(z))
                    or self._is_carried_later(at, position, start, period)
                )
            if not good:
                return False
        return True

    def _note_initial_values(
        self, earlier: Sequence[Line], position: int, later: Local, starts: Starts
    ) -> bool:
        """Add to `starts` the initial values of `later`, a carried operand of the `earlier` lines.

        Return False if that conflicts with what is there, or lies too many rounds back.
        """
        for lag, line in enumerate(reversed(earlier), 1):
            hole = self._renumbered(line.holes[position])
            keep = len(_subscripts(hole)) - len(later.item)
            if keep < 0 or lag > _LONGEST_LAG or (type(hole) is Local and hole.statement == OWN):
                return False
            hole = hole._replace(item=hole.item[:keep]) if type(hole) is Local else hole
            if starts.setdefault((later.statement, later.output, lag), hole) != hole:
                return False
        return True

    def _is_carried_later(self, at: int, position: int, start: int, period: int) -> bool:
        """Return whether a later round has a result of the first round as this operand."""
        later = self._lines[at + period : start + (_LONGEST_LAG + 1) * period : period]
        holes = (hole for line in later for hole in line.holes[position : position + 1])
        return any(
            type(hole) is Local and start <= hole.statement < start + period for hole in holes
        )


def _subscripts(hole: Hole) -> tuple[int, ...]:
    """Return the indices that are applied to a variable: (1, 0) for `split[1][0]`."""
    return hole.item if type(hole) is Local else ()


def _one_source(a: Hole, b: Hole) -> bool:
    """Return whether both are parameters, or both are items of one variable."""
    if type(a) is Local and type(b) is Local:
        return a[:2] == b[:2] and len(a.item) == len(b.item)
    return type(a) is type(b) is int
