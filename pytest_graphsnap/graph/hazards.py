"""The in-place writes that autograd or overlapping memory tells from an out-of-place call."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from . import ops
from .facts import Aliases, facts
from .memory import Memory
from .node import Node
from .tags import Flag
from .types import tensors_in
from .values import Operand, Ref

#: Which of a call's separate results a value is, such as the indices of a sort; () if not known.
Part = tuple[int, ...]


def overwriting_saved(nodes: Sequence[Node], memory: Memory) -> dict[int, list[int]]:
    """Return the writes that may make `backward` raise, and the nodes that saved their targets."""
    found: dict[int, list[int]] = {}
    savers: dict[Hashable, list[tuple[int, Part]]] = {}
    for index, node in enumerate(nodes if memory.writes else ()):
        tensors = tensors_in(node.type)
        recorded = not tensors or any(tensor.differentiable for tensor in tensors)
        operands, result = ops.saved(node) if recorded else ([], False)
        for operand in operands:
            savers.setdefault(memory.storage(operand), []).append((index, _part(nodes, operand)))
        for target in memory.writes.get(index, ()):
            part, waiting = _part(nodes, target), savers.get(memory.storage(target), [])
            if hit := [saver for saver, its in waiting if not (part and its) or part == its]:
                found.setdefault(index, []).extend(hit)
                waiting[:] = [pair for pair in waiting if pair[1] and part and pair[1] != part]
        if result:
            savers.setdefault(memory.storage(Ref(index)), []).append((index, ()))
    return found


def _part(nodes: Sequence[Node], value: Operand) -> Part:
    if isinstance(value, Ref) and value.item and not ops.aliased(nodes[value.index]):
        return value.item
    return ()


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
