"""Random operations that format 1 took for deterministic ones.

It did not keep them in order among the other draws, and did not see the seeding around them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...graph import ops, traversal
from ...graph.facts import row_name
from ...graph.model import Graph
from ...graph.node import Node
from ...graph.snapshot import Recording

_MISSED = ops.words(
    "fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices normal_functional "
    "_fused_dropout rrelu_with_noise rrelu_with_noise_functional _cudnn_init_dropout_state"
)
_SAVE, _SEED, _RESTORE = "torch.get_rng_state", "torch.manual_seed", "torch.set_rng_state"


def without_missed_draws(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    seeds = {node.args for node in old.forward.nodes if node.op == _SEED}

    def project_new(graph: Graph) -> Graph:
        if not any(map(_is_missed, graph.nodes)):
            return graph
        unseen = {at for at in _unseen_seeding(graph.nodes) if graph.nodes[at].args not in seeds}
        return _as_deterministic(replace(graph, nodes=traversal.without(graph.nodes, unseen)))

    return new.with_graphs(project_new), old.with_graphs(_as_deterministic)


def _is_missed(node: Node) -> bool:
    return row_name(node.op) in _MISSED


def _unseen_seeding(nodes: Sequence[Node]) -> set[int]:
    """Return the nodes that seed, save or restore the generator for missed draws alone."""
    unseen: set[int] = set()
    seed, last_seen_draw = None, -1
    for index, node in enumerate(nodes):
        if node.op == _SEED:
            seed = index
        elif node.op == _RESTORE:
            if all(saved > last_seen_draw for saved in traversal.producers(node)):
                unseen.add(index)
        elif _is_missed(node):
            if seed is not None:
                unseen.add(seed)
        elif ops.call_draws(node.op, node.kwargs):
            seed, last_seen_draw = None, index
    needed = traversal.used(node for index, node in enumerate(nodes) if index not in unseen)
    return unseen | {at for at, node in enumerate(nodes) if node.op == _SAVE and at not in needed}


def _as_deterministic(graph: Graph) -> Graph:
    """Call each missed draw by its full name, which the table of operations does not list."""

    def renamed(node: Node) -> Node:
        if not _is_missed(node):
            return node
        full = node.op.replace("torch.ops.", "torch._ops.ops.")
        return replace(node, op=full.replace("F.", "torch.nn.functional."))

    return graph.mapped(renamed)
