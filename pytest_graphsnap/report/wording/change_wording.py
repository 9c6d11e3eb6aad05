"""Words for a change as a whole: where it is, its gist, and its lines shortened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from ...graph.paths import fold
from ..schema import Change, Line
from .words import count, listed, source_text

_MOST_PATTERNS = 4


def where(modules: Iterable[str], whole: bool = False) -> str:
    patterns = [pattern or "(model)" for pattern in fold(modules)]
    return listed(patterns, None if whole else _MOST_PATTERNS)


def about(change: Change) -> str:
    """Return "GELU, model.py:41"."""
    return ", ".join(filter(None, [change.title, change.class_name, source_text(change.source)]))


def variants(places: dict[str, list[str]]) -> tuple[str, ...]:
    """Return "in b and 2 more: torch.arange(8)" for each of these particulars, with its places."""
    return tuple(f"in {listed(names, 1)}: {text or 'once'}" for text, names in places.items())


def shortened(lines: Sequence[Line], room: int) -> tuple[list[Line], int]:
    """Return lines that fit, and how many are left out. Each sign keeps its share of them."""
    if len(lines) <= room + 1:  # Saying that one is left out takes a line too.
        return list(lines), 0
    runs = [list(run) for _, run in groupby(lines, lambda line: line[0])]
    ranks = sorted((at, number) for number, run in enumerate(runs[:room]) for at in range(len(run)))
    kept = Counter(number for _, number in ranks[:room])
    shown = [line for number, run in enumerate(runs) for line in run[: kept[number]]]
    return [*shown, (" ", f"... {count(len(lines) - room, 'more line')}")], len(lines) - room


def note(change: Change) -> str:
    """Return a change that passes as one line."""
    first = " ".join(change.lines[0]).strip() if change.lines else ""
    what = change.effect if change.is_rewrite else change.title or first
    return f"{where(change.modules)} ({', '.join(change.kinds)}): {what}"


def gist(changes: Sequence[Change]) -> str:
    """Return one line to know some changes by: what the first brings, and where."""
    if not changes:
        return ""
    first = changes[0]
    is_one_edit_with_remark = [sign for sign, _ in first.lines] == ["-", "+", " "]
    what = first.lines[2][1] if is_one_edit_with_remark else essence(first.lines)
    more = f"; {count(len(changes) - 1, 'more change')}" if changes[1:] else ""
    return f"{first.title or what} in {where(first.modules)}{more}"


def essence(lines: Sequence[Line]) -> str:
    """Return the last line that was added, or else removed, or else the first remark."""
    signed = [line for line in lines if line[0] == "+"] or [x for x in lines if x[0] == "-"]
    return " ".join(signed[-1] if signed else lines[0]).strip() if lines else ""
