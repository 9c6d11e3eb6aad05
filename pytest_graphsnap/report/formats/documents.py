"""The formats that a report on many snapshots can be written to a file in."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..schema import Report
from ..wording.unreached import Unreached
from . import json_report, markdown


def _html(reports: Sequence[Report], unreached: Unreached | None) -> str:
    from . import html  # It imports jinja2.

    return html.render(reports, unreached)


FORMATS: dict[str, Callable[[Sequence[Report], Unreached | None], str]] = {
    "markdown": markdown.render,
    "json": json_report.render,
    "html": _html,
}


def render(reports: Sequence[Report], kind: str, unreached: Unreached | None = None) -> str:
    return FORMATS[kind](reports, unreached)
