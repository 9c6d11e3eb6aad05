"""The formats of a report on many snapshots."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

from . import markdown
from .record import STATUSES, Record

JSON_VERSION = 1


def _json(records: Sequence[Record]) -> str:
    ordered = sorted(records, key=lambda record: (record["path"], record["test"] or ""))
    document = {
        "version": JSON_VERSION,
        "failed": any(record["failed"] for record in records),
        "counts": {status: sum(r["status"] == status for r in records) for status in STATUSES},
        "snapshots": [{k: v for k, v in record.items() if k != "page"} for record in ordered],
    }
    return json.dumps(document, indent=2) + "\n"


def _html(records: Sequence[Record]) -> str:
    from . import html

    return html.report(records)


FORMATS: dict[str, Callable[[Sequence[Record]], str]] = {
    "markdown": markdown.render,
    "json": _json,
    "html": _html,
}


def render(records: Sequence[Record], kind: str) -> str:
    return FORMATS[kind](records)
