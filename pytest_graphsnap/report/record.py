"""An outcome as plain data, which every format reads and which can cross between processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from . import words
from .outcome import Outcome
from .verdict import Change
from .words import count

STATUSES = ("changed", "added", "removed", "renamed", "error", "unchanged")
_AS_BEFORE = ("unchanged", "renamed")
_SIGNS = {"-": "removed", "+": "added", " ": "remark"}


class Place(TypedDict):
    file: str
    line: int


class LineRecord(TypedDict):
    role: str
    text: str


class ChangeRecord(TypedDict):
    kinds: list[str]
    failed: bool
    where: str
    modules: list[str]
    title: str | None
    class_name: str | None
    source: Place | None
    lines: list[LineRecord]


class Record(TypedDict):
    """All but `page` is the JSON format, which docs/json.md describes."""

    path: str
    status: str
    failed: bool
    summary: str
    test: str | None
    accepted: bool
    renamed_from: str | None
    checkpoints_load: bool | None
    outputs: str | None
    parameters: dict[str, int | None]
    changes: list[ChangeRecord]
    remarks: list[str]
    ignored: int
    blind_spots: list[str]
    #: The tree, the code and the pictures of the HTML report.
    page: NotRequired[dict[str, Any]]


def record_of(outcome: Outcome, root: Path | None = None, pages: bool = False) -> Record:
    """Source files are named from `root`. `pages` adds what only the HTML report shows."""
    diff = outcome.diff
    if diff is not None:
        graphs = [diff.old, diff.new]
        old, new = diff.old.graph.parameter_count(), diff.new.graph.parameter_count()
        parameters: dict[str, int | None] = {"old": old, "new": new}
    else:
        graphs = [outcome.snapshot] if outcome.snapshot else []
        size = outcome.snapshot.graph.parameter_count() if outcome.snapshot else None
        parameters = {
            "old": None if outcome.status == "added" else size,
            "new": None if outcome.status == "removed" else size,
        }
    record: Record = {
        "path": outcome.path,
        "status": outcome.status,
        "failed": outcome.failed,
        "summary": summary_of(outcome),
        "test": outcome.test or None,
        "accepted": outcome.accepted,
        "renamed_from": outcome.renamed_from or None,
        "checkpoints_load": None if diff is None else diff.checkpoints_load,
        "outputs": diff.outputs if diff else "same" if outcome.status in _AS_BEFORE else None,
        "parameters": parameters,
        "changes": [] if diff is None else [_change(change, root) for change in diff.changes],
        "remarks": [] if diff is None else [*[diff.results] * diff.failed, *diff.remarks],
        "ignored": 0 if diff is None else diff.ignored,
        "blind_spots": words.blind_spots(*graphs) if graphs else [],
    }
    if pages and graphs and (record["changes"] or outcome.status in ("added", "removed")):
        from .page import page_of

        record["page"] = page_of(outcome)
    return record


def summary_of(outcome: Outcome) -> str:
    if outcome.message:
        return outcome.message
    if outcome.diff is not None:
        return words.headline(outcome.diff)
    if outcome.status not in ("added", "removed"):
        return "graph unchanged"
    missing = outcome.status == "added" and outcome.failed and outcome.test
    text = "no snapshot is stored yet" if missing else f"snapshot {outcome.status}"
    if outcome.snapshot:
        text += f": {count(outcome.snapshot.graph.parameter_count(), 'parameter')}"
    return text


def _change(change: Change, root: Path | None) -> ChangeRecord:
    source, lines = change.source, [*change.lines, *[(" ", change.effect)] * bool(change.effect)]
    return {
        "kinds": list(change.kinds),
        "failed": change.failed,
        "where": words.where(change),
        "modules": list(change.modules),
        "title": change.title or None,
        "class_name": change.class_name,
        "source": source and {"file": words.source_path(source[0], root), "line": source[1]},
        "lines": [{"role": _SIGNS[sign], "text": text} for sign, text in lines],
    }


def signed(line: LineRecord) -> str:
    sign = {"removed": "-", "added": "+"}.get(line["role"], " ")
    return f"{sign} {words.printable(line['text'])}"


def about(change: ChangeRecord) -> str:
    """Return "GELU, model.py:41"."""
    source = change["source"]
    place = source and f"{source['file']}:{source['line']}"
    return ", ".join(filter(None, [change["title"], change["class_name"], place]))


def noteworthy(records: Iterable[Record]) -> list[Record]:
    """Return those that a person should look at: errors, then failures, then the rest."""
    found = [r for r in records if r["status"] != "unchanged" or r["changes"]]
    return sorted(found, key=lambda r: (r["status"] != "error", not r["failed"], r["path"]))


def tally(records: Sequence[Record]) -> str:
    """Return "2 changed, 1 added, 9 unchanged"."""
    counts = Counter(record["status"] for record in records)
    parts = [
        count(counts[status], status) if status == "error" else f"{counts[status]:,} {status}"
        for status in STATUSES
        if counts[status]
    ]
    return ", ".join(parts) or "no snapshots"


def verdict(records: Sequence[Record]) -> str:
    failed = sum(record["failed"] for record in records)
    return f"the gate fails on {count(failed, 'snapshot')}" if failed else "the gate passes"
