"""Gives the gate's verdict on a pair of snapshot files."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..canonical.focus import focused
from ..diff.compare import compare
from ..diff.policy import Policy
from ..errors import SnapshotError
from ..graph.model import Graph
from ..graph.paths import matches
from ..report.outcome import Outcome
from ..store.files import shown
from ..store.pairs import Pair
from ..store.settings import Settings, find_settings
from ..text.parse import parse


def settings_for(pair: Pair) -> Settings:
    """Take those of the snapshot's own project, or for a copy elsewhere, the current folder's."""
    for version in filter(None, (pair.new, pair.old)):
        if (settings := find_settings(version.path.parent)) != Settings():
            return settings
    return find_settings(Path.cwd())


def judge(pair: Pair, policy: Policy, focus: tuple[str, ...] = ()) -> Outcome:
    latest = pair.new or pair.old
    assert latest is not None
    path = shown(latest.path)
    origin = shown(pair.old.path) if pair.old and pair.renamed else ""
    try:
        graph = parse(latest.data, latest.name)
        if pair.old is None:
            return Outcome(path, "added", False, graph=graph)
        if pair.new is None:
            # Nothing vouches for the model any more, whichever kinds are gated.
            return Outcome(path, "removed", True, graph=graph)
        if pair.old.data == pair.new.data:
            status = "renamed" if origin else "unchanged"
            return Outcome(path, status, False, graph=graph, renamed_from=origin)
        old = parse(pair.old.data, pair.old.name)
    except SnapshotError as error:
        return Outcome(path, "error", True, renamed_from=origin, message=str(error))
    diff = compare(_narrowed(old, focus), _narrowed(graph, focus), policy)
    if diff.old.focus != diff.new.focus:
        # The graphs were not compared, so this may hide any change, as a removal may.
        diff = replace(diff, changes=tuple(replace(c, failed=True) for c in diff.changes))
    status = "renamed" if origin else "changed" if diff.changes else "unchanged"
    return Outcome(path, status, diff.failed, diff, renamed_from=origin)


def _narrowed(graph: Graph, focus: tuple[str, ...]) -> Graph:
    modules = graph.modules() if focus and not graph.focus else set()
    globs = [glob for glob in focus if any(matches(path, [glob]) for path in modules)]
    return focused(graph, globs) if globs else graph
