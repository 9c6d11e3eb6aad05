"""HTML pages: one file each, with no script and nothing to fetch."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ...graph.snapshot import Snapshot
from ...text.write import write
from ..across_snapshots import noteworthy, sorted_by_cause
from ..pictures.condition_scenes import condition_scenes
from ..pictures.dot import LayoutError, to_svg
from ..pictures.graph_scene import graph_scene, passes_of
from ..pictures.module_tree import graph_tree
from ..pictures.scene import Scene
from ..schema import Report, rebuilt
from ..wording import change_wording, run_wording, words
from ..wording.uncovered import by_snapshots
from ..wording.unreached import Unreached, details, headline
from . import listing

_MOST_CHANGES = 200
_MOST_LINES = 200
#: A page stays quick to write and to open because only so many snapshots get pictures, and only so
#: many their module tree and code.
_MOST_DRAWN = 30
_MOST_DETAILED = 60


def render(reports: Sequence[Report], unreached: Unreached | None = None) -> str:
    run, listed = sorted_by_cause(reports), noteworthy(reports)
    singles = {id(single.report) for single in run.singles}
    first = [*(cause.example for cause in run.shared), *(single.report for single in run.singles)]
    paged = {id(report): report.page for report in (*first, *listed) if report.page}
    detailed, drawn = dict(list(paged.items())[:_MOST_DETAILED]), list(paged)[:_MOST_DRAWN]
    numbers = {id(report): number for number, report in enumerate(listed, 1)}
    among: dict[int, list[int]] = {}
    for number, cause in enumerate(run.shared, 1):
        for member in cause.reports:
            among.setdefault(id(member), []).append(number)

    @cache
    def pictures(key: int) -> list[tuple[str, dict[str, str]]]:
        scenes = paged[key]["scenes"] if key in drawn else ()
        return [(title, _picture(rebuilt(Scene, scene))) for title, scene in scenes]

    return _render(
        "report.html",
        reports=reports,
        run=run,
        others=[report for report in listed if id(report) not in singles],
        anchor=lambda report: f"s{numbers[id(report)]}",
        causes_of=lambda report: among.get(id(report), ()),
        page_of=lambda report: detailed.get(id(report)),
        pictures_of=lambda report: pictures(id(report)),
        abridged=len(paged) > _MOST_DRAWN and (_MOST_DRAWN, _MOST_DETAILED),
        blind_spots=by_snapshots(sorted((r.path, r.blind_spots) for r in reports)),
        coverage=unreached and (unreached.failed, headline(unreached), details(unreached)),
        count=words.count,
        words=change_wording,
        wording=run_wording,
        most_changes=_MOST_CHANGES,
        most_lines=_MOST_LINES,
    )


def graph_page(snapshot: Snapshot, name: str, focus: Sequence[str] = ()) -> str:
    conditions = list(condition_scenes(snapshot, focus))
    return _render(
        "graph.html",
        name=name,
        focus=focus,
        tree=graph_tree(snapshot.graph, focus),
        notes=listing.notes(snapshot, focus),
        pictures={title: _picture(graph_scene(g, focus)) for title, g in passes_of(snapshot)},
        conditions=[(n, s if isinstance(s, str) else "drawn below") for n, s in conditions],
        otherwise=[(n, _picture(scene)) for n, scene in conditions if isinstance(scene, Scene)],
        code=listing.flat(snapshot, focus) if focus else write(snapshot).splitlines(),
    )


def _picture(scene: Scene) -> dict[str, str]:
    """Return the address of an image, in which nothing can run, or why there is none."""
    try:
        svg = to_svg(scene)
    except LayoutError as error:
        return {"source": "", "problem": str(error)}
    encoded = base64.b64encode(svg.encode()).decode()
    return {"source": f"data:image/svg+xml;base64,{encoded}", "problem": ""}


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(values)
