"""Writes and reads the tables INIT, COST, BREAKS and CALLS."""

from __future__ import annotations

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import TypeVar

from ..graph import paths
from ..graph.measures import Break, Called, Compilation, Measures, Usage
from ..graph.starts import Form, Range, Start, difference, merged
from . import limits
from .read_budget import Malformed, ReadBudget
from .tables import Row, expanded, folded_rows

MEASURE_TABLES = ("INIT", "COST", "BREAKS", "CALLS")
#: Layers share a row unless they differ by this score, which chance seldom gives.
_ALIKE = 4.5
#: No escaped path is spelt like this.
_GRAPHS = "@graphs"
_NUMBER = r"-?\d{1,20}(?:\.\d{1,20})?(?:e[-+]\d{1,3})?"
_RANGE = rf"{_NUMBER}(?:\.\.{_NUMBER})?"
_START = re.compile(
    rf"(?:unset|unknown)|(?:constant|single) (?P<value>{_NUMBER})"
    rf"(?: zeros=(?P<share>{_NUMBER}) n=(?P<size>[1-9]\d{{0,8}}))?"
    rf"|random std=(?P<std>{_RANGE})(?: pooled=(?P<pooled>{_NUMBER}))? mean=(?P<mean>{_RANGE})"
    rf" kurtosis=(?P<kurtosis>{_RANGE})(?: zeros=(?P<zeros>{_RANGE}))? n=(?P<n>[1-9]\d{{0,8}})",
    re.ASCII,
)
_FIGURE = re.compile(r"(flops|peak|syncs|dropped)=(\d{1,3}(?:,\d{3}){0,12})", re.ASCII)
_CALLED = re.compile(r"(\d{1,9})x (?:no_grad=(\d{1,9}) )?(.*)", re.ASCII | re.DOTALL)

#: With its place in the file.
ReadRow = tuple[ast.expr, str, str]
Fact = TypeVar("Fact")


def tables(measures: Measures) -> Iterator[tuple[str, list[Row]]]:
    """Yield the name and the rows of the table for each measure that was taken."""
    if measures.init is not None:
        yield "INIT", folded_rows((p, _start_text(s)) for p, s in _stacked(measures.init).items())
    if measures.cost is not None:
        yield "COST", folded_rows((p, _usage_text(usage)) for p, usage in measures.cost.items())
    if measures.compile is not None:
        yield "BREAKS", list(_break_rows(measures.compile))
    if measures.calls is not None:
        yield "CALLS", folded_rows((p, _called_text(one)) for p, one in measures.calls.items())


def parse_measures(rows: Mapping[str, list[ReadRow]], budget: ReadBudget) -> Measures:
    return Measures(
        _unfolded(rows["INIT"], _start, budget) if "INIT" in rows else None,
        _unfolded(rows["COST"], _usage, budget) if "COST" in rows else None,
        _compilation(rows["BREAKS"], budget) if "BREAKS" in rows else None,
        _unfolded(rows["CALLS"], _called, budget) if "CALLS" in rows else None,
    )


def _unfolded(
    rows: list[ReadRow], read: Callable[[str], Fact], budget: ReadBudget
) -> dict[str, Fact]:
    found: dict[str, Fact] = {}
    for where, pattern, text in rows:
        with Malformed.at(where):
            found.update(dict.fromkeys(expanded(pattern, limits.ROW, where, budget), read(text)))
    return found


# INIT


def _stacked(init: Mapping[str, Start]) -> dict[str, Start]:
    """Give the layers of a stack one row, where their samples may be of one distribution."""
    stacks: dict[tuple[str, int], list[list[str]]] = defaultdict(list)
    for path in sorted(init, key=paths.natural):
        if (start := init[path]).form is Form.RANDOM and start.pooled is None:
            groups = stacks[paths.without_indices(path), start.n]
            alike = (g for g in groups[-8:] if not difference(init[g[0]], start, _ALIKE))
            if group := next(alike, None):
                group.append(path)
            else:
                groups.append([path])
    found = dict(init)
    for group in (group for groups in stacks.values() for group in groups):
        found.update(dict.fromkeys(group, merged([init[path] for path in group])))
    return found


