"""An outcome as plain data, which every format reads and which can cross between processes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from ..diff.evidence import Evaluated
from ..verify.answer import Different, Unknown
from .outcome import Outcome
from .verdict import Change, Part
from .wording import words
from .wording.results_wording import evidence_text
from .wording.words import count

STATUSES = ("changed", "added", "removed", "renamed", "error", "unchanged")
#: The fields of a record and of a change that the JSON format does not have.
PRIVATE = ("gated", "warnings", "page", "cause")
_AS_BEFORE = ("unchanged", "renamed")
_SIGNS = {"-": "removed", "+": "added", " ": "remark"}


class Place(TypedDict):
    file: str
    line: int


class LineRecord(TypedDict):
    role: str
    text: str


class PartRecord(TypedDict):
    likeness: str
    lines: list[int]
    particulars: str


class EvidenceRecord(TypedDict):
    #: The same for the same effect, whatever its amount.
    kind: str
    amount: float
    text: str


class CauseRecord(TypedDict):
    """What it takes to tell a change together with its like in other snapshots."""

    parts: list[PartRecord]
    #: The change's last line, if that tells what evaluation says of it.
    effect: str
    evidence: EvidenceRecord | None
    is_rewrite: bool


class ChangeRecord(TypedDict):
    kinds: list[str]
    failed: bool
    where: str
    modules: list[str]
    title: str | None
    class_name: str | None
    source: Place | None
    lines: list[LineRecord]
    cause: CauseRecord


class Record(TypedDict):
    """All but the `PRIVATE` fields is the JSON format, which docs/json.md describes."""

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
    #: Whether the policy fails on a change. Then the first remark tells of the results.
    gated: bool
    #: The remarks that tell of a difference which no change does.
    warnings: list[str]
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
        "remarks": [*[diff.results] * diff.failed, *diff.warnings, *diff.remarks] if diff else [],
        "ignored": 0 if diff is None else diff.ignored,
        "blind_spots": words.blind_spots(*graphs) if graphs else [],
        "gated": bool(diff and diff.failed),
        "warnings": list(diff.warnings) if diff else [],
    }
    if pages and graphs and (record["changes"] or outcome.status in ("added", "removed")):
        from .pictures.page import page_of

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
        "cause": {
            "parts": [
                {"likeness": p.likeness, "lines": list(p.lines), "particulars": p.particulars}
                for p in change.parts
            ],
            "effect": change.effect,
            "evidence": _evidence(change.evidence) if change.evidence else None,
            "is_rewrite": change.is_rewrite,
        },
    }


def _evidence(evidence: Evaluated) -> EvidenceRecord:
    answer, text = evidence.answer, evidence_text(evidence)
    if isinstance(answer, Different):
        kind = f"{answer.aspect.name} {answer.case.name}"
        return {
            "kind": kind,
            "amount": answer.amount if answer.amount < 1e99 else 1e99,
            "text": text,
        }
    if isinstance(answer, Unknown):
        return {"kind": f"{answer.reason.name} {answer.subject}", "amount": 0.0, "text": text}
    cost = evidence.cost
    return {"kind": "COST" if cost else "SAME", "amount": cost.flops if cost else 0.0, "text": text}


def change_of(record: ChangeRecord) -> Change:
    """Return a change as it was before it became plain data, as far as a report shows it."""
    cause, source, signs = record["cause"], record["source"], {v: k for k, v in _SIGNS.items()}
    lines = record["lines"][: -1 if cause["effect"] else None]
    return Change(
        tuple(record["kinds"]),
        tuple(record["modules"]),
        tuple((signs[line["role"]], line["text"]) for line in lines),
        record["failed"],
        record["title"] or "",
        record["class_name"],
        source and (source["file"], source["line"]),
        cause["effect"],
        cause["is_rewrite"],
        tuple(Part(p["likeness"], tuple(p["lines"]), p["particulars"]) for p in cause["parts"]),
    )


def signed(line: LineRecord) -> str:
    sign = {"removed": "-", "added": "+"}.get(line["role"], " ")
    return f"{sign} {words.printable(line['text'])}"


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
