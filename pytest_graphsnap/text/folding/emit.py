"""Gives a block's variables their names, and writes it as the suite of a Python function."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import count, groupby

from ...graph.names import RESERVED, Namer
from ...graph.syntax import item_text, made_parts, state_text, value_text
from ...graph.values import Make, Operand, State, Sym, Value, substitute
from .blocks import KEY, Block
from .fold import Local
from .lines import (
    APART,
    BLOCK,
    FORMATTED,
    HOLE,
    MARK,
    OWN,
    STRING,
    Hole,
    Line,
    margins,
    offset_text,
    own,
    range_text,
)
from .loops import spaced

WIDTH = 100
#: Marks the round that a collected value comes from, until it is known whether `i` can say it.
_ROUND = re.compile("\x0e(\\d+)\x0f")
#: Four or more items of one collection in a row, and the brackets around them if they are alone.
_RUN = re.compile(
    "(?P<opening>(?<=[ (=])[(\\[])?(?:(?<=[(\\[])|(?<=, ))"
    "(?P<run>(?P<name>\\w+)\\[\x0e\\d+\x0f\\](?P<item>(?:\\[\\d+\\])*)"
    "(?:, (?P=name)\\[\x0e\\d+\x0f\\](?P=item)){3,})(?=(?P<next>[,)\\]]))(?(opening)[)\\]]?)"
)
_CALLEE = re.compile(BLOCK + r"(\d+)")
_FORMATTED = re.compile(f"{FORMATTED}({STRING})")
_IDLE = re.compile(r"^(\w+) = \1\n", re.MULTILINE)


class Emitter:
    """Writes one block. `functions` are the names of all blocks, by their numbers."""

    def __init__(self, block: Block, parameters: Sequence[str], functions: Sequence[str]) -> None:
        self._lines, self._parameters, self._functions = block.lines, parameters, functions
        self._namer = Namer(RESERVED, (KEY, *parameters, *block.numbers, *functions))
        self._names: list[list[str]] = []
        #: For a variable that a chain of layers shares: its name, and the result that it holds.
        self._shared: dict[str, tuple[str, tuple[int, int]]] = {}

    @cached_property
    def _uses(self) -> dict[tuple[int, int], int]:
        """The last line that reads each variable."""
        return {
            hole[:2]: at
            for at, line in enumerate(self._lines)
            for hole in line.holes
            if type(hole) is Local
        }

    def suite(self) -> str:
        """Return a block's statements, each after a line break."""
        text, returned = self._statements(), self._lines[-1].holes
        return f"{text}\n    return {', '.join(map(self._text, returned))}" if returned else text

    def own_suite(self, output: Value, wrapper: str) -> str:
        """Return the statements of `forward` or `joint`. `wrapper` formats the returned value."""
        text, holes = self._statements(), iter(self._lines[-1].holes)

        def named(operand: Operand) -> Sym:
            held = isinstance(operand, State)
            return Sym(state_text(operand.path) if held else self._text(next(holes)))  # type: ignore[union-attr]

        last = wrapper.format(_shortened(_pretty(substitute(output, named), WIDTH - 11)))
        return text + f"\nreturn {last}".replace("\n", "\n    ")

    def _statements(self) -> str:
        written = []
        for line in self._lines[:-1]:
            if line.pattern:
                self._name_variables(line)
                written.append((line.modes, self._line(line)))
            else:
                self._names.append([line.variables[0].stem])
        edges = margins(modes for modes, _ in written)
        return "".join([a + text.replace("\n", b) for (a, b), (_, text) in zip(edges, written)])

    def _text(self, hole: Hole) -> str:
        if not isinstance(hole, Local):
            assert isinstance(hole, int)
            return self._parameters[hole]
        at, variable, item = hole
        name = self._names[at][variable]  # OWN is the latest.
        if not item:
            return name
        if at != OWN and self._lines[at].variables[variable].collected:
            return f"{name}[\x0e{item[0]}\x0f]{item_text(item[1:])}"
        return name + item_text(item)

    def _name_variables(self, line: Line) -> None:
        at, names = len(self._names), []
        for variable, (stem, chained, _) in enumerate(line.variables):
            name, holder = self._shared.get(stem, ("", (0, 0))) if chained else ("", (0, 0))
            if not name or not self._is_free(holder, at, variable):
                name = self._namer(stem)
            if chained:
                self._shared[stem] = (name, (at, variable))
            names.append(name)
        self._names.append(names)

    def _is_free(self, holder: tuple[int, int], at: int, variable: int) -> bool:
        """Return whether a line's variable may take the name of `holder`, an earlier variable."""
        line, last = self._lines[at], self._uses.get(holder, 0)
        if holder[0] == at or last > at:
            return False
        if last < at or not line.depth:
            return True
        # A loop may read it only as this variable's start.
        reads = [n for n, h in enumerate(line.holes) if type(h) is Local and h[:2] == holder]
        opening = line.pattern[: line.pattern.index("for ")].count(HOLE)
        pieces = line.pattern.split(HOLE)
        return all(
            0 < n < opening and pieces[n] == " = " and line.holes[n - 1] == own(variable)
            for n in reads
        )

    def _line(self, line: Line) -> str:
        texts = []
        for hole in line.holes:
            if type(hole) is Local and not hole.item:  # As nearly always.
                texts.append(self._names[hole.statement][hole.output])
            else:
                texts.append(self._text(hole))
        text = _form(line.pattern).format(*texts, *line.numbers)
        if BLOCK in text:
            text = _CALLEE.sub(lambda found: self._functions[int(found[1])], text)
        if FORMATTED in text:
            text = _FORMATTED.sub(lambda m: f"f{m[1]}" if "{" in m[1] else m[1], text)
        text = _shortened(text)
        return _IDLE.sub("", text).replace(APART, "") if line.depth else text


