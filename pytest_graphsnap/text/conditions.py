"""The tables SIZES, CONDITIONS and UNVARIED, which hold the other recordings of `vary=`."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..graph.conditions import SIZE_NAME, Condition, Raises, Sizes, Unrecorded, Varied, When
from ..graph.model import Graph
from ..graph.modes import Autocast, autocast_in
from ..graph.node import Node
from ..graph.snapshot import Recording
from ..graph.step import Step
from ..graph.syntax import input_text, quote
from .budget import Budget, Malformed
from .edits import Edits, Outline, code_of, edited, edits_between, halved, outline
from .formulas import HOLDER, generalised, put_sizes
from .step_table import parse_step
from .unfold import unfold

TABLES = ("SIZES", "CONDITIONS", "UNVARIED")
_MOST = 64
_STATE, _RAISES, _UNRECORDED = "STATE ", "raises ", "not recorded: "
_STEP = "STEP"
_GUARDS = {When.ABOVE: "<=", When.BELOW: ">=", When.EXACTLY: "!="}
_SWAP = {
    Autocast("bfloat16"): None,
    None: Autocast("float32"),
    Autocast("float32"): Autocast("bfloat16"),
}


@dataclass(frozen=True)
class Written:
    """A recording as text."""

    code: str
    state: Mapping[str, str]
    #: The rows of its training step's outline.
    step: list[str]


def inside_autocast(graph: Graph, back: bool = False) -> Graph:
    """Say of each node how it departs from the caller's autocast: float32 stands for none."""
    swap = {b: a for a, b in _SWAP.items()} if back else _SWAP

    def seen(node: Node) -> Node:
        if node.op in ("input", "keep", "return"):
            return node
        own = autocast_in(node.modes)
        rest = tuple(mode for mode in node.modes if mode != own)
        new = swap.get(own, own)
        return replace(node, modes=(new, *rest) if new else rest)

    return replace(graph, nodes=tuple(map(seen, graph.nodes)))


class _First:
    """The first recording with its formulas: what each condition is told against."""

    def __init__(self, code: str, state: Mapping[str, str], sizes: Sizes) -> None:
        self._code, self._state, self._sizes = code, state, sizes
        self._outlines: dict[tuple[int, ...], Outline] = {}

    def expected(self, condition: Condition) -> tuple[Outline, dict[str, str]]:
        sizes = condition.resolved(self._sizes)
        if (key := tuple(sizes.values())) not in self._outlines:
            self._outlines[key] = outline(put_sizes(f, sizes) for f in _functions(self._code))
        functions, state = self._outlines[key], dict(self._state)
        if condition.when in (When.BFLOAT16, When.AUTOCAST):
            functions = halved(functions, inputs_too=condition.when is When.BFLOAT16)
        if condition.when is When.BFLOAT16:
            state = {path: text.replace(" f32[", " bf16[") for path, text in state.items()}
        return functions, state


def _functions(code: str) -> list[ast.FunctionDef]:
    body = ast.parse(code).body
    functions = [statement for statement in body if isinstance(statement, ast.FunctionDef)]
    if len(functions) < len(body):
        raise ValueError("an edit leaves a statement outside any function")
    return functions


# Writing.


def with_formulas(
    recordings: Sequence[Recording], sizes: Sizes, written: Callable[[Recording], Written]
) -> str | None:
    """Return the first recording's code for any size, if the sampled ones allow that."""
    samples = [(sizes, written(recordings[0]).code)]
    for recording in recordings[1:]:
        if recording.condition and recording.condition.when is When.SAMPLED:
            samples.append((recording.condition.resolved(sizes), written(recording).code))
    return None if f"{HOLDER}." in samples[0][1] else generalised(samples)


