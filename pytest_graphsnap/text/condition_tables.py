"""The tables SIZES, CONDITIONS and UNVARIED, which hold the other recordings of `vary=`.

A condition is stored as edits to what the first recording's code gives at the condition's sizes.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ..graph.conditions import SIZE_NAME, Condition, Raises, Sizes, Unrecorded, Varied, When
from ..graph.modes import Autocast, autocast_in
from ..graph.node import Node
from ..graph.snapshot import Recording, Snapshot
from ..graph.step import Step
from ..graph.syntax import quote
from .edits import Edits, Outline, code_of, edited, edits_between, outline, retyped
from .folding.graph_code import graph_code
from .general_code import GeneralCode, functions_at, parse_functions, with_opening
from .read_budget import Malformed, ReadBudget
from .size_syntax import HOLDER, put_sizes
from .step_table import parse_step, step_rows
from .tables import plain_value, state_rows
from .written_outline import written_outline

CONDITION_TABLES = ("SIZES", "CONDITIONS", "UNVARIED")
_MOST_CONDITIONS = 64
#: Reading this many characters of code counts as one node towards the size limit.
_CHARACTERS_PER_NODE = 32
_STATE, _STEP, _RAISES, _UNRECORDED = "STATE ", "STEP", "raises ", "not recorded: "
#: The comparison that holds on the first recording's side of a threshold.
_GUARDS = {When.ABOVE: "<=", When.BELOW: ">=", When.EXACTLY: "!="}
#: What the first recording's float32 results are read as, under each condition.
_DTYPES = {When.BFLOAT16: "bf16", When.FLOAT16: "f16", When.AUTOCAST: "bf16"}
#: Under the caller's autocast, the file marks only the nodes that depart from it.
_WRITTEN_AUTOCAST = {
    Autocast("bfloat16"): None,
    None: Autocast("float32"),
    Autocast("float32"): Autocast("bfloat16"),
}
_READ_AUTOCAST = {written: recorded for recorded, written in _WRITTEN_AUTOCAST.items()}


def _with_autocasts(recording: Recording, swap: Mapping[Any, Autocast | None]) -> Recording:
    def swapped(node: Node) -> Node:
        if node.op in ("input", "keep", "return"):
            return node
        own = autocast_in(node.modes)
        rest = tuple(mode for mode in node.modes if mode != own)
        new = swap.get(own, own)
        return replace(node, modes=(new, *rest) if new else rest)

    return replace(recording, forward=recording.forward.mapped(swapped))


class _Baseline:
    """The first recording's code and state, as each condition has them before its edits."""

    def __init__(
        self, outline_at: Callable[[Sizes], Outline], state: Mapping[str, str], sizes: Sizes
    ) -> None:
        self._outline_at, self._state, self._sizes = outline_at, state, sizes
        self._outlines: dict[tuple[int, ...], Outline] = {}

    def under(self, condition: Condition) -> tuple[Outline, dict[str, str]]:
        sizes = condition.resolved(self._sizes)
        if (key := tuple(sizes.values())) not in self._outlines:
            self._outlines[key] = self._outline_at(sizes)
        functions, state = self._outlines[key], dict(self._state)
        if dtype := _DTYPES.get(condition.when):
            weights_too = condition.when is not When.AUTOCAST
            functions = retyped(functions, dtype, inputs_too=weights_too)
            if weights_too:
                state = {path: text.replace(" f32[", f" {dtype}[") for path, text in state.items()}
        return functions, state


# Writing.


def write_conditions(snapshot: Snapshot) -> tuple[str, list[str]]:
    """Return the first recording's code, and the tables."""
    general, varied = GeneralCode(snapshot), snapshot.varied or Varied()
    code = general.code or graph_code(snapshot.main)
    state = dict(state_rows(snapshot.main.state))
    baseline = _Baseline(partial(written_outline, code), state, varied.sizes)
    rows: dict[Condition, str] = {}
    for condition, recording in snapshot.by_condition.items():
        edits = _edits(condition, recording, general, baseline)
        if (step := _step_outline(recording)) != _step_outline(snapshot.main):
            edits[_STEP] = step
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
        reasons = "".join(f"    {quote(reason)},\n" for reason in varied.unvaried)
        tables.append(f"UNVARIED = [\n{reasons}]")
    guards = [
        f"assert {HOLDER}.{name} {_GUARDS[condition.when]} {size}"
        for condition in rows
        for name, size in condition.sizes
        if condition.when in _GUARDS and not condition.mode and f"{HOLDER}.{name} = " in code
    ]
    return with_opening(code, guards), tables


