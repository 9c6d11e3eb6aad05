"""Takes out of a step's graph what loops and their libraries do on the side, to no effect."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.form import canonicalize
from ...graph import ops
from ...graph.model import Graph
from ...graph.node import Node
from ...graph.tags import Flag
from ...graph.traversal import used, without
from ...graph.values import Ref


def fetches_gradient(node: Node) -> bool:
    return node.op == "getattr" and node.args[1:] == ("grad",)


def without_housekeeping(graph: Graph, split_bias: bool) -> Graph:
    """Return the graph without `p.data = p`, branches on constants, and unread gradients."""
    nodes, constant = graph.nodes, _constants(graph)
    idle = {
        at
        for at, node in enumerate(nodes)
        # As `module.to(device)` does, where it is there already.
        if (node.op == "assign" and node.args[1:] == ("data", node.args[0]))
        or (node.op in ops.BRANCHES and at in constant)
    }
    read = used(node for at, node in enumerate(nodes) if at not in idle)
    # A fetch is an effect, to keep its place, and so would stay although nothing reads it.
    idle |= {at for at, node in enumerate(nodes) if fetches_gradient(node) and at not in read}
    if not idle:
        return graph
    return canonicalize(replace(graph, nodes=without(nodes, idle)), split_bias)


def _constants(graph: Graph) -> set[int]:
    """Return the nodes that are computed from nothing but Python's numbers."""
    found: set[int] = set()
    written = {o.index for node in graph.nodes for o in ops.written(node) if type(o) is Ref}
    for at, node in enumerate(graph.nodes):
        literal = node.op == "torch.tensor" and Flag.GLOBAL not in node.tags
        settled = all(type(o) is Ref and o.index in found for o in node.operands)
        if settled and (literal or node.operands) and not (ops.ordered(node) or at in written):
            found.add(at)
    return found