def write_conditions(
    recordings: Sequence[Recording], varied: Varied, written: Callable[[Recording], Written]
) -> tuple[str, list[str]]:
    """Return the first recording's code, and the tables."""
    texts = {id(recording): written(recording) for recording in recordings}
    own = texts[id(recordings[0])]
    general = with_formulas(recordings, varied.sizes, lambda recording: texts[id(recording)])
    first = _First(general or own.code, own.state, varied.sizes)
    rows: dict[Condition, str] = {}
    for recording in recordings[1:]:
        condition = recording.condition
        assert condition is not None
        functions, state = first.expected(condition)
        text = texts[id(recording)]
        edits: Edits = {
            _STATE + path: [text.state[path]] if path in text.state else []
            for path in {**state, **text.state}
            if state.get(path) != text.state.get(path)
        }
        changed = edits_between(functions, outline(_functions(text.code)))
        # Where two sizes happen to be equal, the same graph may fold in another way.
        if changed and not (condition.optional and _unfolds_to(functions, recording)):
            edits |= changed
        edits |= {_STEP: text.step} if text.step != own.step else {}
        if edits or not condition.optional:
            rows[condition] = _edits_text(edits)
    for condition, why in varied.graphless.items():
        rows[condition] = quote(
            _RAISES + why.error if isinstance(why, Raises) else _UNRECORDED + why.reason
        )
    named = ", ".join(f"{quote(name)}: {size}" for name, size in varied.sizes.items())
    listed = "".join(f"    {quote(str(condition))}: {text},\n" for condition, text in rows.items())
    tables = [f"SIZES = {{{named}}}", f"CONDITIONS = {{\n{listed}}}"]
    if varied.unvaried:
        tables.append(
            "UNVARIED = [\n" + "".join(f"    {quote(x)},\n" for x in varied.unvaried) + "]"
        )
    if general is None:
        return own.code, tables
    return _reading_sizes(general, recordings, varied.sizes, list(rows)), tables


def _unfolds_to(outlined: Outline, recording: Recording) -> bool:
    functions = {function.name: function for function in _functions(code_of(outlined))}
    graphs = {"forward": recording.forward, "joint": recording.joint}
    try:
        return all(
            (unfold(functions, root, Budget()) if root in functions else None)
            == (graph and (graph.nodes, graph.arguments))
            for root, graph in graphs.items()
        )
    except Malformed:
        return False


def _edits_text(edits: Edits) -> str:
    def value(lines: list[str]) -> str:
        if len(lines) == 1:
            return quote(lines[0])
        return "[" + ",\n            ".join(map(quote, lines)) + "]"

    rows = "".join(f"        {quote(key)}: {value(lines)},\n" for key, lines in edits.items())
    return f"{{\n{rows}    }}" if rows else "{}"


def _reading_sizes(
    code: str, recordings: Sequence[Recording], sizes: Sizes, stored: Sequence[Condition]
) -> str:
    """Have `forward` and `joint` read the sizes from their inputs, and refuse another side."""
    samples = [(sizes, recordings[0])] + [
        (r.condition.resolved(sizes), r)
        for r in recordings
        if r.condition and r.condition.when is When.SAMPLED
    ]
    sources = {name: source for name in sizes if (source := _source(name, samples))}
    lines = [f"{HOLDER}.{name} = {source}" for name, source in sources.items()]
    lines += [
        f"assert {HOLDER}.{name} {_GUARDS[condition.when]} {size}"
        for condition in stored
        for name, size in condition.sizes
        if condition.when in _GUARDS and not condition.mode and name in sources
    ]
    opening = re.compile(r"^def (?:forward|joint)\((?:.*|\n(?: .*\n)*)\):\n", re.MULTILINE)
    return opening.sub(lambda found: found[0] + "".join(f"    {x}\n" for x in lines), code)


def _source(name: str, samples: Sequence[tuple[Sizes, Recording]]) -> str | None:
    """Return the first axis of an input that has this size in every sample."""
    if len({sizes[name] for sizes, _ in samples}) == 1:
        return None
    inputs = ([node for node in r.forward.nodes if node.op == "input"] for _, r in samples)
    for nodes in zip(*inputs):
        for axis, seen in enumerate(zip(*(node.shape or () for node in nodes))):
            if seen == tuple(sizes[name] for sizes, _ in samples):
                return f"{input_text(nodes[0].args[0], nodes[0].args[1:])}.shape[{axis}]"
    return None


# Reading.


