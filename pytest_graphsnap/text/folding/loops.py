"""Writes the rounds of a stretch as one loop, which is a line like any other."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from ...graph.modes import Modes
from .fold import Local
from .lines import (
    APART,
    FIELD,
    NUMBER,
    OWN,
    SIZE,
    Gathered,
    Hole,
    Line,
    Number,
    Part,
    Variable,
    margins,
    offset_text,
    own,
    range_text,
)
from .naming import number_name, unnumbered

#: The text before a keyword's value, unless that is an index.
_SETTING = re.compile(r"\w(?<!index)(?<!number)=$")
_INTEGER = re.compile(r"-?[0-9]{1,18}")

#: What stands for a result of so many rounds before the first: by line, variable and that lag.
Starts = dict[tuple[int, int, int], Hole]
#: A statement of a loop's body, and the modes that it runs in.
_Row = tuple[Modes, list[Part]]


class Stretch(NamedTuple):
    """The lines from `start` repeat with `period`, once for each of `indices`."""

    start: int
    period: int
    indices: range
    starts: Starts


def spaced(values: Sequence[str]) -> range | None:
    """Return the numbers as a range, if they are one."""
    if not all(map(_INTEGER.fullmatch, values)) or values[0] == values[1]:
        return None
    first, step = int(values[0]), int(values[1]) - int(values[0])
    found = range(first, first + step * len(values), step)
    return found if all(str(n) == value for n, value in zip(found, values)) else None


def runs_of(items: Sequence[object]) -> list[slice]:
    """Return the runs of equal neighbours."""
    starts = [at for at in range(1, len(items)) if items[at] != items[at - 1]]
    return [slice(*ends) for ends in pairwise([0, *starts, len(items)])]


class Loop:
    """The rounds of a stretch, merged into one `line`.

    `outside` renumbers a hole that refers to a line before the loop. `last_use` gives the last line
    that reads each variable. `saved` is how many lines of text the loop saves.

    Where some layers of a stack call another block, each run of equal calls gets a `for` of its
    own. Those share their variables, so the code around them is the same as for one loop.
    """

    def __init__(
        self,
        lines: Sequence[Line],
        stretch: Stretch,
        outside: Callable[[Hole], Hole],
        last_use: Mapping[tuple[int, int], int],
    ) -> None:
        self._start, self._period, self._indices, self._starts = stretch
        self.rounds = len(self._indices)
        self.end = self._start + self._period * self.rounds
        self._outside, self._variables = outside, list[Variable]()
        #: How many things it has to list round by round.
        self.tables = 0
        #: For each variable that outlives it: the loop's own, and the item of that.
        self.results: dict[tuple[int, int], tuple[int, tuple[int, ...]]] = {}
        places = range(self._start, self._start + self._period)
        rounds = {at: lines[at : self.end : self._period] for at in places}
        self.runs = runs_of([*zip(*([line.pattern for line in same] for same in rounds.values()))])
        self._own = {
            (at, n): self._new(variable._replace(stem=unnumbered(variable.stem)))
            for at in places
            for n, variable in enumerate(lines[at].variables)
        }
        self._nested = {at for at in places if lines[at].depth}
        self._counter: Part = self._new(Variable("step")) if self._nested else "i"
        #: Copies of a variable as it was one round ago, two rounds ago, and so on.
        self._earlier: dict[tuple[int, int], list[Local]] = {}
        self._listed: dict[tuple[str, ...], Local] = {}
        self._before, self._top = list[list[Part]](), list[list[Part]]()
        self._columns = Counter(
            values for same in rounds.values() for values in zip(*(line.numbers for line in same))
        )
        parts = self._parts(rounds, last_use)
        depth = 1 + max(lines[at].depth for at in places)
        self.line = Line("", (), variables=tuple(self._variables), depth=depth).made_of(parts)
        unrolled = self.rounds * sum(lines[at].pattern.count("\n") + 1 for at in places)
        self.saved = unrolled - self.line.pattern.count("\n") - 1 - self.tables

    def _parts(
        self, rounds: Mapping[int, Sequence[Line]], last_use: Mapping[tuple[int, int], int]
    ) -> list[Part]:
        """Return the statements before the loop, its header and its body."""
        bodies = [
            [(same[0].modes, self._merged(at, same, run)) for at, same in rounds.items()]
            for run in self.runs
        ]
        self._carry()
        top: list[_Row] = [((), parts) for parts in self._top]
        stores: list[_Row] = [((), parts) for parts in self._collect(last_use)]
        loops = [self._for(run, top + body + stores) for run, body in zip(self.runs, bodies)]
        return [part for statement in self._before + loops for part in ("\n", *statement)][1:]

    def _for(self, run: slice, body: Sequence[_Row]) -> list[Part]:
        parts: list[Part] = ["for ", self._counter, f" in {range_text(self._indices[run])}:"]
        for (lead, newline), (_, line) in zip(margins(modes for modes, _ in body), body):
            parts += [lead, *(p.replace("\n", newline) if isinstance(p, str) else p for p in line)]
        return parts

    def _new(self, variable: Variable) -> Local:
        self._variables.append(variable)
        return own(len(self._variables) - 1)

    def _merged(self, at: int, every: Sequence[Line], run: slice) -> list[Part]:
        """Return one line of a run's body, given that line in every round.

        Only a call that differs between the runs has numbers of its own in each. Its tables stand
        in the call, so those at the top of the body hold for all runs.
        """
        if len(self.runs) > 1 and len({line.pattern for line in every}) == 1:
            run = slice(None)
        same, indices = every[run], self._indices[run]
        holes = zip(*(line.holes for line in every))
        numbers = enumerate(zip(*(line.numbers for line in same)))
        parts, merged = same[0].parts(), list[Part]()
        for position, part in enumerate(parts):
            if isinstance(part, str):
                merged.append(part)
            elif isinstance(part, Number):
                slot, values = next(numbers)
                if len(set(values)) == 1:
                    merged.append(part)
                    continue
                before, after = str(parts[position - 1]), str(parts[position + 1])
                name = partial(number_name, same[0], slot)
                is_setting = bool(_SETTING.search(before))
                formula = self._number(values, indices, part.mark, name, is_setting)
                if part.mark == FIELD:
                    formula = ["{", *formula, "}"]
                elif len(formula) > 1 and (before.endswith(("* ", "- ")) or after[:2] == " *"):
                    formula = ["(", *formula, ")"]
                merged += formula
            else:
                merged += self._read(at, next(holes))
        return merged

    # Numbers.

    def _number(
        self,
        values: tuple[str, ...],
        indices: range,
        mark: str,
        name: Callable[[], str],
        is_setting: bool = False,
    ) -> list[Part]:
        """Return a formula of the counter, or else a table, under a name if it needs one.

        Any two numbers lie on a line, so two rounds show only that an index follows the counter.
        That a setting does, such as a padding, is a coincidence.
        """
        found = spaced(values)
        if found and not found.step % indices.step:
            factor = found.step // indices.step
            if len(indices) > 2 or (abs(factor) == 1 and not is_setting):
                offset = found.start - factor * indices.start
                return self._linear(factor, offset, NUMBER if mark == NUMBER else SIZE)
        if values not in self._listed:
            choices, selector = self._table(values, indices)
            table = [Number(NUMBER, f"({', '.join(choices)})"), *selector]
            if mark == NUMBER and self._columns[values] <= 1:
                return table
            self._listed[values] = self._new(Variable(name()))
            self._top.append([self._listed[values], " = ", *table])
        return [self._listed[values]]

    def _linear(self, factor: int, offset: int, mark: str) -> list[Part]:
        """Return `factor * i + offset`."""
        term: list[Part] = [Number(mark, str(abs(factor))), " * "] if abs(factor) > 1 else []
        term.append(self._counter)
        if factor < 0:
            return [Number(mark, str(offset)), " - ", *term]
        sign = " + " if offset > 0 else " - "
        return [*term, sign, Number(mark, str(abs(offset)))] if offset else term

    def _table(self, values: Sequence[Any], indices: range) -> tuple[Sequence[Any], list[Part]]:
        """Return a table of the values, and the subscript that picks a round's."""
        self.tables += 1
        step, i = indices.step, self._counter
        stride = f" // {abs(step)}" if abs(step) > 1 else ""
        for period in range(2, min(len(values) // 2, 16) + 1):
            if values[period:] == values[:-period]:
                table = {n // abs(step) % period: v for n, v in zip(indices, values)}
                return [table[slot] for slot in range(period)], ["[", i, f"{stride} % {period}]"]
        least = min(indices[0], indices[-1]) // abs(step)
        return values[:: 1 if step > 0 else -1], ["[", i, f"{stride}{offset_text(-least)}]"]

    # Variables.

    def _read(self, at: int, holes: tuple[Hole, ...]) -> list[Part]:
        """Return the expression for `holes[round]`, an operand of the line at `at`."""
        last = holes[-1]
        if type(last) is Local and last.statement == OWN:
            return [self._own[at, last.output]._replace(item=last.item)]
        if type(last) is Local and last.statement >= self._start:
            made, offset = divmod(last.statement - self._start, self._period)
            source = self._variable((self._start + offset, last.output), self.rounds - 1 - made, at)
            ends = [h.item[len(h.item) - len(last.item) :] for h in self._locals(holes)]
            return self._items(source, ends if last.item else [()])
        outer = tuple(map(self._outside, holes))
        if len(set(outer)) == 1:
            return [outer[0]]
        found = [hole for hole in outer if type(hole) is Local]
        if len(found) == len(outer) and len({(h[:2], len(h.item)) for h in found}) == 1:
            return self._items(found[0], [hole.item for hole in found])
        parameters = tuple([hole for hole in outer if type(hole) is int])
        if len(set(parameters)) == len(outer):
            return [Gathered(self._indices, parameters), "[", self._counter, "]"]
        choices, selector = self._table(outer, self._indices)
        listed = [part for hole in choices for part in (", ", hole, APART)]
        return ["(", *listed[1:], ")", *selector]

    def _locals(self, holes: Sequence[Hole]) -> list[Local]:
        return [hole for hole in map(self._outside, holes) if type(hole) is Local]

    def _items(self, source: Local, items: Sequence[tuple[int, ...]]) -> list[Part]:
        """Return `source` with the subscripts that pick each round's item."""
        columns = [tuple(map(str, column)) for column in zip(*items)]
        fixed = next((n for n, c in enumerate(columns) if len(set(c)) > 1), len(columns))
        parts: list[Part] = [source._replace(item=items[0][:fixed])]
        for values in columns[fixed:]:
            if len(set(values)) > 1:
                parts += ["[", *self._number(values, self._indices, NUMBER, lambda: "at"), "]"]
            else:
                parts += ["[", values[0], "]"]
        return parts

    def _variable(self, key: tuple[int, int], lag: int, reader: int) -> Local:
        """Return what holds the result of `lag` rounds ago, when the line at `reader` runs."""
        unchanged = key[0] > reader or (key[0] == reader and reader not in self._nested)
        if not lag or (lag == 1 and unchanged):
            return self._own[key]
        copies, variable = self._earlier.setdefault(key, []), self._variables[self._own[key].output]
        while len(copies) < lag:
            stem = ("older_" if copies else "last_") + variable.stem
            copies.append(self._new(variable._replace(stem=stem, chained=False)))
        return copies[lag - 1]

    def _carry(self) -> None:
        """Add the assignments that hand results on from one round to the next."""
        for (at, output, lag), hole in self._starts.items():
            chain = [self._own[at, output], *self._earlier.get((at, output), ())]
            self._before.append([chain[lag - 1], " = ", hole])
        for key, copies in self._earlier.items():
            for older, newer in reversed([*zip(copies, [self._own[key], *copies])]):
                self._top.append([older, " = ", newer])

    def _collect(self, last_use: Mapping[tuple[int, int], int]) -> list[list[Part]]:
        """Return the lines that store each round's result, if more than the last is read later."""
        stores: list[list[Part]] = []
        for (first, output), hole in self._own.items():
            keys = [(at, output) for at in range(first, self.end, self._period)]
            if any(last_use.get(key, 0) >= self.end for key in keys[:-1]):
                stem = "each_" + self._variables[hole.output].stem
                every = self._new(Variable(stem, collected=True))
                self._before.append([every, " = {}"])
                stores.append([every, "[", self._counter, "] = ", hole])
                self.results.update({k: (every.output, (i,)) for k, i in zip(keys, self._indices)})
            else:
                self.results[keys[-1]] = (hole.output, ())
        return stores
