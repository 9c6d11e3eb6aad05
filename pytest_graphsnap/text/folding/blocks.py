"""Turns bodies into blocks. Bodies that differ only in numbers share one, which takes those."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...graph.model import Graph
from ...graph.names import RESERVED, Namer, path_stem
from ...graph.paths import is_index, last_part
from ...graph.syntax import item_text, state_text
from .fold import Body, Local, Statement, fold
from .lines import (
    BLOCK,
    FIELD,
    HOLE,
    NUMBER,
    Gathered,
    Hole,
    Line,
    Number,
    Variable,
    code,
    indices_in,
    offset_text,
    operation,
    own,
    range_text,
)
from .naming import Labels, call_stem, number_name
from .repeats import rolled

#: Bodies share a block if they differ in a few numbers, or in fewer than the lines that it saves.
#: With more than the most, they are clearer apart in any case.
_FEW_NUMBERS, _MOST_NUMBERS = 4, 12
_DEEPEST = 3
#: Comes before a dict that is passed to a block, until it is known where its values are from.
_PASSED = "\7"
_DICT = re.compile(_PASSED + r"(\{[0-9]+: \0(?:, [0-9]+: \0)+\})?")
#: The variable of a dict comprehension.
KEY = "at"


@dataclass
class Block:
    """A function. Its last line stands for the return."""

    lines: list[Line]
    bodies: list[Body]
    parameters: list[str]
    #: The parameters that are numbers.
    numbers: list[str]
    results: list[Variable]


@dataclass
class _Rolled:
    """A body with its loops, and how it is called."""

    body: Body
    lines: list[Line]
    #: Each parameter, in terms of the body's.
    parameters: list[int | Gathered]
    #: Where each of the body's results is: in which of the block's, and under which key.
    results: list[tuple[int, tuple[int, ...]]]
    block: int = -1
    numbers: Sequence[str] = field(default_factory=tuple)


def blocks_of(graph: Graph) -> list[Block]:
    """Return the blocks, each after those that it calls. The last is the model's own."""
    bodies, heights = fold(graph), list[int]()
    levels: dict[int, list[int]] = defaultdict(list)
    for number, body in enumerate(bodies):
        below = [heights[s.callee] for s in body.statements if s.callee >= 0]
        heights.append(max(below, default=0) + 1)
        levels[heights[-1]].append(number)
    builder = _Builder(graph)
    for height in sorted(levels):  # A call's numbers are known once its callee's block is.
        alike: dict[object, list[_Rolled]] = defaultdict(list)
        for number in levels[height]:
            one = builder.done[number] = builder.roll(bodies[number])
            alike[number if len(levels[height]) == 1 else _form(one)].append(one)
        for group in alike.values():
            builder.merge(group)
    return builder.blocks


