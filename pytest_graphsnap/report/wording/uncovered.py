"""Words for what the gate does not cover: its blind spots."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...diff.group_by import group_by
from ...graph.conditions import Unrecorded, Varied, When
from ...graph.paths import fold
from ...graph.snapshot import Snapshot
from ...graph.starts import Form
from ..grouping import by_cause
from .words import source_text

_UNSURE = {
    Form.UNKNOWN: "initial values unknown, so not compared",
    Form.SINGLE: "one initial value may be a draw; build under `weightless()` to pin it",
}


def blind_spots(*snapshots: Snapshot) -> list[str]:
    """Return the last snapshot's gaps, and the values that are unknown in any of them."""
    last = snapshots[-1]
    lines = [*_gaps(last), *_unrecorded(last.varied or Varied())]
    rows = (row for snapshot in snapshots for row in snapshot.main.state.items())
    if unknown := [path for path, entry in rows if entry.unknown]:
        lines.append(f"values unknown (meta device), so not compared: {', '.join(fold(unknown))}")
    starts = (last.main.measures.init or {}).items()
    for form, why in _UNSURE.items():
        if unsure := [path for path, start in starts if start.form is form]:
            lines.append(f"{why}: {', '.join(fold(unsure))}")
    return lines


def _gaps(snapshot: Snapshot) -> Iterator[str]:
    gaps = (gap for recording in snapshot.recordings for gap in recording.gaps())
    for (reason, source), same in group_by(gaps, lambda gap: (gap.reason, gap.source)).items():
        modules = ", ".join(fold(gap.module or "(model)" for gap in same))
        yield f"gap in {modules}: {reason}" + (f" ({source_text(source)})" if source else "")


def _unrecorded(varied: Varied) -> Iterator[str]:
    for what in varied.unvaried:
        yield f"not varied: {what}"
    for condition, absent in varied.graphless.items():
        if isinstance(absent, Unrecorded):
            yield f"not recorded {condition}: {absent.reason}"
        elif condition.when not in (When.AT, When.SAMPLED):  # Those only try a size.
            yield f"not recorded {condition}: the call raises {absent.error}"


def by_snapshots(found: Iterable[tuple[str, Iterable[str]]]) -> dict[str, list[str]]:
    """Take each snapshot's path and blind spots. Return each once, under a path or a count."""
    rows = ((path, spot) for path, spots in found for spot in spots)
    shared = by_cause(rows, edit=lambda row: row[1], places=lambda row: [row[0]])
    named: dict[str, list[str]] = {}
    for paths, spots in sorted(shared, key=lambda cause: -len(cause[0])):
        name = f"{len(paths):,} snapshots" if len(paths) > 1 else min(paths)
        named.setdefault(name, []).extend(same[0][1] for same in spots)
    return named
