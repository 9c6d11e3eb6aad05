"""The formats of a report on many snapshots."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence

from ..record import PRIVATE, STATUSES, Record
from ..wording.unreached import Unreached, as_json
from . import markdown

JSON_VERSION = 1


def _public(record: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in record.items() if key not in PRIVATE}


def _json(records: Sequence[Record], unreached: Unreached | None) -> str:
    ordered = sorted(records, key=lambda record: (record["path"], record["test"] or ""))
    document = {
        "version": JSON_VERSION,
        "failed": any(record["failed"] for record in records),
        "counts": {status: sum(r["status"] == status for r in records) for status in STATUSES},
        "snapshots": [
            _public({**record, "changes": list(map(_public, record["changes"]))})
            for record in ordered
        ],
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
