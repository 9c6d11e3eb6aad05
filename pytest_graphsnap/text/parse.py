"""Reads a snapshot file with `ast`. Nothing in it is ever executed."""

from __future__ import annotations

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import NewerFormatError, SnapshotError, UnreadableError
from ..graph import paths
from ..graph.collector import paused
from ..graph.model import Entry, Graph
from ..graph.snapshot import FORMAT, Numerics, Options, Recording, Snapshot
from . import helpers, limits
from .annotation import parse_entry, parse_sample
from .condition_tables import CONDITION_TABLES, ConditionReader
from .measure_tables import MEASURE_TABLES, parse_measures
from .older.format1_budget import Format1Budget
from .read_budget import Malformed, ReadBudget, TooLarge, row_size
from .step_table import parse_step
from .tables import parts_of_row, plain_value
from .unfold import unfold
from .write import IMPORTS

_HEADER = re.compile(r"^[ \t]*#[ \t]*graphsnap[ \t]+(\d{1,9})[ \t]*$", re.MULTILINE | re.ASCII)
_CONFLICT = re.compile(r"^(<{7}|={7}|>{7}|\|{7})( .*)?$", re.MULTILINE)
#: In the first two lines, this has Python run the file as another text than the one that is parsed.
_OTHER_ENCODING = re.compile(r"(?:.*\n)?.*coding[:=](?![ \t]*(?i:utf-?8)\b)")
_TABLES = {"STATE", "OPTIONS", "NUMERICS", "STEP", "__all__", *MEASURE_TABLES, *CONDITION_TABLES}
_REWRITE = "Restore the file from git, or write it again with `pytest --snapshot-update`."
_SHRINK = (
    "Pin a part of the model with `focus=`, or use a shorter input, and then run "
    "`pytest --snapshot-update`."
)


def _error(name: str, line: int, cause: str, remedy: str = _REWRITE) -> SnapshotError:
    return UnreadableError(f"{name}:{line}: {cause}", remedy)


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _text(data: bytes, errors: str) -> str:
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n").replace("\r", "\n")


def preamble(data: bytes) -> str:
    """Return the comments above the version line, such as a licence, which an update keeps."""
    text = _text(data[: 2**16], "replace")
    header = _HEADER.search(text)
    above = text[: header.start()] if header else ""
    plain = all(not line.strip() or line.lstrip().startswith("#") for line in above.split("\n"))
    damaged = "\0" in above or "\ufffd" in above
    return above if plain and not damaged and not _OTHER_ENCODING.match(above) else ""


def _decode(data: bytes, name: str) -> tuple[str, int]:
    """Return the text and its format."""
    if len(data) > limits.MAX_BYTES:
        cause = f"the file is over the limit of {limits.MAX_BYTES >> 20} MiB"
        raise _error(name, 1, cause, _SHRINK)
    text = _text(data, "replace")
    header = _HEADER.search(text)
    if header and int(header[1]) > FORMAT:
        raise NewerFormatError(
            f"{name}:{_line_at(text, header.start())}: the snapshot has format {header[1]}, newer "
            f"than format {FORMAT} that this release reads. Upgrade pytest-graphsnap; "
            "`--snapshot-update` will not overwrite it."
        )
    try:
        _text(data, "strict")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _error(name, line, "the file is not UTF-8") from None
    if not text.strip():
        raise _error(name, 1, "the file is empty")
    if "\0" in text:  # As a crash can leave them. `ast` would not say where.
        raise _error(name, _line_at(text, text.index("\0")), "the file has NUL bytes")
    if text.startswith("version https://git-lfs"):
        remedy = "Run `git lfs pull`, or write it again with `pytest --snapshot-update`."
        raise _error(name, 1, "the file is a Git LFS pointer, not the snapshot", remedy)
    # A licence above the header may underline with "=", which is no marker unless a conflict opens.
    start = header.start() if header and "<<<<<<<" not in text[: header.start()] else 0
    if conflict := _CONFLICT.search(text, start):
        remedy = "Finish merging the model's code, then run `pytest --snapshot-update`."
        line = _line_at(text, conflict.start())
        raise _error(name, line, "the file has merge-conflict markers", remedy)
    if not header or int(header[1]) < 1:
        raise _error(name, 1, f"the line `# graphsnap {FORMAT}` is missing")
    return text, int(header[1])


@paused()
def parse(data: bytes | str, name: str = "<snapshot>") -> Snapshot:
    """Return the snapshot as it was written. Any other text raises SnapshotError."""
    text, version = _decode(
        data if isinstance(data, bytes) else data.encode(errors="replace"), name
    )
    try:
        budget = Format1Budget() if version == 1 else ReadBudget()
        budget.check_tokens(text)
        snapshot = _snapshot(_syntax(text), text.rstrip().count("\n") + 1, budget)
        return replace(snapshot, format=version)
    except TooLarge as error:
        raise _error(name, error.line, error.cause, _SHRINK) from None
    except Malformed as error:
        raise _error(name, error.line, error.cause) from None
    except RecursionError:
        raise _error(name, 1, "the file is nested beyond the limit") from None


