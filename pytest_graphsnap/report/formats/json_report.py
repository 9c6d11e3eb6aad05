"""The JSON format, which docs/json.md describes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from ..schema import STATUSES, Change, Report
from ..wording.change_wording import where
from ..wording.unreached import Unreached, as_json
from ..wording.words import source_path

VERSION = 1
_ROLES = {"-": "removed", "+": "added", " ": "remark"}


def render(reports: Sequence[Report], unreached: Unreached | None = None) -> str:
    document = {
        "version": VERSION,
        "failed": any(report.failed for report in reports),
        "counts": {status: sum(r.status == status for r in reports) for status in STATUSES},
        "snapshots": [_snapshot(r) for r in sorted(reports, key=lambda r: (r.path, r.test))],
    }
    if unreached:
        document["coverage"] = as_json(unreached)
    return json.dumps(document, indent=2) + "\n"


def _snapshot(report: Report) -> dict[str, Any]:
    return {
        "path": report.path,
        "status": report.status,
        "failed": report.failed,
        "summary": report.summary,
        "test": report.test or None,
        "accepted": report.accepted,
        "renamed_from": report.renamed_from or None,
        "checkpoints_load": report.checkpoints_load,
        "outputs": report.effect and report.effect.outputs,
        "parameters": dict(zip(("old", "new"), report.parameters)),
        "changes": [_change(change) for change in report.changes],
        "remarks": [*report.results, *report.warnings, *report.remarks],
        "ignored": report.ignored,
        "blind_spots": report.blind_spots,
    }


def _change(change: Change) -> dict[str, Any]:
    source = change.source
    return {
        "kinds": change.kinds,
        "failed": change.failed,
        "where": where(change.modules),
        "modules": change.modules,
        "title": change.title or None,
        "class_name": change.class_name,
        "source": source and {"file": source_path(source[0]), "line": source[1]},
        "lines": [{"role": _ROLES[sign], "text": text} for sign, text in change.with_effect()],
    }