@lru_cache(maxsize=8192)
def _form(pattern: str) -> str:
    """Return a pattern as a string for `str.format`, which takes the holes and then the numbers."""
    holes, numbers = count(), count(pattern.count(HOLE))
    parts = MARK.split(pattern.replace("{", "{{").replace("}", "}}"))
    parts[1::2] = [f"{{{next(holes if mark == HOLE else numbers)}}}" for mark in parts[1::2]]
    return "".join(parts)


def _shortened(text: str) -> str:
    """Write a row of collected values as a comprehension."""

    def run(found: re.Match[str]) -> str:
        indices, opening = spaced(_ROUND.findall(found["run"])), found["opening"] or ""
        if not indices:
            return found[0]
        each = f"{found['name']}[i]{found['item']} for i in {range_text(indices)}"
        if opening and found["next"] != ",":
            return f"tuple({each})" if opening == "(" else f"[{each}]"
        return f"{opening}*({each})"

    return _ROUND.sub(r"\1", _RUN.sub(run, text)) if "\x0e" in text else text


def _by_round(texts: Sequence[str], indices: Sequence[int]) -> str | None:
    """Return one expression in `i` that gives each of the texts in turn, if there is one."""

    def seen_from(text: str, index: int) -> str:
        return _ROUND.sub(lambda match: "i" + offset_text(int(match[1]) - index), text)

    forms = set(map(seen_from, texts, indices))
    return forms.pop() if len(forms) == 1 else None


def _pretty(value: Value, width: int) -> str:
    """Write an output on one line if it fits, and a list over the layers as a comprehension."""
    if type(value) is tuple:
        opening, closing, items = "(", ",)" if len(value) == 1 else ")", value
        parts = [_pretty(item, width - 4) for item in value]
    elif type(value) is Make:
        opening, parts, closing = made_parts(value, lambda item: _pretty(item, width - 4))
        items = value.items if value.kind == "list" else ()
    else:
        return value_text(value, str)
    if len(items) > 2:
        parts, whole = _comprehended(parts)
        if whole:
            return f"tuple({whole})" if type(value) is tuple else f"[{whole}]"
    line = opening + ", ".join(parts) + closing
    if len(line) <= width and "\n" not in line:
        return line
    inner = "".join(f"\n{part}," for part in parts).replace("\n", "\n    ")
    return f"{opening}{inner}\n{closing[-1]}"


def _comprehended(parts: list[str]) -> tuple[list[str], str]:
    """Merge items that differ only in their round into comprehensions.

    Also return the comprehension's text if it is the only item left.
    """
    shown = []
    for _, group in groupby(parts, lambda part: _ROUND.sub("", part)):
        run = list(group)
        firsts = [found[1] for found in map(_ROUND.search, run) if found]
        indices = spaced(firsts) if len(firsts) > 2 else None
        if indices and (each := _by_round(run, indices)):
            run = [f"*({each} for i in {range_text(indices)})"]
        shown += run
    return shown, shown[0][2:-1] if len(shown) == 1 else ""