def _syntax(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except SyntaxError as error:
        cause = f"the file is cut off or damaged ({error.msg})"
        raise Malformed(error.lineno or 1, cause) from None
    except (ValueError, MemoryError):
        raise Malformed(1, "the file is nested or large beyond the limit") from None


def _sections(module: ast.Module) -> tuple[dict[str, ast.FunctionDef], dict[str, ast.expr]]:
    """Return a file's own functions and its tables. Any other statement but a helper is refused."""
    functions: dict[str, ast.FunctionDef] = {}
    tables: dict[str, ast.expr] = {}
    for statement in module.body:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if name in helpers.sources():
                pass
            case ast.FunctionDef(name=name) if name not in functions:
                functions[name] = statement
            case ast.Assign([ast.Name(name)], value) if name in _TABLES and name not in tables:
                tables[name] = value
            case ast.Import() if ast.unparse(statement) in IMPORTS.values():
                pass
            case ast.Expr(value=ast.Constant(value=str())):
                pass
            case _:
                raise Malformed(statement, "this statement is no part of a snapshot")
    return functions, tables


def _snapshot(module: ast.Module, last_line: int, budget: ReadBudget) -> Snapshot:
    functions, tables = _sections(module)
    if not {"__all__", "STATE"} <= tables.keys() or "forward" not in functions:
        raise Malformed(last_line, "the file is cut off: it lacks STATE, forward or __all__")
    if not isinstance(tables["__all__"], ast.List):
        raise Malformed(tables["__all__"], "__all__ is not a list")
    reader = ConditionReader(tables, functions) if "CONDITIONS" in tables else None
    rows, options = _rows(tables["STATE"]), _options(tables.get("OPTIONS"))
    first = _graphs(functions, _state(rows, budget), budget)
    measured = {name: _rows(tables[name]) for name in MEASURE_TABLES if name in tables}
    first = replace(
        first,
        numerics=_numerics(tables["NUMERICS"], options, budget) if "NUMERICS" in tables else None,
        measures=parse_measures(measured, budget),
        step=parse_step(tables["STEP"], first.state, budget) if "STEP" in tables else None,
    )
    given = Options(tuple(options.get("focus", ())), options.get("split_bias", False))
    if not reader:
        return Snapshot((first,), given)

    def recording_of(code: dict[str, ast.FunctionDef], texts: Mapping[str, str]) -> Recording:
        edited = [(tables["STATE"], key, text) for key, text in texts.items()]
        return _graphs(code, _state(edited, budget), budget)

    texts = {key: text for _, key, text in rows}
    others, varied = reader.read(texts, first.step, budget, recording_of)
    return Snapshot((first, *others), given, varied=varied)


def _numerics(table: ast.expr, options: Mapping[str, Any], budget: ReadBudget) -> Numerics:
    samples = []
    for where, key, text in _rows(table):
        budget.spend(row_size(key + text), where)
        with Malformed.at(where):
            samples.append(parse_sample(key, text))
        budget.spend_path(samples[-1].path, where)
    return Numerics(tuple(samples), options.get("rtol"), options.get("atol"))


def _graphs(
    functions: dict[str, ast.FunctionDef], state: Mapping[str, Entry], budget: ReadBudget
) -> Recording:
    joint = Graph(*unfold(functions, "joint", budget), state) if "joint" in functions else None
    return Recording(Graph(*unfold(functions, "forward", budget), state), joint)


def _rows(table: ast.expr) -> list[tuple[ast.expr, str, str]]:
    if not isinstance(table, ast.Dict):
        raise Malformed(table, "a table is a dict")
    rows: list[tuple[ast.expr, str, str]] = []
    for key, value in zip(table.keys, table.values):
        match key, value:
            case ast.Constant(value=str(name)), ast.Constant(value=str(text)):
                rows.append((value, name, text))
            case _:
                raise Malformed(value, "a table holds only strings")
    return rows


def _state(rows: list[tuple[ast.expr, str, str]], budget: ReadBudget) -> dict[str, Entry]:
    state: dict[str, Entry] = {}
    tensors = (
        (where, pattern + suffix, part)
        for where, pattern, text in rows
        for suffix, part in parts_of_row(text).items()
    )
    for where, pattern, text in tensors:
        with Malformed.at(where):
            budget.check_length(pattern, where)
            count, longest = paths.extent(pattern)
            budget.spend_tensors(count, text, where)
            budget.spend_path(longest, where, count)
            names = paths.expand(pattern)
            for name in names:
                budget.meet_module(paths.parent_of(name), where)
            state.update(dict.fromkeys(names, parse_entry(text)))
    return state


def _options(table: ast.expr | None) -> dict[str, Any]:
    if table is None:
        return {}
    options = plain_value(table)
    if not isinstance(options, dict):
        raise Malformed(table, "OPTIONS is not a plain dict")
    for key, value in options.items():
        match key, value:
            case "focus", list() if all(isinstance(glob, str) for glob in value):
                pass
            case "split_bias", bool():
                pass
            case "rtol" | "atol", float() if math.isfinite(value) and value >= 0:
                pass
            case _:
                raise Malformed(table, "OPTIONS has an unknown key or a bad value")
    return options
