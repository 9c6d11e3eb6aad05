"""Writes one body as the lines of a Python function."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from itertools import groupby

from ..graph.modes import CUSTOM_GRAD, NO_GRAD, Autocast, Mode, Modes
from ..graph.names import RESERVED, Namer, path_stem
from ..graph.paths import escape, is_index
from ..graph.syntax import fill, item_text, made_parts, quote, state_step, state_text, value_text
from ..graph.values import Make, Sym, Value, substitute
from .annotation import annotation
from .fold import Body, Hole, Local, Statement
from .loops import Loop, find_loops, moving_parts

WIDTH = 100
#: Marks the round that a collected value comes from, until it is known whether `i` can say it.
_ROUND = re.compile("\x01(\\d+)\x02")

#: Text, and the modes that it runs in.
Line = tuple[Modes, str]


def mode_text(mode: Mode) -> str:
    if isinstance(mode, Autocast):
        return f"autocast(torch.{mode.dtype})"
    return {NO_GRAD: "torch.no_grad()", CUSTOM_GRAD: "custom_grad()"}.get(mode) or (
        f"region({quote(mode)})"
    )


def call_stem(path: str) -> str:
    """Return one name for all the layers of a stack."""
    named = [part for part in path.split(".") if not is_index(part)]
    return path_stem(named[-1]) if named and named[-1] else "layer"


class Emitter:
    def __init__(self, body: Body, parameters: Sequence[str], functions: Sequence[str]) -> None:
        self._statements, self._returns = body.statements, body.returns
        self._parameters, self._functions = parameters, functions
        self._namer = Namer(RESERVED | frozenset(parameters))
        self._names: dict[tuple[int, int], str] = {}
        #: For a variable that a chain of layers shares: its name, and the result that it holds.
        self._shared: dict[str, tuple[str, tuple[int, int]]] = {}
        self._uses: dict[tuple[int, int], int] = {}
        for position, holes in enumerate([*(s.holes for s in body.statements), body.returns]):
            for hole in holes:
                if isinstance(hole, Local):
                    self._uses[hole[:2]] = position

    def lines(self, output: Value = None, wrapper: str = "{}") -> list[str]:
        """Return the function's lines. `output` is what the model's own body returns."""
        lines: list[Line] = []
        loops = {loop.start: loop for loop in find_loops(self._statements)}
        position = 0
        while position < len(self._statements):
            statement = self._statements[position]
            if loop := loops.get(position):
                lines += self._loop(loop)
                position = loop.end - 1
            elif statement.op == "input" and statement.text in self._parameters:
                self._names[position, 0] = statement.text
            elif statement.op == "return":
                text = wrapper.format(_pretty(self._named(output, statement), WIDTH - 11))
                lines += [((), line) for line in f"return {text}".split("\n")]
            else:
                holes_text = [self._text(hole) for hole in statement.holes]
                self._name_outputs(position, position, False)
                lines.append(self._line(position, holes_text, escape(statement.module)))
            position += 1
        if self._returns:
            lines.append(((), "return " + ", ".join(map(self._text, self._returns))))
        return [_ROUND.sub(r"\1", line) for line in _indent(lines)]

    def _named(self, output: Value, statement: Statement) -> Value:
        holes = iter(statement.holes)
        return substitute(output, lambda _: Sym(self._text(next(holes))))

    def _text(self, hole: Hole) -> str:
        if isinstance(hole, Local):
            return self._names[hole[:2]] + item_text(hole.item)
        return state_text(hole) if isinstance(hole, str) else self._parameters[hole]

    def _name_outputs(self, position: int, free_at: int, looped: bool) -> None:
        """Name a statement's results. A chain reuses a variable last read by `free_at`."""
        statement = self._statements[position]
        path = statement.holes[0] if statement.callee >= 0 else statement.module
        path = path if isinstance(path, str) else "shared"
        chained = statement.callee >= 0 and is_index(path.rpartition(".")[2])
        stem = statement.stem
        if statement.callee >= 0 or (path and not stem.startswith("grad_")):
            stem = call_stem(path) if chained or looped else path_stem(path or "again")
        for output in range(statement.outputs):
            base = stem if statement.outputs == 1 else f"{stem}_{_letters(output)}"
            name, holder = self._shared.get(base, ("", (0, 0))) if chained else ("", (0, 0))
            if not name or self._uses.get(holder, 0) > free_at:
                name = self._namer(base)
            self._names[position, output] = name
            if chained:
                self._shared[base] = (name, (position, output))

    def _line(self, position: int, holes: list[str], module: str) -> Line:
        statement = self._statements[position]
        targets = ", ".join([self._names[position, n] for n in range(statement.outputs)])
        if statement.callee >= 0:
            call = f"{self._functions[statement.callee]}({', '.join(holes)})"
            return statement.modes, f"{targets} = {call}" if targets else call
        note = annotation(statement.result, statement.tags, "/" * statement.absolute + module)
        if not note:
            text = fill(statement.text, holes)
        elif statement.op == "setitem":
            at = statement.text.rindex("] = ") + 1
            marked = f"{statement.text[:at]}: {quote(note)}{statement.text[at:]}"
            text = fill(marked, holes)
        else:
            text = f"{targets or '_'}: {quote(note)} = {fill(statement.text, holes)}"
        return statement.modes, text

    def _loop(self, loop: Loop) -> list[Line]:
        positions = range(loop.start, loop.start + loop.period)
        initial = {key: self._text(hole) for key, hole in loop.carried.items()}
        for position in positions:
            starts = [
                h[:2] for k, h in loop.carried.items() if k[0] == position and type(h) is Local
            ]
            held = any(holder in starts for _, holder in self._shared.values())
            alone = loop.period == 1 and self._statements[position].outputs == 1
            self._name_outputs(position, position if held and alone else loop.start - 1, True)
        before = [
            f"{self._names[k]} = {text}" for k, text in initial.items() if self._names[k] != text
        ]
        body = [
            self._line(
                position, self._loop_holes(loop, position), self._loop_module(loop, position)
            )
            for position in positions
        ]
        for position in positions:
            for output in range(self._statements[position].outputs):
                keys = [(at, output) for at in range(position, loop.end, loop.period)]
                name = self._names[keys[0]]
                if any(self._uses.get(key, 0) >= loop.end for key in keys[:-1]):
                    every = self._namer("each_" + name)
                    before.append(f"{every} = {{}}")
                    body.append(((), f"{every}[i] = {name}"))
                    self._names.update(
                        {k: f"{every}[\x01{i}\x02]" for k, i in zip(keys, loop.indices)}
                    )
                else:
                    self._names[keys[-1]] = name
                for base, (shared, holder) in self._shared.items():
                    if holder == keys[0]:
                        self._shared[base] = (shared, keys[-1])
        lines = [*before, f"for i in {_range_text(loop.indices)}:", *_indent(body)]
        return [((), line) for line in lines]

    def _loop_holes(self, loop: Loop, position: int) -> list[str]:
        rounds = self._statements[position : loop.end : loop.period]
        texts = []
        for holes in zip(*(statement.holes for statement in rounds)):
            first, second = holes[:2]
            if isinstance(first, str) and isinstance(second, str):
                parts = _loop_parts(first, second, loop, state_step, "[{}]")
                texts.append("self" + "".join(parts) if first else "self")
            elif isinstance(second, Local) and second.statement >= loop.start:
                origin = loop.start + (second.statement - loop.start) % loop.period
                texts.append(self._text(second._replace(statement=origin)))
            else:
                texts.append(_choice([self._text(hole) for hole in holes], loop.indices))
        return texts

    def _loop_module(self, loop: Loop, position: int) -> str:
        first, second = (self._statements[position + n * loop.period].module for n in (0, 1))
        return ".".join(_loop_parts(first, second, loop, escape, "{{{}}}"))


