"""Tables by path, in which paths with equal facts share a row: "layers.{0..11}.up.weight"."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ..graph import paths
from ..graph.model import Entry
from ..graph.syntax import quote
from . import limits
from .annotation import entry_text
from .read_budget import ReadBudget

#: A key and its text.
Row = tuple[str, str]
_BATCH_NORM = "batch-norm"
_FIRST_INDEX = re.compile(r"\{(\d+)[^}]*\}")


def table_text(name: str, rows: Iterable[Row]) -> str:
    lines = "".join(f"    {quote(key)}: {quote(text)},\n" for key, text in rows)
    return f"{name} = {{\n{lines}}}" if lines else f"{name} = {{}}"


def keys_for(names: Iterable[str], numbered_names: bool = False) -> Iterator[str]:
    """Yield escaped patterns for these paths. One that is too long to be read back is halved."""
    for pattern in paths.fold(map(paths.escape, names), numbered_names):
        if len(pattern) > limits.MAX_PATH and len(own := paths.expand(pattern)) > 1:
            yield from keys_for(own[: len(own) // 2], numbered_names)
            yield from keys_for(own[len(own) // 2 :], numbered_names)
        else:
            yield pattern


def folded_rows(rows: Iterable[Row]) -> list[Row]:
    """Merge the rows whose texts are equal, and sort them by their first paths."""
    alike: dict[str, list[str]] = defaultdict(list)
    for path, text in rows:
        alike[text].append(path)
    found = [
        (key, text) for text, names in alike.items() for key in keys_for(names, numbered_names=True)
    ]
    return sorted(found, key=lambda row: paths.natural(_FIRST_INDEX.sub(r"\1", row[0])))


def state_rows(state: Mapping[str, Entry]) -> list[Row]:
    shared = {id(entry): entry for entry in state.values()}  # An entry is slow to hash.
    texts = {key: entry_text(entry) for key, entry in shared.items()}
    rows = {path: texts[id(entry)] for path, entry in state.items()}
    for path in [path for path in rows if path.endswith(".running_var")]:
        module, text = paths.parent_of(path), rows[path].replace("buffer", _BATCH_NORM, 1)
        parts = {module + suffix: part for suffix, part in parts_of_row(text).items()}
        if len(parts) > 1 and parts.items() <= rows.items() and module not in rows:
            for part in parts:
                del rows[part]
            rows[module] = text
    return folded_rows(rows.items())


def parts_of_row(text: str) -> dict[str, str]:
    """Return the text of each tensor that a row of STATE stands for, by the suffix of its path.

    That is one tensor, except that `batch-norm f32[64]` stands for the five of such a module.
    """
    kind, _, rest = text.partition(" ")
    if kind != _BATCH_NORM or not rest.endswith("]") or " " in rest:
        return {"": text}
    learned, counted = f"param {rest}", f"buffer {rest}"
    return {
        ".weight": learned,
        ".bias": learned,
        ".running_mean": counted,
        ".running_var": counted,
        ".num_batches_tracked": "buffer i64[]",
    }


def plain_value(node: ast.expr) -> Any:
    """Return the value of a literal, such as a dict of numbers, or None if it is no literal."""
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError):
        return None


def expanded(pattern: str, size_of_each: float, where: ast.AST, budget: ReadBudget) -> list[str]:
    """Return the paths that a row's key stands for, once the budget has allowed them."""
    budget.check_length(pattern, where)
    count, longest = paths.extent(pattern)
    budget.spend(min(count, 2**64) * size_of_each, where)
    budget.spend_path(longest, where, count)
    return paths.expand(pattern)
