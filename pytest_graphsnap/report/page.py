"""What only the HTML report shows of a snapshot, as plain data."""

from __future__ import annotations

import base64
from typing import Any

from ..text.write import write
from .diff_scene import diff_scene
from .dot import LayoutError, to_svg
from .graph_scene import graph_scene
from .outcome import Outcome
from .scene import Scene
from .sides import side_by_side
from .tree import diff_tree, graph_tree

#: A report may hold many added snapshots, and each is laid out.
_OVERVIEW_BOXES = 40


def page_of(outcome: Outcome) -> dict[str, Any]:
    if (diff := outcome.diff) is not None:
        scene = diff_scene(diff)
        return {
            "tree": diff_tree(diff),
            "rows": side_by_side(write(diff.old), write(diff.new)),
            "picture": scene and picture_of(scene),
            "legend": True,
        }
    assert outcome.snapshot is not None
    graph, code = outcome.snapshot.graph, write(outcome.snapshot)
    sides = ("", code) if outcome.status == "added" else (code, "")
    return {
        "tree": graph_tree(graph),
        "rows": side_by_side(*sides),
        "picture": picture_of(graph_scene(graph, most=_OVERVIEW_BOXES)),
        "legend": False,
    }


def picture_of(scene: Scene) -> dict[str, str]:
    """Return the address of an image, in which nothing can run, or why there is none."""
    try:
        svg = to_svg(scene)
    except LayoutError as error:
        return {"source": "", "problem": str(error)}
    encoded = base64.b64encode(svg.encode()).decode()
    return {"source": f"data:image/svg+xml;base64,{encoded}", "problem": ""}
