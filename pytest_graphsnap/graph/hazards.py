"""The writes that differ from their out-of-place twins although nothing reads what they replace."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from . import ops
from .facts import Aliases, facts
from .memory import Memory
from .node import Node
from .tags import Flag
from .values import Ref


def overwriting_saved(nodes: Sequence[Node], memory: Memory) -> dict[int, list[int]]:
    """Return the writes that may make `backward` raise, and the nodes that saved their targets."""
    found: dict[int, list[int]] = {}
    savers: dict[Hashable, list[int]] = {}
    for index, node in enumerate(nodes if memory.writes else ()):
        operands, result = ops.saved(node)
        for operand in operands:
            savers.setdefault(memory.storage(operand), []).append(index)
        for target in map(memory.storage, memory.writes.get(index, ())):
            if target in savers:
                found.setdefault(index, []).extend(savers[target])
                savers[target] = []
        if result:
            savers.setdefault(memory.storage(Ref(index)), []).append(index)
    return found


def on_awkward_targets(nodes: Sequence[Node], memory: Memory) -> set[int]:
    """Return the writes that may hit one element twice, or that autograd may refuse.

    It refuses a write to a leaf, and to one of several views that a call returned.
    """
    found: set[int] = set()
    awkward: set[Hashable] = set()
    for index, node in enumerate(nodes if memory.writes else ()):
        if any(memory.storage(target) in awkward for target in memory.writes.get(index, ())):
            found.add(index)
        known = facts(node.op)
        several = type(node.type) is tuple and known.aliases is not Aliases.NONE
        asked = node.op == "Tensor.requires_grad_" or "requires_grad" in node.kwargs
        if known.overlaps or several or asked or Flag.REQUIRES_GRAD in node.tags:
            awkward.add(memory.storage(Ref(index)))
    return found
