"""A statement as a pattern, with its variables and its numbers taken out.

Statements of one pattern can share their text: as the rounds of a loop, or in one function.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ...graph.modes import CUSTOM_GRAD, KERNEL, NO_GRAD, Autocast, Mode, Modes
from ...graph.paths import escape
from ...graph.syntax import fill, quote, state_text
from ...graph.tags import Tags
from ..annotation import annotation_text
from .fold import Local, Statement

# No literal holds these characters, since `quote` escapes them.
HOLE = "\0"
#: A number in code, in an annotation's shape, and elsewhere in a string, where a formula is braced.
NUMBER, SIZE, FIELD = "\1", "\2", "\3"
#: These come before a block's number, and before a string that may become an f-string.
BLOCK, FORMATTED = "\4", "\5"
_ANNOTATION = "\6"
#: Follows an item of a table that a loop picks from, which no comprehension may take in.
APART = "\x10"
#: As the statement of a `Local`: the line itself.
OWN = -1

STRING = r'"(?:[^"\\]|\\.)*"'
MARK = re.compile("([\0-\3])")
_IN_CODE = re.compile(rf"({STRING})|(?<![\w.])(-?[0-9][0-9.]*(?:e[-+][0-9]+)?)")
_WHOLE = "(0|[1-9][0-9]{0,17})"
_IN_SHAPE = re.compile(r"(\{[^{}]*\})|(?<=[\[ ])(?<!\* )([0-9]+)")
_IN_TAG = re.compile(rf"(?<=[_/]){_WHOLE}(?![\w%])")
_IN_PATH = re.compile(rf"(?<![^./]){_WHOLE}(?![^.])")
_IN_SLOT = re.compile(rf"(?<=[\[.]){_WHOLE}(?=[\].])")
_KEEP = re.compile(r'keep\(("(?:[^"\\{}]|\\.)*")(.*)')


class Gathered(NamedTuple):
    """Parameters that are passed as one dict, since each round of a loop reads another."""

    keys: range
    parameters: tuple[int, ...]


#: A variable of this line or an earlier one, or a parameter.
Hole = Local | int | Gathered


class Number(NamedTuple):
    mark: str
    #: A literal, or a tuple of literals that a loop takes turns with.
    text: str


Part = str | Number | Hole


class Variable(NamedTuple):
    stem: str
    #: It may take over the name of an earlier one, as the layers of a chain do.
    chained: bool = False
    #: It is a dict of results, by round.
    collected: bool = False


class Line(NamedTuple):
    """One statement, which may be a loop. Without a pattern, it is an argument or the return."""

    pattern: str
    holes: tuple[Hole, ...]
    numbers: tuple[str, ...] = ()
    variables: tuple[Variable, ...] = ()
    modes: Modes = ()
    #: The numbers that say which layer, or which slot, it is about.
    indices: tuple[str, ...] = ()
    #: How many loops deep it is.
    depth: int = 0

    def parts(self) -> list[Part]:
        """Return text at the even positions, and what stands for each mark at the odd ones."""
        parts: list[Part] = [*MARK.split(self.pattern)]
        holes, numbers = iter(self.holes), iter(self.numbers)
        for at in range(1, len(parts), 2):
            parts[at] = next(holes) if parts[at] == HOLE else Number(str(parts[at]), next(numbers))
        return parts

    def made_of(self, parts: Iterable[Part]) -> Line:
        """Invert `parts`."""
        pattern, holes, numbers = [], list[Hole](), []
        for part in parts:
            if isinstance(part, str):
                pattern.append(part)
            elif isinstance(part, Number):
                pattern.append(part.mark)
                numbers.append(part.text)
            else:
                pattern.append(HOLE)
                holes.append(part)
        return Line("".join(pattern), tuple(holes), tuple(numbers), *self[3:])


def own(variable: int) -> Local:
    """Return the hole for a variable that the line itself assigns."""
    return Local(OWN, variable, ())


_FIRST = own(0)


def operation(statement: Statement, holes: list[Hole], stem: str) -> Line:
    """Return the line of one node. `holes` are its operands, except the model's tensors.

    The hole for its result is inserted into that list.
    """
    paths: tuple[str | None, ...] = ()
    if len(holes) < len(statement.holes):
        paths = tuple([hole if type(hole) is str else None for hole in statement.holes])
    pattern, numbers, indices = _taken_apart(statement.text, paths, *statement[5:10])
    if statement.outputs and statement.op != "setitem":
        holes.insert(0, _FIRST)
    variables = _one_variable(stem) if statement.outputs else ()
    fields = (pattern, tuple(holes), numbers, variables, statement.modes, indices, 0)
    return tuple.__new__(Line, fields)  # Its own constructor is slow.


@lru_cache(maxsize=1024)
def _one_variable(stem: str) -> tuple[Variable]:
    return (Variable(stem),)


@lru_cache(maxsize=8192)
def _taken_apart(
    text: str,
    paths: tuple[str | None, ...],
    op: str,
    result: str,
    tags: Tags,
    module: str,
    absolute: bool,
) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    """Return an operation's pattern, its numbers and its indices."""
    annotation = annotation_text(result, tags, f"/{escape(module)}" if absolute else escape(module))
    annotation, noted = _marked_annotation(annotation) if annotation else ("", ())
    if annotation and op == "setitem":
        at = text.rindex("] = ") + 1
        text = text[:at] + _ANNOTATION + text[at:]
    if paths:
        text = fill(text, [HOLE if path is None else state_text(path) for path in paths])
    head, _, tail = text.rpartition(_ANNOTATION)
    head, before = code(head) if head else ("", ())
    indices = indices_in(filter(None, (module, *paths)))
    if op == "keep" and (found := _KEEP.match(tail)):
        (slot, named), (rest, after) = _marked(_IN_SLOT, FIELD, found[1]), code(found[2])
        tail, after, indices = f"keep({FORMATTED}{slot}{rest}", named + after, indices + named
    else:
        tail, after = code(tail)
        indices += after if op == "input" else ()
    if annotation and not head:
        head, tail = HOLE if result else "_", f" = {tail}"
    return head + annotation + tail, before + noted + after, indices