def _form(one: _Rolled) -> object:
    """Return the key under which bodies share a block.

    It holds the module's name, so that an edit of one module leaves the text of the others alone.
    """
    names = {call_stem(path).rstrip("_0123456789") for path in {p for p, _ in one.body.callers}}
    return min(names), tuple([(line.pattern, line.holes, line.modes) for line in one.lines])


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self.blocks: list[Block] = []
        self.done: dict[int, _Rolled] = {}
        self._labels = Labels(graph)
        self._arguments = {argument.name.lstrip("*") for argument in graph.arguments}

    def roll(self, body: Body) -> _Rolled:
        """Return a body's lines with loops, and its parameters and results renumbered to match."""
        lines = self._lines(body)
        for depth in range(_DEEPEST):
            before = len(lines)
            lines = rolled(lines, layers=not depth)
            if not depth:
                lines = [_passing(line) if _PASSED in line.pattern else line for line in lines]
            elif len(lines) == before:
                break
        used = [hole for line in lines for hole in line.holes if not isinstance(hole, Local)]
        parameters = {hole: position for position, hole in enumerate(dict.fromkeys(used))}
        if any(hole != position for hole, position in parameters.items()):
            lines = [
                line._replace(
                    holes=tuple([h if isinstance(h, Local) else parameters[h] for h in line.holes])
                )
                for line in lines
            ]
        if not body.returns:
            return _Rolled(body, lines, list(parameters), [])
        # Results that a loop collects are returned as one.
        returned: dict[Hole, int] = {}
        results = [
            (returned.setdefault(Local(hole.statement, hole.output, ()), len(returned)), hole.item)
            for hole in lines[-1].holes
            if isinstance(hole, Local)
        ]
        lines[-1] = Line("", tuple(returned))
        return _Rolled(body, lines, list(parameters), results)

    def _lines(self, body: Body) -> list[Line]:
        """Return a line for each statement of a body, and one for its return."""
        lines: list[Line] = []
        callees: dict[int, _Rolled] = {}

        def found(hole: Local | int) -> Hole:
            if type(hole) is Local and hole.statement in callees:
                output, key = callees[hole.statement].results[hole.output]
                return Local(hole.statement, output, key + hole.item)
            return hole

        for at, statement in enumerate(body.statements):
            if statement.callee >= 0:
                callees[at] = self.done[statement.callee]
                given = [hole if isinstance(hole, str) else found(hole) for hole in statement.holes]
                lines.append(self._call(statement, callees[at], given))
                continue
            if statement.op == "return":
                # Nothing is taken out of it, so the model's tensors stay in the output's own text.
                return [*lines, Line("", tuple([found(h) for h in _variables(statement)]))]
            if statement.op == "input" and statement.text in self._arguments:
                lines.append(Line("", (), variables=(Variable(statement.text),)))
                continue
            named = statement.module and not statement.stem.startswith("grad_")
            stem = path_stem(statement.module) if named else statement.stem
            holes = _variables(statement)
            lines.append(
                operation(statement, [found(h) for h in holes] if callees else holes, stem)
            )
        return [*lines, Line("", tuple([found(hole) for hole in body.returns]))]

    def _call(self, statement: Statement, callee: _Rolled, given: list[Hole | str]) -> Line:
        """Return the line that calls a block. `given` is the module, and then the arguments."""
        block, (module, *arguments) = self.blocks[callee.block], given
        holes: list[Hole] = [own(n) for n in range(len(block.results))]
        numbers: list[str] = []

        def text(hole: Hole | str) -> str:
            if not isinstance(hole, str):
                holes.append(hole)
                return HOLE
            pattern, found = code(state_text(hole))
            numbers.extend(found)
            return pattern

        targets = ", ".join(HOLE * len(holes)) + " = " if holes else ""
        texts = [text(module)]
        for one in callee.parameters:
            if isinstance(one, Gathered):
                pairs = [f"{key}: {text(arguments[n])}" for key, n in zip(*one)]
                texts.append(f"{_PASSED}{{{', '.join(pairs)}}}")
            else:
                texts.append(text(arguments[one]))
        texts += [f"{name}={NUMBER}" for name in block.numbers]
        path = module if isinstance(module, str) else "shared"
        return Line(
            f"{targets}{BLOCK}{callee.block}({', '.join(texts)})", tuple(holes),
            (*numbers, *callee.numbers), _results(path, block.results), statement.modes,
            indices_in(hole for hole in given if isinstance(hole, str)),
        )  # fmt: skip

    def merge(self, group: list[_Rolled]) -> None:
        """Add one block for bodies of one form. The numbers in which they differ are parameters."""
        first, names, namer = group[0], dict[tuple[str, ...], str](), Namer(RESERVED, [KEY])
        lines, taken = list(first.lines), [(one.body, one.parameters) for one in group]
        parameters = list(map(namer, self._labels.parameters(taken)))
        sizes = self._labels.sizes(taken, parameters) if group[1:] else {}
        for at, same in enumerate(zip(*(one.lines for one in group)) if group[1:] else ()):
            if len({line.numbers for line in same}) == 1:
                continue
            columns, parts = enumerate(zip(*(line.numbers for line in same))), lines[at].parts()
            for position, part in enumerate(parts):
                if isinstance(part, Number):
                    slot, values = next(columns)
                    if len(set(values)) > 1:
                        if values not in names:
                            names[values] = namer(sizes.get(values) or number_name(same[0], slot))
                        name = names[values]
                        parts[position] = f"{{{name}}}" if part.mark == FIELD else name
            lines[at] = lines[at].made_of(parts)
        saved = len(lines) * (len(group) - 1)
        if len(names) > min(_MOST_NUMBERS, max(_FEW_NUMBERS, saved)):
            for one in group:
                self.merge([one])
            return
        for position, one in enumerate(group):
            one.block, one.numbers = len(self.blocks), [values[position] for values in names]
        bodies = [one.body for one in group]
        numbers, results = list(names.values()), self._labels.results(first.body, first.results)
        self.blocks.append(Block(lines, bodies, parameters, numbers, results))


def _variables(statement: Statement) -> list[Any]:
    """Return a statement's operands, without the paths of the model's tensors."""
    return [hole for hole in statement.holes if type(hole) is not str]


def _results(path: str, results: Sequence[Variable]) -> tuple[Variable, ...]:
    """Name a call's results after its module. A layer reuses the previous layer's names."""
    chained = is_index(last_part(path))
    stem = call_stem(path) if chained else path_stem(path or "again")
    named = []
    for label, _, collected in results:
        name = label if label.startswith(stem) else f"{stem}_{label}" if label else stem
        named.append(
            Variable(f"each_{name}", False, True) if collected else Variable(name, chained)
        )
    return tuple(named)


def _passing(line: Line) -> Line:
    """Pass a collection on as it is, in place of a dict that lists its items."""
    pattern, holes, taken, end = "", list[Hole](), 0, 0
    for found in _DICT.finditer(line.pattern):
        pattern += line.pattern[end : found.start()]
        first, end = line.pattern.count(HOLE, 0, found.start()), found.end()
        text = found[1] or ""
        members = line.holes[first : first + text.count(HOLE)]
        holes += line.holes[taken:first]
        taken = first + len(members)
        if text and (whole := _whole([int(key) for key in re.findall("[0-9]+", text)], members)):
            text, members = whole[0], (whole[1],)
        pattern += text
        holes += members
    return line._replace(pattern=pattern + line.pattern[end:], holes=(*holes, *line.holes[taken:]))


def _whole(keys: list[int], members: Sequence[Hole]) -> tuple[str, Hole] | None:
    """Return a pattern and a hole for a dict with these keys and members, if one will do."""
    indices = range(keys[0], keys[-1] + keys[1] - keys[0], keys[1] - keys[0])
    parameters = tuple([hole for hole in members if type(hole) is int])
    if len(parameters) == len(members):
        return HOLE, Gathered(indices, parameters)
    forms = {
        (Local(hole.statement, hole.output, ()), hole.item[0] - key, hole.item[1:])
        if type(hole) is Local and hole.item
        else None
        for key, hole in zip(keys, members)
    }
    if len(forms) > 1 or not (form := forms.pop()):
        return None
    source, offset, rest = form
    item = f"{HOLE}[{KEY}{offset_text(offset)}]{item_text(rest)}"
    return (
        f"{{{KEY}: {item} for {KEY} in {range_text(indices)}}}" if offset or rest else HOLE,
        source,
    )
