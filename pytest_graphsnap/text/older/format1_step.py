"""What two files of a training step have in common, if one is of format 1.

That has an optimizer's operations where format 2 has events. A live run is recorded both ways.
"""

from __future__ import annotations

from dataclasses import replace

from ...canonical.form import canonical_snapshot
from ...graph import ops
from ...graph.node import Node
from ...graph.snapshot import Recording, Snapshot
from ...graph.values import ELLIPSIS, Operand, Ref, State, Value


def up_to_the_loss(snapshot: Snapshot, old: Recording) -> Snapshot:
    """Keep what the losses and the output are computed from, short of any gradient."""
    nodes = snapshot.graph.nodes
    later: set[int] = set()
    for index, node in enumerate(nodes):
        gradient = node.op == "gradient_norm" or (node.op == "getattr" and "grad" in node.args)
        if gradient or any(ref.index in later for ref in ops.value_refs(node)):
            later.add(index)

    def cut(operand: Operand) -> Value:
        return ELLIPSIS if type(operand) is Ref and operand.index in later else operand

    ends = ("input", "return", "Tensor.backward")
    wanted = {index for index, node in enumerate(nodes) if node.op in ends}
    for index, node in reversed(list(enumerate(nodes))):
        if index in wanted or (node.module and index not in later):
            wanted |= {index, *(ref.index for ref in ops.value_refs(node))} - later

    def project(index: int, node: Node) -> Node:
        if index in wanted or _writes_to_any(node, wanted, index in later):
            return node.rewired(cut)
        return replace(node.calling("unused"), tags=())  # The canonical form drops it.

    forward = replace(snapshot.graph, nodes=tuple(map(project, range(len(nodes)), nodes)))
    state = {path: replace(entry, unreached=False) for path, entry in forward.state.items()}
    numerics = old.numerics and snapshot.main.numerics
    return canonical_snapshot(
        snapshot.with_main(Recording(forward, None, numerics).with_state(state))
    )


def _writes_to_any(node: Node, wanted: set[int], later: bool) -> bool:
    targets = [] if later else ops.written(node)
    return any(not isinstance(target, State) and target.index in wanted for target in targets)
