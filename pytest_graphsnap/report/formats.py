"""The formats of a report on many snapshots."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from . import markdown
from .record import STATUSES, Record
from .unreached import Unreached, as_json

JSON_VERSION = 1


def _json(records: Sequence[Record], unreached: Unreached | None) -> str:
    ordered = sorted(records, key=lambda record: (record["path"], record["test"] or ""))
    document = {
        "version": JSON_VERSION,
        "failed": any(record["failed"] for record in records),
        "counts": {status: sum(r["status"] == status for r in records) for status in STATUSES},
        "snapshots": [{k: v for k, v in record.items() if k != "page"} for record in ordered],
    }
    if unreached:
        document["coverage"] = as_json(unreached)
    return json.dumps(document, indent=2) + "\n"


def _html(records: Sequence[Record], unreached: Unreached | None) -> str:
    from . import html

    return html.report(records, unreached)


FORMATS: dict[str, Callable[[Sequence[Record], Unreached | None], str]] = {
    "markdown": markdown.render,
    "json": _json,
    "html": _html,
}


def render(records: Sequence[Record], kind: str, unreached: Unreached | None = None) -> str:
    return FORMATS[kind](records, unreached)
