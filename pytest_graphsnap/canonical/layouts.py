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
from ..graph.traversal import producers, reachable, used
from ..graph.values import Ref


def may_copy(op: str) -> bool:
    """Whether an operation gives a view or a copy, depending on its operand's strides."""
    return facts(op).regroups or op == "Tensor.contiguous"


def order_sensitive(nodes: Sequence[Node], sequence: Sequence[int], memory: Memory) -> set[int]:
    """Return the nodes whose result may not be contiguous, and whose strides affect a value."""
    if not (readers := _stride_readers(nodes, sequence, memory)):
        return set()

    def sources_of_strides(index: int) -> list[int]:
        return [] if ops.is_contiguous(nodes[index]) else producers(nodes[index])

    read = set(reachable(used(nodes[index] for index in readers), sources_of_strides))
    reordered: set[int] = set()
    for index in sequence:
        node = nodes[index]
        inherits = not reordered.isdisjoint(producers(node))
        if not ops.is_contiguous(node) and (inherits or not _keeps_axes(node)):
            reordered.add(index)
    return read & reordered


def _keeps_axes(node: Node) -> bool:
    """Whether its result is known to be contiguous if its operands are. An RNN's may not be."""
    known = facts(node.op)
    # None of these kinds reorders axes. A twin is a function with an in-place form, as `add` is.
    kept = known.commutes or known.twin or known.regroups or known.dropout or known.factory
    return (kept or known.keeps_layout) and "memory_format" not in node.kwargs


def _reads_strides(op: str) -> bool:
    """Whether it is known to give other values for other strides, as `as_strided` does.

    A gap or a custom operator might too. But each would pin the order of every sum before it.
    """
    return facts(op).strides is Strides.VALUES and op != "gap" and not ops.foreign(op)


def _stride_readers(nodes: Sequence[Node], sequence: Sequence[int], memory: Memory) -> set[int]:
    """Return the nodes that depend on strides: `as_strided`, and reshapes that are written to."""
    raw = set(filter(_reads_strides, {node.op for node in nodes}))
    found = {index for index in sequence if nodes[index].op in raw} if raw else set()
    if not memory.writes:
        return found
    if written := [i for i in sequence if may_copy(nodes[i].op) and memory.written_after(i)]:
        reads = Counter(source for i in sequence for source in producers(nodes[i]))
        found.update(index for index in written if _has_another_reader(nodes, index, reads))
    return found


def _has_another_reader(nodes: Sequence[Node], view: int, reads: Counter[int]) -> bool:
    """Whether any tensor in the chain of views behind `view` is read more than once."""
    while (sources := ops.aliased(nodes[view])) and type(sources[0]) is Ref:
        if reads[view := sources[0].index] > 1:
            return True
    return False