def _loop_parts(
    first: str, second: str, loop: Loop, fixed: Callable[[str], str], moving: str
) -> list[str]:
    parts = [fixed(part) for part in first.split(".")]
    for at, (index, _) in (moving_parts(first, second) or {}).items():
        parts[at] = moving.format(_counter(index - loop.indices.start))
    return parts


def _counter(offset: int) -> str:
    return f"i {'+' if offset > 0 else '-'} {abs(offset)}" if offset else "i"


def _letters(number: int) -> str:
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("a") + number % 26)


def _range_text(indices: range) -> str:
    bounds = [indices.start, indices.stop, indices.step]
    shown = bounds if indices.step != 1 else bounds[:2] if indices.start else bounds[1:2]
    return f"range({', '.join(map(str, shown))})"


def _by_round(texts: Sequence[str], indices: Sequence[int]) -> str | None:
    """Return one expression in `i` that gives each of the texts in turn, if there is one."""

    def seen_from(text: str, index: int) -> str:
        return _ROUND.sub(lambda match: _counter(int(match[1]) - index), text)

    forms = set(map(seen_from, texts, indices))
    return forms.pop() if len(forms) == 1 else None


def _choice(texts: list[str], indices: range) -> str:
    if len(set(texts)) == 1:
        return texts[0]
    if same := _by_round(texts, indices):
        return same
    period = next(p for p in range(2, len(texts) + 1) if texts[p:] == texts[: len(texts) - p])
    stride = abs(indices.step)
    table = {i // stride % period: text for i, text in zip(indices, texts)}
    selector = "i" if stride == 1 else f"i // {stride}"
    return f"({', '.join(table[slot] for slot in range(period))})[{selector} % {period}]"


def _indent(lines: list[Line]) -> list[str]:
    indented = []
    for modes, group in groupby(lines, lambda line: line[0]):
        if modes:
            indented.append(f"    with {', '.join(map(mode_text, modes))}:")
        indented += [("        " if modes else "    ") + text for _, text in group]
    return indented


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
    if len(items) > 2 and (first := _ROUND.search(parts[0])):
        indices = range(int(first[1]), int(first[1]) + len(parts))
        if each := _by_round(parts, indices):
            loop = f"{each} for i in {_range_text(indices)}"
            return f"tuple({loop})" if type(value) is tuple else f"[{loop}]"
    line = opening + ", ".join(parts) + closing
    if len(line) <= width and "\n" not in line:
        return line
    inner = "".join(f"\n{part}," for part in parts).replace("\n", "\n    ")
    return f"{opening}{inner}\n{closing[-1]}"
