"""HTML pages: one file each, with no script and nothing to fetch."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..graph.snapshot import Snapshot
from ..text.write import write
from . import listing, record, words
from .graph_scene import graph_scene
from .page import picture_of
from .spots import by_snapshots
from .tree import graph_tree
from .unreached import Unreached, details, headline

_MOST_CHANGES = 200
_MOST_LINES = 200


def report(records: Sequence[record.Record], unreached: Unreached | None = None) -> str:
    uncovered = by_snapshots(sorted((r["path"], r["blind_spots"]) for r in records))
    return _render(
        "report.html",
        verdict=record.verdict(records),
        tally=record.tally(records),
        failed=any(r["failed"] for r in records),
        records=record.noteworthy(records),
        blind_spots=[(name, spot) for name, spots in uncovered.items() for spot in spots],
        coverage=unreached and (unreached.failed, headline(unreached), details(unreached)),
        about=record.about,
        signed=record.signed,
        most_changes=_MOST_CHANGES,
        most_lines=_MOST_LINES,
    )


def graph_page(snapshot: Snapshot, name: str, focus: Sequence[str] = ()) -> str:
    graph, joint = snapshot.graph, snapshot.main.joint
    drawn = {"Forward pass": graph, "Forward and backward pass, as ATen operations": joint}
    return _render(
        "graph.html",
        name=name,
        focus=focus,
        tree=graph_tree(graph, focus),
        notes=listing.notes(snapshot, focus),
        pictures={title: picture_of(graph_scene(g, focus)) for title, g in drawn.items() if g},
        code=listing.flat(snapshot, focus) if focus else write(snapshot).splitlines(),
    )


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
