"""What only the HTML report shows of a snapshot, as plain data."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from ...text.write import write
from ..outcome import Outcome
from .diff_scene import diff_scene
from .graph_scene import graph_scene
from .module_tree import diff_tree, graph_tree
from .side_by_side import side_by_side
from .views import BOTH_PASSES, FORWARD

#: A report may hold many added snapshots.
_OVERVIEW_BOXES = 40
_MOST_SCENES = 6


def page_of(outcome: Outcome) -> dict[str, Any]:
    """Its scenes are not laid out yet, since a report on many snapshots draws only some."""
    if (diff := outcome.diff) is not None:
        views = ((view.title, diff_scene(view, diff.changes)) for view in diff.views)
        scenes = [(title, scene) for title, scene in views if scene]
        tree, sides = diff_tree(diff), (write(diff.old), write(diff.new))
        conditions = diff.conditions
    else:
        snapshot = outcome.snapshot
        assert snapshot is not None
        graphs = {FORWARD: snapshot.graph, BOTH_PASSES: snapshot.main.joint}
        scenes = [(t, graph_scene(g, most=_OVERVIEW_BOXES)) for t, g in graphs.items() if g]
        tree, code = graph_tree(snapshot.graph), write(snapshot)
        sides = ("", code) if outcome.status == "added" else (code, "")
        conditions = tuple((str(r.condition), "recorded") for r in snapshot.recordings[1:])
    return {
        "tree": tree,
        "rows": side_by_side(*sides),
        "scenes": [[title, asdict(scene)] for title, scene in scenes[:_MOST_SCENES]],
        "conditions": [list(row) for row in conditions],
        "compared": diff is not None,
    }
