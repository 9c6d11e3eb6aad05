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
from .. import record
from ..groups import by_cause
from ..pictures.condition_scenes import condition_scenes
from ..pictures.dot import LayoutError, to_svg
from ..pictures.graph_scene import graph_scene
from ..pictures.module_tree import graph_tree
from ..pictures.scene import Scene, scene_from
from ..pictures.views import BOTH_PASSES, FORWARD
from ..wording import group_wording, words
from ..wording.spots import by_snapshots
from ..wording.unreached import Unreached, details, headline
from . import listing

_MOST_CHANGES = 200
_MOST_LINES = 200
#: A page stays quick to write and to open because only so many snapshots get pictures, and only so
#: many their module tree and code.
_MOST_DRAWN = 30
_MOST_DETAILED = 60


def report(records: Sequence[record.Record], unreached: Unreached | None = None) -> str:
    uncovered = by_snapshots(sorted((r["path"], r["blind_spots"]) for r in records))
    run, listed = by_cause(records), record.noteworthy(records)
    singles = {id(single.record) for single in run.singles}
    first = [*(group.example for group in run.shared), *(single.record for single in run.singles)]
    paged = {id(r): r["page"] for r in (*first, *listed) if "page" in r}
    detailed = dict(list(paged.items())[:_MOST_DETAILED])
    drawn = list(paged)[:_MOST_DRAWN]
    numbers = {id(r): number for number, r in enumerate(listed, 1)}
    among: dict[int, list[int]] = {}
    for number, group in enumerate(run.shared, 1):
        for member in group.records:
            among.setdefault(id(member), []).append(number)

    @cache
    def pictures(key: int) -> list[tuple[str, dict[str, str]]]:
        scenes = paged[key]["scenes"] if key in drawn else ()
        return [(title, _picture(scene_from(scene))) for title, scene in scenes]

    return _render(
        "report.html",
        verdict=record.verdict(records),
        tally=record.tally(records),
        failed=any(r["failed"] for r in records),
        run=run,
        alone=len(run.shared) + len(run.singles) <= 1,
        others=[r for r in listed if id(r) not in singles],
        anchor=lambda r: f"s{numbers[id(r)]}",
        causes_of=lambda r: among.get(id(r), ()),
        page_of=lambda r: detailed.get(id(r)),
        pictures_of=lambda r: pictures(id(r)),
        abridged=len(paged) > _MOST_DRAWN and (_MOST_DRAWN, _MOST_DETAILED),
        blind_spots=[(name, spot) for name, spots in uncovered.items() for spot in spots],
        coverage=unreached and (unreached.failed, headline(unreached), details(unreached)),
        words=words,
        wording=group_wording,
        most_changes=_MOST_CHANGES,
        most_lines=_MOST_LINES,
    )


def graph_page(snapshot: Snapshot, name: str, focus: Sequence[str] = ()) -> str:
    graph = snapshot.graph
    drawn = {FORWARD: graph, BOTH_PASSES: snapshot.main.joint}
    conditions = list(condition_scenes(snapshot, focus))
    return _render(
        "graph.html",
        name=name,
        focus=focus,
        tree=graph_tree(graph, focus),
        notes=listing.notes(snapshot, focus),
        pictures={title: _picture(graph_scene(g, focus)) for title, g in drawn.items() if g},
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
