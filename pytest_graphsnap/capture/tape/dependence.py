"""Tells the values that the code alone defines from those that come from inputs or weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from ...graph import ops
from ...graph.facts import facts
from ...graph.memory import Memory
from ...graph.node import Node
from ...graph.values import Operand, Ref, State
from .node_list import NodeList


def depending(
    tape: NodeList,
    kinds: tuple[str, ...] = ("param",),
    is_source: Callable[[int, Node], bool] = lambda *_: False,
) -> Callable[[Operand], bool]:
    """Return a test for depending on an input, on state of these `kinds`, or on a source node."""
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


def varying(tape: NodeList, replaced: Iterable[str]) -> Callable[[Operand], bool]:
    """Return a test for depending on an input, a draw, a gap, or state that the call changes."""
    nodes = tape.nodes
    memory = Memory(nodes, tape.holdings.state, range(len(nodes)))
    changed = {State(path) for path in replaced}
    storages: set[Hashable] = set()

    def varies(operand: Operand) -> bool:
        if type(operand) is State:
            return operand in changed or memory.mutated(operand)
        return memory.storage(operand) in storages

    for index, node in enumerate(nodes):
        if node.op in ("input", "gap") or ops.ordered(node) or any(map(varies, node.operands)):
            storages.update(map(memory.storage, (Ref(index), *memory.writes.get(index, ()))))
    return varies
