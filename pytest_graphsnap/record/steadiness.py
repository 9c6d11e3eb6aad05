"""Tells what differs by chance, from one run of the same code to the next, from what changed."""

from __future__ import annotations

from dataclasses import replace

from ..graph import ops
from ..graph.digest import Digest
from ..graph.snapshot import Snapshot


def unsteady_constants(first: Snapshot, second: Snapshot) -> set[str]:
    """Return the paths of the constants whose values differ in two runs of one revision."""
    theirs = second.main.state
    rows = ((path, entry) for path, entry in first.main.state.items() if path in theirs)
    return {path for path, entry in rows if entry.digest != theirs[path].digest}


def without_values(snapshot: Snapshot, paths: set[str]) -> Snapshot:
    state = {
        path: replace(entry, digest=Digest("scratch")) if path in paths and entry.digest else entry
        for path, entry in snapshot.main.state.items()
    }
    return snapshot.with_main(snapshot.main.with_state(state))


def have_other_sizes(old: Snapshot, new: Snapshot) -> bool:
    was, now = (
        {n.args: n.shape for n in side.graph.nodes if n.op == "input"} for side in (old, new)
    )
    return any(shape != now.get(name, shape) for name, shape in was.items())


def took_other_ways(old: Snapshot, new: Snapshot) -> bool:
    """Whether the same test of a tensor's values came out otherwise."""

    def outcomes(side: Snapshot) -> dict[object, object]:
        nodes = side.graph.nodes
        checks = (node for node in nodes if node.op in ops.CHECKS)
        tested = ((n, nodes[ref.index]) for n in checks for ref in ops.value_refs(n))
        return {
            (test.name, test.op, *(a for a in test.args if a not in test.operands)): check.args[1:]
            for check, test in tested
        }

    was, now = outcomes(old), outcomes(new)
    return any(seen != now.get(test, seen) for test, seen in was.items())
