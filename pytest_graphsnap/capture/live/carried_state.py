"""What a loop carries from step to step: totals for its log, and averages of its weights."""

from __future__ import annotations

from collections.abc import Container

from ...graph import ops
from ...graph.node import Node
from ...graph.traversal import descendants, producers, without
from ...graph.values import Ref
from ..tape.batch_flow import parameter_readers
from ..tape.tape import Tape

_SUMS = ("add_", "sub_", "zero_")


def keep_averages(tape: Tape, data: Container[object]) -> None:
    """Keep each lasting result that blends a weight with other data, after the backward pass.

    `data` names the inputs that came from outside the step, as `ema` does in `ema * 0.9 + w * 0.1`.
    """
    nodes = tape.nodes
    start = next((at for at, n in enumerate(nodes) if n.op == "Tensor.backward"), len(nodes))
    inputs = (at for at, n in enumerate(nodes) if n.op == "input" and n.args[0] in data)
    of_data = descendants(nodes, (at for at in inputs if at >= start))
    of_weights = descendants(nodes, (at for at in parameter_readers(tape) if at >= start))
    for ref in sorted(tape.alive(), key=lambda ref: (ref.index, ref.item)):
        node = nodes[ref.index]
        blends = ref.index in of_data and ref.index in of_weights
        if blends and node.shape and not ops.written(node):
            tape.add_beside(ref.index, "keep", "an average of weights", ref)


def drop_log_totals(tape: Tape, joint: Tape, data: Container[object]) -> None:
    """Remove each scalar among `data` that the step only adds to, such as a running loss."""
    sums, live = _sums(tape.nodes, data), set[int]()
    for at, node in reversed(list(enumerate(tape.nodes))):
        read = producers(node)
        if at in sums:  # An average is used, since what is added to it is made from it.
            live.update(other for other in read if sums.get(other) != sums[at])
        elif at in live or node.type is None or ops.ordered(node) or ops.written(node):
            live.update(read)
    unused = set(sums.values()) - {sums.get(at) for at in live}
    for nodes in tape.nodes, joint.nodes:
        additions = (at for at in _sums(nodes, unused) if nodes[at].op != "input")
        nodes[:] = without(nodes, descendants(nodes, additions))


def _sums(nodes: list[Node], data: Container[object]) -> dict[int, object]:
    """Return the inputs of one number and the additions to them, each with the input's name."""
    found: dict[int, object] = {}
    for at, node in enumerate(nodes):
        first = node.args[0] if node.args else None
        if node.op == "input" and node.shape == () and first in data:
            found[at] = first
        elif type(first) is Ref and first.index in found and ops.base_name(node.op) in _SUMS:
            found[at] = found[first.index]
    return found