def _edits(
    condition: Condition, recording: Recording, general: GeneralCode, baseline: _Baseline
) -> Edits:
    """Return how a recording differs from the baseline of its condition."""
    sizes = condition.resolved(general.sizes)
    if general.code and condition.when not in _DTYPES and general.gives(recording, sizes):
        return {}
    if condition.when is When.AUTOCAST:
        recording = _with_autocasts(recording, _WRITTEN_AUTOCAST)
    functions, before = baseline.under(condition)
    after = dict(state_rows(recording.state))
    edits = {
        _STATE + path: [after[path]] if path in after else []
        for path in {**before, **after}
        if before.get(path) != after.get(path)
    }
    own = written_outline(general.code_of(recording, sizes), sizes)
    return edits | edits_between(functions, own)


def _step_outline(recording: Recording) -> list[str]:
    return step_rows(recording.step.outline(), recording.state) if recording.step else []


def _edits_text(edits: Edits) -> str:
    def value(lines: list[str]) -> str:
        if len(lines) == 1:
            return quote(lines[0])
        return "[" + ",\n            ".join(map(quote, lines)) + "]"

    rows = "".join(f"        {quote(key)}: {value(lines)},\n" for key, lines in edits.items())
    return f"{{\n{rows}    }}" if rows else "{}"


# Reading.


class ConditionReader:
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
        if len(self._rows) > _MOST_CONDITIONS:
            raise Malformed(
                self._table, f"the file is past the limit of {_MOST_CONDITIONS} conditions"
            )
        with Malformed.at(functions["forward"]):  # Not all that parses can be written again.
            self._code = "\n".join(map(ast.unparse, functions.values()))
        put_sizes(functions.values(), self._sizes)

    def _outline_at(self, sizes: Sizes) -> Outline:
        return outline(functions_at(self._code, sizes).values())

    def read(
        self,
        state: Mapping[str, str],
        step: Step | None,
        budget: ReadBudget,
        recording_of: Callable[[dict[str, ast.FunctionDef], Mapping[str, str]], Recording],
    ) -> tuple[list[Recording], Varied]:
        """Return the other recordings. `recording_of` reads functions and rows of STATE."""
        baseline = _Baseline(self._outline_at, state, self._sizes)
        recordings, graphless = [], dict[Condition, Raises | Unrecorded]()
        for name, row in self._rows.items():
            try:
                condition = Condition.named(str(name))
                if isinstance(row, str):
                    graphless[condition] = _graphless(row)
                    continue
                budget.spend(len(self._code) / _CHARACTERS_PER_NODE, self._table)
                code, rows = _applied(*baseline.under(condition), row)
                budget.spend(
                    max(len(code) - len(self._code), 0) / _CHARACTERS_PER_NODE, self._table
                )
                functions = parse_functions(code)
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
                recording = _with_autocasts(recording, _READ_AUTOCAST)
            recordings.append(replace(recording, condition=condition))
        return recordings, Varied(self._sizes, graphless, tuple(self._unvaried))


def _literal(tables: Mapping[str, ast.expr], name: str, kind: type) -> Any:
    value = plain_value(tables[name]) if name in tables else kind()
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


def _step(row: Any, first: Step | None, recording: Recording, budget: ReadBudget) -> Step | None:
    """Return a condition's step: that of its row, or else the outline of the first recording's."""
    if _STEP not in row:
        return first and first.outline()
    text = row[_STEP] if type(row[_STEP]) is str else ", ".join(row[_STEP])
    budget.check_tokens(text)
    table = ast.parse(f"[{text}]", mode="eval").body
    return parse_step(table, recording.state, budget) if text else None


def _applied(functions: Outline, state: dict[str, str], row: Any) -> tuple[str, dict[str, str]]:
    """Return a condition's code and its rows of STATE, given the baseline and its edits."""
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
