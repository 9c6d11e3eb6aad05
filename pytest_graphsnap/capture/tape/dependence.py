"""Tells the values that the code alone defines from those that come from inputs or weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ...graph.facts import facts
from ...graph.memory import Memory
from ...graph.node import Node
from ...graph.values import Operand, Ref, State
from .node_list import NodeList


def depending(
    tape: NodeList, kinds: tuple[str, ...], is_source: Callable[[int, Node], bool]
) -> Callable[[Operand], bool]:
    """Return a test for depending on the values of such a node, or of state of these kinds."""
    nodes, state = tape.nodes, tape.holdings.state
    memory = Memory(nodes, state, range(len(nodes)))
    storages: set[Hashable] = set()

    def depends(operand: Operand) -> bool:
        if type(operand) is State and operand.path in state and state[operand.path].kind in kinds:
            return True
        return memory.storage(operand) in storages

    for index, node in enumerate(nodes):
        reads = not facts(node.op).shape_only and any(map(depends, node.operands))
        if reads or node.op == "input" or is_source(index, node):
            storages.update(map(memory.storage, (Ref(index), *memory.writes.get(index, ()))))
    return depends
