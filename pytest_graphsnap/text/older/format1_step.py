"""What two files of a training step have in common, if one is of format 1.

That has an optimizer's operations where format 2 has events. A live run is recorded both ways.
"""

from __future__ import annotations

from dataclasses import replace

from ...canonical.form import canonical_snapshot
from ...graph import ops
from ...graph.node import Node
from ...graph.snapshot import Recording, Snapshot
from ...graph.traversal import ancestors, descendants, without
from ...graph.values import ELLIPSIS, Operand, Ref, Value


def up_to_the_loss(snapshot: Snapshot, old: Recording) -> Snapshot:
    """Keep what the losses, the output and the modules compute, short of any gradient."""
    nodes = snapshot.graph.nodes
    later = descendants(nodes, (at for at, node in enumerate(nodes) if _reads_gradients(node)))
    ends = ("input", "return", "Tensor.backward")
    roots = (at for at, n in enumerate(nodes) if n.op in ends or (n.module and at not in later))
    wanted = ancestors(nodes, roots, excluding=later)

    def is_kept(index: int) -> bool:
        targets = [] if index in later else ops.written(nodes[index])
        return index in wanted or any(type(t) is Ref and t.index in wanted for t in targets)

    def cut(operand: Operand) -> Value:
        return ELLIPSIS if type(operand) is Ref and operand.index in later else operand

    dropped = {index for index in range(len(nodes)) if not is_kept(index)}
    forward = replace(snapshot.graph, nodes=without((node.rewired(cut) for node in nodes), dropped))
    state = {path: replace(entry, unreached=False) for path, entry in forward.state.items()}
    numerics = old.numerics and snapshot.main.numerics
    return canonical_snapshot(
        snapshot.with_main(Recording(forward, None, numerics).with_state(state))
    )


def _reads_gradients(node: Node) -> bool:
    return node.op == "gradient_norm" or (node.op == "getattr" and "grad" in node.args)
