"""Tells a memo, which every call would compute alike, from a value that depends on the call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from ...graph import ops
from ...graph.memory import Memory
from ...graph.model import Entry
from ...graph.node import Node
from ...graph.values import Operand, Ref, State


def varying(
    nodes: Sequence[Node], state: Mapping[str, Entry], replaced: Iterable[str]
) -> Callable[[Operand], bool]:
    """Return a test for depending on an input, a draw, a gap, or state that the call changes."""
    memory = Memory(nodes, state, range(len(nodes)))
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
