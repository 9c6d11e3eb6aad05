"""What only the HTML report shows of a snapshot, as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace

from ...diff.differences import ConditionChanged
from ...diff.verdict import Verdict
from ...graph.snapshot import Snapshot
from ...text.write import write
from ..schema import Report
from ..wording.condition_wording import name_of, result_text
from .diff_scene import diff_scenes
from .graph_scene import graph_scene, passes_of
from .module_tree import diff_tree, graph_tree
from .scene import Scene
from .side_by_side import side_by_side

#: A report may hold many added snapshots.
_OVERVIEW_BOXES = 40
_MOST_SCENES = 6


def with_page(report: Report, subject: Verdict | Snapshot | None) -> Report:
    """Return the report with a page on the `subject` that it describes, if there is any to show.

    The scenes are not laid out yet, since a report on many snapshots draws only some.
    """
    if isinstance(subject, Verdict) and report.changes:
        scenes = list(_scenes(subject, report))
        tree = diff_tree(subject.old.graph, subject.new.graph, report.changes)
        sides, conditions = (write(subject.old), write(subject.new)), list(_fates(subject))
    elif isinstance(subject, Snapshot) and report.status in ("added", "removed"):
        scenes = [(title, graph_scene(g, most=_OVERVIEW_BOXES)) for title, g in passes_of(subject)]
        tree, code = graph_tree(subject.graph), write(subject)
        sides = ("", code) if report.status == "added" else (code, "")
        conditions = [(str(one.condition), "recorded") for one in subject.recordings[1:]]
    else:
        return report
    own = report.page["scenes"] if report.page else []
    page = {
        "tree": tree,
        "rows": side_by_side(*sides),
        "scenes": [*own, *((title, asdict(scene)) for title, scene in scenes[:_MOST_SCENES])],
        "conditions": conditions,
        "compared": isinstance(subject, Verdict),
    }
    return replace(report, page=page)


def _scenes(verdict: Verdict, report: Report) -> Iterator[tuple[str, Scene]]:
    """Draw the first recordings, and each condition that is the first to show some change."""
    yield from diff_scenes(verdict.first, report.changes)
    firsts = {change.conditions[0] for change in report.changes if change.conditions}
    for condition, comparison in verdict.others.items():
        if name_of(condition) in firsts:
            for title, scene in diff_scenes(comparison, report.changes):
                yield f"{title}, {name_of(condition)}", scene


def _fates(verdict: Verdict) -> Iterator[tuple[str, str]]:
    """Yield each condition's name, and what became of it."""
    if not (verdict.old.varied or verdict.new.varied):
        return
    fates = {one.condition: "passes" for one in verdict.new.recordings}
    fates |= {c: "fails" if one.failed else "passes" for c, one in verdict.comparisons.items()}
    for one in (judged.difference for judged in verdict.of_conditions):
        if isinstance(one, ConditionChanged):
            fates[one.condition] = f"{result_text(one.before)} -> {result_text(one.after)}"
        elif not verdict.others:  # With other axes, they may not have been compared at all.
            fates = {c: fate if c is None else "not compared" for c, fate in fates.items()}
    for condition, fate in fates.items():
        yield name_of(condition) if condition else "as first recorded", fate
