"""The STEP table of a snapshot file: a list of plain dicts."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ..graph.model import Entry
from ..graph.step import (
    GRADIENT_SIZES,
    STEPS,
    Action,
    Event,
    Group,
    Names,
    Rule,
    Schedule,
    Setting,
    Step,
    names,
)
from ..graph.syntax import quote
from . import limits
from .read_budget import Malformed, ReadBudget, TooLarge
from .tables import expanded, keys_for, plain_value
from .wrapping import wrapped

#: Stands for every trainable parameter. No pattern looks like it.
_ALL = "{all}"
#: Beyond this many rows of one kind, as with a rate for each layer, rows share their lines.
_MOST_LINES = 8
_MOST_ROWS, _MOST_NESTING = 10_000, 8


def trainable(state: Mapping[str, Entry]) -> Names:
    return names(p for p, e in state.items() if e.kind == "param" and not (e.frozen or e.tied))


def step_table(step: Step, state: Mapping[str, Entry]) -> str:
    """Return the table. Where rows share their lines to keep it short, no line is broken."""
    table = "STEP = [\n" + "".join(f"    {line},\n" for line in step_rows(step, state)) + "]"
    crowded = max(map(len, (step.groups, step.rules, step.schedules))) > _MOST_LINES
    return table if crowded else wrapped(table)


def step_rows(step: Step, state: Mapping[str, Entry]) -> list[str]:
    """Return the lines of the table: the events, then the groups, the rules and the schedules."""
    everything, lines = trainable(state), []

    def text(row: Event | Group | Rule | Schedule) -> str:
        whole = everything and row.parameters == everything
        of = _ALL if whole else " ".join(keys_for(row.parameters))
        return _literal({key: value for key, value in (*_fields(row), ("of", of)) if value})

    for rows in (step.events, step.groups, step.rules, step.schedules):
        texts = [text(row) for row in rows]
        width = 1 if rows is step.events else max(1, math.ceil(len(texts) / _MOST_LINES))
        lines += [", ".join(texts[at : at + width]) for at in range(0, len(texts), width)]
    return lines


def _fields(row: Event | Group | Rule | Schedule) -> Iterator[tuple[str, Any]]:
    match row:
        case Event():
            yield from (("event", row.action.value), ("times", row.times > 1 and row.times))
        case Group():
            yield "optimizer", row.optimizer
        case Rule():
            yield from (("rule", row.moves), ("in", row.precision), ("keeps", row.state))
            return
        case Schedule():
            yield from (("schedule", row.rates or "follows a metric"), ("turns", row.turns))
    yield "with", row.settings


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{quote(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return quote(value) if isinstance(value, str) else repr(value)


def parse_step(table: ast.expr, state: Mapping[str, Entry], budget: ReadBudget) -> Step:
    """Invert `step_table`. Raises Malformed on anything else."""
    if not isinstance(table, ast.List):
        raise Malformed(table, "STEP is not a list")
    everything, rows = trainable(state), []
    for where in table.elts:
        size = limits.ROW + sum(limits.VALUE for _ in ast.walk(where))
        fields = plain_value(where)
        if not isinstance(fields, dict) or not isinstance(of := fields.pop("of", ""), str):
            raise Malformed(where, "a row of STEP is a plain dict")
        with Malformed.at(where):
            listed = (
                path for key in of.split() for path in expanded(key, limits.VALUE, where, budget)
            )
            parameters = everything if of == _ALL else names(listed)
            budget.spend(size + len(parameters) * limits.VALUE, where)
            rows.append(_row(fields, parameters))
    events = tuple(row for row in rows if isinstance(row, Event))
    if len(rows) > _MOST_ROWS:
        raise TooLarge(table, _MOST_ROWS, "rows of STEP")
    return Step(
        events,
        tuple(row for row in rows if isinstance(row, Group)),
        tuple(row for row in rows if isinstance(row, Rule)),
        tuple(row for row in rows if isinstance(row, Schedule)),
    )


def _row(fields: dict[Any, Any], parameters: Names) -> Event | Group | Rule | Schedule:
    given = fields.pop("with", {})
    if not isinstance(given, dict) or not _all(str, given):
        raise ValueError("settings are a dict by name")
    settings = {key: _setting(value) for key, value in given.items()}
    match {"times": 1, "keeps": [], "turns": []} | fields:
        case {"event": str(action), "times": int(times)}:
            return Event(Action(action), parameters, settings, times)
        case {"optimizer": str(name)}:
            return Group(name, parameters, settings)
        case {"rule": list(moves), "in": str(precision), "keeps": list(kept)} if (
            len(moves) == len(GRADIENT_SIZES)
            and _all(str, kept)
            and all(isinstance(m, list) and len(m) == 2 and _all(float, m) for m in moves)
        ):
            return Rule(parameters, precision, tuple(kept), tuple((a, b) for a, b in moves))
        case {"schedule": str()}:
            return Schedule(parameters, (), (), settings)
        case {"schedule": list(rates), "turns": list(turns)} if (
            len(rates) == len(STEPS) and _all(float | None, rates) and _all(int, turns)
        ):
            return Schedule(parameters, tuple(rates), tuple(turns), settings)
    raise ValueError("this row of STEP is no event, optimizer, rule or schedule")


def _all(kind: Any, values: Any) -> bool:
    return all(isinstance(value, kind) for value in values)


def _setting(value: Any, depth: int = 0) -> Setting:
    if isinstance(value, list) and depth < _MOST_NESTING:
        return tuple(_setting(item, depth + 1) for item in value)
    if value is None or isinstance(value, int | float | str):
        return value
    raise ValueError("a setting is a number, a string, None or a list of those")
