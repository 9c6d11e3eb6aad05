"""The nodes by which a step's own operations get at `.grad`."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.form import canonicalize
from ...graph import ops
from ...graph.model import Graph
from ...graph.node import Node
from ...graph.values import State


def _is_look(node: Node) -> bool:
    return node.op == "getattr" and node.args[1:] == ("grad",)


def owner_of(node: Node) -> State | None:
    """Return the parameter whose gradient a node fetches or sets."""
    touches = _is_look(node) or (node.op == "assign" and node.args[1:2] == ("grad",))
    return node.args[0] if touches and isinstance(node.args[0], State) else None


def without_mere_looks(graph: Graph, split_bias: bool) -> Graph:
    """Drop each fetch of a gradient that nothing reads. A fetch is an effect, to keep its place."""
    read = {ref.index for node in graph.nodes for ref in ops.value_refs(node)}
    idle = {at for at, node in enumerate(graph.nodes) if _is_look(node) and at not in read}
    if not idle:
        return graph
    nodes = (replace(n, tags=()) if at in idle else n for at, n in enumerate(graph.nodes))
    return canonicalize(replace(graph, nodes=tuple(nodes)), split_bias)
