"""Tells the values that the code alone defines from those that come from inputs or weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ...graph import ops
from ...graph.facts import facts
from ...graph.gaps import FILLED_UNSEEN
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


def declare_unseen_fills(tape: NodeList) -> None:
    """Declare each empty tensor that is read though nothing wrote to it: an extension filled it.

    The results before it that nothing else reads may have fed the extension, and so are kept.
    """
    nodes = tape.nodes
    empty = [at for at, node in enumerate(nodes) if facts(node.op).uninitialised and node.shape]
    if not empty:
        return
    memory = Memory(nodes, tape.holdings.state, range(len(nodes)))
    unfilled = {
        memory.storage(Ref(at)): at
        for at in empty
        if 0 not in (nodes[at].shape or ()) and not memory.mutated(Ref(at))
    }
    read = {ref.index for node in nodes for ref in ops.value_refs(node)} if unfilled else set()
    start = 0
    for index, node in enumerate(nodes[:] if unfilled else ()):
        if (
            ops.is_view(node.op)
            or facts(node.op).shape_only
            or node.op in ("escape", "gap", "keep")
        ):
            continue
        if node.kwargs.get("beta") == 0:  # It ignores the tensor that it would add.
            continue
        for ref in ops.value_refs(node):
            if (made := unfilled.pop(memory.storage(ref), None)) is not None:
                unread = [
                    Ref(at) for at in range(start, index) if at not in read and nodes[at].dtype
                ]
                tape.add_beside(made, "escape", FILLED_UNSEEN, Ref(made), *unread)
                start = index
