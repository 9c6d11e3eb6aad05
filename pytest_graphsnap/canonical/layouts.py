"""Finds the operations whose operands may not be swapped, although they commute.

`a + b.t()` lies in memory as `a` does, and `b.t() + a` as `b.t()` does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ..graph import ops
from ..graph.facts import Strides, facts
from ..graph.memory import Memory
from ..graph.node import Node
from ..graph.values import Ref

_PLAIN = ops.words("input Tensor.to torch.clone torch.cat torch.mean torch.sum F.gelu F.silu F.pad")


def may_copy(op: str) -> bool:
    """Whether its operand's strides decide if it gives a view, and so where a write goes."""
    return facts(op).regroups or op == "Tensor.contiguous"


def order_shows(nodes: Sequence[Node], sequence: Sequence[int], memory: Memory) -> set[int]:
    """Return the nodes that may have reordered axes, and whose layout ends up in values."""
    shown: set[int] = set()
    if not (readers := _readers(nodes, sequence, memory)):
        return shown
    for index in reversed(sequence):
        if index in readers or (index in shown and not ops.is_contiguous(nodes[index])):
            shown.update(ref.index for ref in ops.value_refs(nodes[index]))
    reordered: set[int] = set()
    for index in sequence:
        node = nodes[index]
        inherits = any(ref.index in reordered for ref in ops.value_refs(node))
        if not ops.is_contiguous(node) and (inherits or not _keeps_axes(node)):
            reordered.add(index)
    return shown & reordered


def _keeps_axes(node: Node) -> bool:
    """Whether its result is known to be contiguous if its operands are. An RNN's may not be."""
    known = facts(node.op)
    kept = known.commutes or known.twin or known.regroups or known.dropout or known.factory
    return (kept or node.op in _PLAIN) and "memory_format" not in node.kwargs


def _readers(nodes: Sequence[Node], sequence: Sequence[int], memory: Memory) -> set[int]:
    """Return the likes of `as_strided`, and the reshapes that a write may or may not go through."""
    used = {node.op for node in nodes}
    raw = {op for op in used if facts(op).strides is Strides.VALUES and op != "gap"}
    raw = {op for op in raw if not ops.foreign(op)}
    found = {index for index in sequence if nodes[index].op in raw} if raw else set()
    copying = set(filter(may_copy, used)) if memory.writes else ()
    if copying and (
        written := [i for i in sequence if nodes[i].op in copying and memory.written_after(i)]
    ):
        reads = Counter(ref.index for i in sequence for ref in ops.value_refs(nodes[i]))
        found.update(index for index in written if _has_another_reader(nodes, index, reads))
    return found


def _has_another_reader(nodes: Sequence[Node], view: int, reads: Counter[int]) -> bool:
    while (sources := ops.aliased(nodes[view])) and type(sources[0]) is Ref:
        if reads[view := sources[0].index] > 1:
            return True
    return False