class Reader:
    """Reads the tables. It puts the first sizes into `functions`, which then hold no formula."""

    def __init__(
        self, tables: Mapping[str, ast.expr], functions: Mapping[str, ast.FunctionDef]
    ) -> None:
        self._table = tables["CONDITIONS"]
        self._sizes: dict[str, int] = _literal(tables, "SIZES", dict)
        self._rows: dict[Any, Any] = _literal(tables, "CONDITIONS", dict)
        self._unvaried: list[Any] = _literal(tables, "UNVARIED", list)
        for name, size in self._sizes.items():
            if not (re.fullmatch(SIZE_NAME, str(name)) and type(size) is int and 0 < size < 2**40):
                raise Malformed(tables["SIZES"], "SIZES has an unknown name or a bad size")
        if not _all_text(self._unvaried):
            raise Malformed(tables["UNVARIED"], "UNVARIED holds only strings")
        if len(self._rows) > _MOST:
            raise Malformed(self._table, f"the file is past the limit of {_MOST} conditions")
        with Malformed.at(functions["forward"]):  # Not all that parses can be written again.
            self._code = "\n".join(map(ast.unparse, functions.values()))
        for function in functions.values():
            put_sizes(function, self._sizes)

    def read(
        self,
        state: Mapping[str, str],
        step: Step | None,
        budget: Budget,
        recording_of: Callable[[dict[str, ast.FunctionDef], Mapping[str, str]], Recording],
        also: Sequence[Condition] = (),
    ) -> tuple[list[Recording], Varied]:
        """`also` are conditions that the file leaves to its formulas."""
        first = _First(self._code, state, self._sizes)
        recordings, graphless = [], dict[Condition, Raises | Unrecorded]()
        unedited: dict[Any, Any] = {str(condition): {} for condition in also}
        for name, row in (unedited | self._rows).items():
            try:
                condition = Condition.named(str(name))
                if isinstance(row, str):
                    graphless[condition] = _graphless(row)
                    continue
                budget.spend(len(self._code) / 32, self._table)
                code, rows = _applied(*first.expected(condition), row)
                budget.spend(max(len(code) - len(self._code), 0) / 32, self._table)
                functions = {function.name: function for function in _functions(code)}
                if "forward" not in functions:
                    raise ValueError("an edit removes `forward`")
                recording = recording_of(functions, rows)
                recording = replace(recording, step=_step(row, step, recording, budget))
            except (ValueError, SyntaxError, MemoryError) as error:
                raise Malformed(self._table, f"{str(name)[:80]!r}: {str(error)[:200]}") from None
            except Malformed as error:
                error.line = self._table.lineno
                raise
            if condition.when is When.AUTOCAST:
                recording = replace(recording, forward=inside_autocast(recording.forward, True))
            recordings.append(replace(recording, condition=condition))
        return recordings, Varied(self._sizes, graphless, tuple(self._unvaried))


def _literal(tables: Mapping[str, ast.expr], name: str, kind: type) -> Any:
    try:
        value = ast.literal_eval(tables[name]) if name in tables else kind()
    except (ValueError, TypeError, OverflowError):
        value = None
    if type(value) is not kind:
        raise Malformed(tables[name], f"{name} is not a plain {kind.__name__}")
    return value


def _all_text(values: Any) -> bool:
    return type(values) is list and all(type(value) is str for value in values)


def _graphless(text: str) -> Raises | Unrecorded:
    if text.startswith(_RAISES):
        return Raises(text.removeprefix(_RAISES))
    if text.startswith(_UNRECORDED):
        return Unrecorded(text.removeprefix(_UNRECORDED))
    raise ValueError("this is neither a table of edits nor a reason for having no graph")


def _step(row: Any, first: Step | None, recording: Recording, budget: Budget) -> Step | None:
    if _STEP not in row:
        return first and first.outline()
    text = row[_STEP] if type(row[_STEP]) is str else ", ".join(row[_STEP])
    budget.check_tokens(text)
    table = ast.parse(f"[{text}]", mode="eval").body
    return parse_step(table, recording.state, budget) if text else None


def _applied(functions: Outline, state: dict[str, str], row: Any) -> tuple[str, dict[str, str]]:
    if type(row) is not dict:
        raise ValueError("this is not a table of edits")
    edits: Edits = {}
    for key, value in row.items():
        lines = [value] if type(value) is str else value
        if type(key) is not str or not _all_text(lines):
            raise ValueError("an edit holds only strings")
        if key == _STEP:
            continue
        if not key.startswith(_STATE):
            edits[key] = lines
        elif lines:
            state[key.removeprefix(_STATE)] = lines[0]
        else:
            state.pop(key.removeprefix(_STATE), None)
    return code_of(edited(functions, edits)), state