def _range_text(values: Range) -> str:
    return "..".join(f"{value:.6g}" for value in dict.fromkeys(values))


def _start_text(start: Start) -> str:
    zeros = f" zeros={_range_text(start.zeros)}" if start.zeros[1] else ""
    if start.form is Form.RANDOM:
        pooled = "" if start.pooled is None else f" pooled={start.pooled:.6g}"
        return (
            f"random std={_range_text(start.std)}{pooled} mean={_range_text(start.mean)} "
            f"kurtosis={_range_text(start.kurtosis)}{zeros} n={start.n}"
        )
    if start.form in (Form.CONSTANT, Form.SINGLE):
        return f"{start.form} {_range_text(start.mean)}" + (f"{zeros} n={start.n}" if zeros else "")
    return start.form


def _range(text: str | None, least: float, most: float) -> Range:
    values = [float(part) for part in (text or "0").split("..")]
    if not least <= values[0] <= values[-1] <= most:
        raise ValueError(f"{text!r} is out of range")
    return values[0], values[-1]


def _start(text: str) -> Start:
    if not (match := _START.fullmatch(text)):
        raise ValueError(f"{text!r} is not a row of INIT")
    form, huge = Form(text.partition(" ")[0]), 1e60
    mean = _range(match["value"] or match["mean"], -huge, huge)
    zeros, n = _range(match["share"] or match["zeros"], 0, 1), int(match["size"] or match["n"] or 0)
    if form is not Form.RANDOM:
        return Start(form, mean, zeros=zeros, n=n)
    std, kurtosis = _range(match["std"], 1 / huge, huge), _range(match["kurtosis"], 0.5, huge)
    pooled = _range(match["pooled"], *std)[0] if match["pooled"] else None
    return Start(form, mean, std, kurtosis, zeros, n, pooled)


# COST


def _usage_text(usage: Usage) -> str:
    return " ".join(f"{name}={value:,}" for name, value in asdict(usage).items() if value)


def _usage(text: str) -> Usage:
    matches = [_FIGURE.fullmatch(word) for word in text.split(maxsplit=4)]
    if not all(matches):
        raise ValueError(f"{text!r} is not a row of COST")
    return Usage(**{match[1]: int(match[2].replace(",", "")) for match in matches if match})


# BREAKS


def _break_rows(compilation: Compilation) -> Iterator[Row]:
    yield _GRAPHS, str(compilation.graphs)
    seen: Counter[str] = Counter()
    for one in compilation.breaks:
        seen[one.module] += 1
        again = f" #{seen[one.module]}" if seen[one.module] > 1 else ""
        yield paths.escape(one.module) + again, f"{one.code} | {one.reason.replace('|', '/')}"


def _compilation(rows: list[ReadRow], budget: ReadBudget) -> Compilation:
    breaks, graphs = [], 0
    for where, key, text in rows:
        budget.spend(1 + len(text) * limits.PATH_CHARACTER, where)
        budget.spend_path(module := paths.unescape(key.partition(" ")[0]), where)
        code, bar, reason = text.rpartition(" | ")
        if key == _GRAPHS and paths.is_index(text):
            graphs = int(text)
        elif key != _GRAPHS and bar:
            breaks.append(Break(module, code, reason))
        else:
            raise Malformed(where, "this is not a row of BREAKS")
    return Compilation(tuple(breaks), graphs)


# CALLS


def _called_text(one: Called) -> str:
    no_grad = f"no_grad={one.no_grad} " if one.no_grad else ""
    return f"{one.times}x {no_grad}{one.arguments} -> {' '.join(sorted(one.taken)) or '_'}"


def _called(text: str) -> Called:
    call, arrow, taken = text.rpartition(" -> ")
    if not (match := arrow and _CALLED.fullmatch(call)):
        raise ValueError(f"{text!r} is not a row of CALLS")
    return Called(int(match[1]), int(match[2] or 0), match[3], frozenset(taken.split()) - {"_"})