def indices_in(paths: Iterable[str]) -> tuple[str, ...]:
    """Return the indices in paths: "3" for "layers.3.up"."""
    return tuple([index for path in paths for index in _marked(_IN_PATH, FIELD, path)[1]])


def code(text: str) -> tuple[str, tuple[str, ...]]:
    """Return the pattern and the numbers of an expression."""
    return _marked(_IN_CODE, NUMBER, text)


@lru_cache(maxsize=4096)
def _marked_annotation(annotation: str) -> tuple[str, tuple[str, ...]]:
    head, at, module = quote(annotation)[1:-1].partition("@ ")
    result, bar, tags = head.partition("| ")
    result, sizes = _marked(_IN_SHAPE, SIZE, result)
    tags, counts = _marked(_IN_TAG, FIELD, tags)
    module, indices = _marked(_IN_PATH, FIELD, module)
    return f': "{result}{bar}{tags}{at}{module}"', sizes + counts + indices


@lru_cache(maxsize=8192)
def _marked(finder: re.Pattern[str], mark: str, text: str) -> tuple[str, tuple[str, ...]]:
    """Return the text with `mark` for each number, and the numbers.

    The finder's last group matches a number. A group before it matches text to pass over.
    """
    if not text or len(parts := finder.split(text)) == 1:
        return text, ()
    step = finder.groups + 1
    numbers = parts[step - 1 :: step]
    parts[step - 1 :: step] = [number and mark for number in numbers]
    return "".join(filter(None, parts)), tuple(filter(None, numbers))


def mode_text(mode: Mode) -> str:
    if type(mode) is Autocast:
        return f"autocast(torch.{mode.dtype})"
    if mode == NO_GRAD:
        return "torch.no_grad()"
    if mode == KERNEL:
        return "operator_kernel()"
    return "custom_grad()" if mode == CUSTOM_GRAD else f"region({quote(str(mode))})"


def margins(modes_of: Iterable[Modes]) -> Iterator[tuple[str, str]]:
    """Yield two texts for each line of a suite: what precedes it, and its own line break.

    The first opens a `with` where the modes change.
    """
    previous: Modes = ()
    for modes in modes_of:
        newline = "\n        " if modes else "\n    "
        opens = modes and modes != previous
        yield (
            f"\n    with {', '.join(map(mode_text, modes))}:{newline}" if opens else newline,
            newline,
        )
        previous = modes


def range_text(indices: range) -> str:
    bounds = [indices.start, indices.stop, indices.step]
    shown = bounds if indices.step != 1 else bounds[:2] if indices.start else bounds[1:2]
    return f"range({', '.join(map(str, shown))})"


def offset_text(offset: int) -> str:
    return f" {'+' if offset > 0 else '-'} {abs(offset)}" if offset else ""
