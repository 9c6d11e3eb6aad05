"""The report of a check that runs live code, and the assertion that carries it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from ..verify.live.places import Parting
from .formats.logs import defused
from .formats.terminal import joined
from .pictures.runs_scene import runs_scene
from .schema import Change, Line, Part, Report


class LiveFailure(AssertionError):
    """The plugin finds `report` on it, for `--graphsnap-report`."""

    def __init__(self, text: str, report: Report | None = None) -> None:
        super().__init__(text)
        self.report = report


def live_report(
    name: str, headline: str, lines: Sequence[Line], runs: Mapping[str, Parting | None], kind: str
) -> Report:
    """`runs` has each run's place by its title. The first is the one to point to."""
    found = {title: parting for title, parting in runs.items() if parting}
    place = next((parting.first for parting in found.values()), None)
    source = place.stack[0][:2] if place and place.stack else None
    module = place.module if place else ""
    change = Change((kind,), (module,), (Part(tuple(lines)),), True, source=source)
    page = {
        "scenes": [("Up to the first difference", asdict(runs_scene(found)))],
        "compared": False,
    }
    return Report(name, "changed", True, headline, (change,), page=page if found else None)


def failure(report: Report) -> LiveFailure:
    lines = [("", f"  {sign} {text}") for change in report.changes for sign, text in change.lines]
    return LiveFailure(defused(joined([("", report.summary), *lines], colour=False)), report)
