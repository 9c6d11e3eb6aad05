"""Lets a branch such as `if mask.any():` be judged where only one snapshot has it.

A graph holds one side of a branch, so nothing is known of its other side: a branch that goes fails,
and one that comes is noted. With `vary=`, that side may be a recording of its own. Each recording
is then compared under the assumption that the branch goes its way, and together they cover both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace

from ..graph.conditions import MASKED
from ..graph.model import Graph
from ..graph.node import Node
from ..graph.snapshot import Recording, Snapshot
from ..graph.traversal import producers

#: A branch's module, and the name of the node that it tests.
Guard = tuple[str, str]


def covered_guards(snapshot: Snapshot, other: Snapshot) -> set[Guard]:
    """Return the branches that `other` lacks, and of which `snapshot` has recorded both sides.

    Return none if `other` has a branch of its own: it may be one of these, with another test.
    """
    theirs = _outcomes(other.recordings).keys()
    if not theirs <= _outcomes(snapshot.recordings).keys():
        return set()
    masked = (r for r in snapshot.recordings if not r.condition or r.condition.when in MASKED)
    return {guard for guard, seen in _outcomes(masked).items() if len(seen) == 2} - theirs


def assuming(guards: Container[Guard], recording: Recording) -> Recording:
    """Return the recording with an `expect`, which trials keep to, in place of these branches."""

    def assumed(graph: Graph) -> Graph:
        nodes = (
            replace(node, op="expect") if _guard(graph, node) in guards else node
            for node in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    return recording.with_graphs(assumed) if guards else recording


def _guard(graph: Graph, node: Node) -> Guard | None:
    if node.op != "branch" or len(node.args) != 2 or type(node.args[1]) is not bool:
        return None
    return node.module, "".join(graph.nodes[index].name for index in producers(node))


def _outcomes(recordings: Iterable[Recording]) -> dict[Guard, set[bool]]:
    seen: dict[Guard, set[bool]] = defaultdict(set)
    for graph in (recording.forward for recording in recordings):
        for node in graph.nodes:
            if guard := _guard(graph, node):
                seen[guard].add(node.args[1])
    return seen
