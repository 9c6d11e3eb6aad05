"""The report of a check that runs live code, and the assertion that carries it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from ..relations.port.mismatch import PortAnswer
from ..verify.answer import Different, Unknown
from ..verify.live.places import Parting
from .formats.logs import defused
from .formats.terminal import joined
from .pictures.runs_scene import runs_scene
from .schema import Change, Effect, Line, Part, Report
from .wording import port_wording, results_wording

SIDES = "the reference", "the other"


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


def port_report(answer: PortAnswer, sides: tuple[str, str] = SIDES) -> Report:
    """Return the report on a mismatch, with the reference and the other side called `sides`."""
    found = answer.mismatch
    assert found is not None
    runs = {sides[1]: found.other, sides[0]: found.reference}
    headline = f"not equivalent: {port_wording.headline(found)}"
    lines = port_wording.lines(answer, sides)
    return live_report("assert_equivalent", headline, lines, runs, "compute")


def after_migration(report: Report, obstacle: PortAnswer | Different | Unknown) -> Report:
    """Return a snapshot's report, told in view of what `migrate=` found."""
    if isinstance(obstacle, Different):
        said = "after `migrate=` the outputs are the same, but dropout differs in train mode"
        return replace(report, effect=Effect("differ", said))
    if isinstance(obstacle, Unknown):
        why = results_wording.of_model(obstacle).kind
        return replace(report, effect=Effect("unknown", f"`migrate=` could not be tried: {why}"))
    assert obstacle.mismatch is not None
    own = port_report(obstacle, ("the stored graph", "the new model"))
    effect = Effect("differ", f"after `migrate=`, {port_wording.headline(obstacle.mismatch)}")
    # With a place in the new model, the graphs' many differences would only bury it.
    changes = (*own.changes, *(() if obstacle.mismatch.other else report.changes))
    return replace(report, effect=effect, changes=changes, page=own.page)
