"""Wording that every format shares."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from ...graph.conditions import Unrecorded, When
from ...graph.node import Source
from ...graph.paths import fold, without_indices
from ...graph.snapshot import Snapshot
from ...graph.starts import Form
from ..verdict import Change, Line, Verdict, ordered_kinds

_MOST_PATTERNS = 4
_UNSURE = {
    Form.UNKNOWN: "initial values unknown, so not compared",
    Form.SINGLE: "one initial value may be a draw; build under `weightless()` to pin it",
}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Write control characters as escapes, so that a name cannot move the cursor or end a line."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def source_path(file: str, root: Path | None = None) -> str:
    """Return a source file as its reader knows it: within its package, or from `root`."""
    for marker in ("site-packages", "dist-packages"):
        if marker in Path(file).parts:
            parts = Path(file).parts
            return "/".join(parts[len(parts) - parts[::-1].index(marker) :])
    base = root or Path(os.getcwd())
    return Path(file).relative_to(base).as_posix() if Path(file).is_relative_to(base) else file


def source_text(source: Source | None, root: Path | None = None) -> str:
    return f"{source_path(source[0], root)}:{source[1]}" if source else ""


def where(change: Change, whole: bool = False) -> str:
    patterns = [pattern or "(model)" for pattern in fold(change.modules)]
    if whole or len(patterns) <= _MOST_PATTERNS:
        return ", ".join(patterns)
    return ", ".join(patterns[:_MOST_PATTERNS]) + f" and {len(patterns) - _MOST_PATTERNS:,} more"


def headline(diff: Verdict) -> str:
    """Start with "graph changed" exactly when the gate fails."""
    failing = [change for change in diff.changes if change.failed]
    if not failing:
        kinds = f" ({', '.join(diff.kinds)})" if diff.changes else ""
        notes = f"graph passes with {count(len(diff.changes), 'note')}{kinds}"
        broken = "" if diff.checkpoints_load else "; existing checkpoints no longer load"
        return notes + broken if diff.changes else "graph unchanged"
    modules = {module for change in failing for module in change.modules}
    layered = len(set(map(without_indices, modules))) == 1
    spread = (
        f" in {len(modules):,} {'layers' if layered else 'modules'}"
        if len(modules) > len(failing)
        else ""
    )
    parts = [f"{count(len(failing), 'change')}{spread} ({', '.join(ordered_kinds(failing))})"]
    before, after = diff.old.graph.parameter_count(), diff.new.graph.parameter_count()
    if before == after:
        parts.append(f"parameters unchanged at {after:,}")
    else:
        parts.append(f"parameters {before:,} -> {after:,} ({after - before:+,})")
    if not diff.checkpoints_load:
        parts.append("existing checkpoints no longer load")
    elif any(entry.saved for entry in diff.old.graph.state.values()):
        parts.append("existing checkpoints still load")
    return "graph changed: " + "; ".join(parts)


def about(change: Change, root: Path | None = None) -> str:
    """Return "GELU, model.py:41"."""
    return ", ".join(
        filter(None, [change.title, change.class_name, source_text(change.source, root)])
    )


def shortened(lines: Sequence[Line], room: int) -> tuple[list[Line], int]:
    """Return lines that fit, and how many are left out. Each sign keeps its share of them."""
    if len(lines) <= room + 1:  # Saying that one is left out takes a line too.
        return list(lines), 0
    runs = [list(run) for _, run in groupby(lines, lambda line: line[0])]
    ranks = sorted((at, number) for number, run in enumerate(runs[:room]) for at in range(len(run)))
    kept = Counter(number for _, number in ranks[:room])
    shown = [line for number, run in enumerate(runs) for line in run[: kept[number]]]
    return [*shown, (" ", f"... {count(len(lines) - room, 'more line')}")], len(lines) - room


def heading(change: Change, root: Path | None = None, whole: bool = False) -> str:
    """Return "layers.{0..11}.act  GELU, model.py:41"."""
    return f"{where(change, whole)}  {about(change, root)}".strip()


def note(change: Change) -> str:
    """Return a change that passes as one line."""
    first = " ".join(change.lines[0]).strip() if change.lines else ""
    what = change.effect if change.is_rewrite else change.title or first
    return f"{where(change)} ({', '.join(change.kinds)}): {what}"


def gist(changes: Sequence[Change]) -> str:
    """Return one line to know some changes by: what the first brings, and where."""
    if not changes:
        return ""
    first, more = changes[0], f"; {count(len(changes) - 1, 'more change')}" * (len(changes) > 1)
    signs = "".join(sign for sign, _ in first.lines)
    what = first.lines[2][1] if signs == "-+ " else essence(first.lines)
    return f"{first.title or what} in {where(first)}{more}"


def essence(lines: Sequence[Line]) -> str:
    """Return the last line that was added, or else removed, or else the first remark."""
    signed = [line for line in lines if line[0] == "+"] or [x for x in lines if x[0] == "-"]
    return " ".join(signed[-1] if signed else lines[0]).strip() if lines else ""


def blind_spots(*snapshots: Snapshot) -> list[str]:
    """Return what the gate does not cover: the last one's gaps, and values that are unknown."""
    places: dict[str, list[str]] = {}
    for gap in (gap for recording in snapshots[-1].recordings for gap in recording.gaps()):
        line = f" ({source_text(gap.source)})" if gap.source else ""
        places.setdefault(gap.reason + line, []).append(gap.module or "(model)")
    lines = [f"gap in {', '.join(fold(dict.fromkeys(at)))}: {why}" for why, at in places.items()]
    if varied := snapshots[-1].varied:
        lines += [f"not varied: {what}" for what in varied.unvaried]
        for condition, absent in varied.graphless.items():
            if isinstance(absent, Unrecorded):
                lines.append(f"not recorded {condition}: {absent.reason}")
            elif condition.when not in (When.AT, When.SAMPLED):  # Those only try a size.
                lines.append(f"not recorded {condition}: the call raises {absent.error}")
    rows = (row for snapshot in snapshots for row in snapshot.main.state.items())
    if unknown := {path: None for path, e in rows if e.unknown}:
        lines.append(f"values unknown (meta device), so not compared: {', '.join(fold(unknown))}")
    starts = (snapshots[-1].main.measures.init or {}).items()
    for form, why in _UNSURE.items():
        if unsure := [path for path, start in starts if start.form is form]:
            lines.append(f"{why}: {', '.join(fold(unsure))}")
    return lines
