"""One of the two graphs in a comparison, with what matching and reporting ask of its nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property

from ..graph import ops
from ..graph.modes import BACKWARD, ROLES, Modes
from ..graph.names import path_stem
from ..graph.node import Node
from ..graph.paths import is_index, last_part, lineage, relative, within, without_indices
from ..graph.syntax import fill, item_text, state_text, template
from ..graph.values import Operand, Ref, State
from .inert import Relaxed

_LONGEST = 200


def call_key(node: Node) -> str:
    """Return a node's call without its operands."""
    if node.op in ("branch", "expect"):
        return "check"  # Its outcome depends on values.
    return template(node)


def role_of(node: Node) -> Modes:
    """Return the modes that say who ran a node of a joint graph."""
    return tuple([m for m in node.modes if m == BACKWARD or m in ROLES]) if node.modes else ()


def shorten(text: str, most: int = _LONGEST) -> str:
    return text if len(text) <= most else f"{text[: most - 40]} ... {text[-35:]}"


class Side:
    def __init__(
        self, draft: Relaxed, place: Callable[[str], str], state_key: Callable[[str], str]
    ) -> None:
        self.draft, self.state_key = draft, state_key
        self.nodes, self.sequence = draft.nodes, draft.sequence
        places = {module: place(module) for module in {node.module for node in self.nodes}}
        #: Each node's module, by its path in the new graph.
        self.places = [places[node.module] for node in self.nodes]
        #: With the keywords sorted, so that their order does not count.
        self.calls: dict[int, str] = {}
        self.operands: dict[int, list[Operand]] = {}
        #: All that a node says by itself; and the part of that which survives an edit.
        self.keys: dict[int, Hashable] = {}
        self.kinds: dict[int, Hashable] = {}
        for index in self.sequence:
            node = self.nodes[index]
            if len(node.kwargs) > 1 and list(node.kwargs) != sorted(node.kwargs):
                ordered = node.calling(node.op, *node.args, **dict(sorted(node.kwargs.items())))
            else:
                ordered = node
            self.calls[index] = call = call_key(ordered)
            self.operands[index] = ordered.operands
            role = role_of(node)
            held = [state_key(o.path) for o in ordered.operands if type(o) is State]
            self.keys[index] = (call, role, *(sorted(held) if ops.commutes(node) else held))
            self.kinds[index] = ("check" if call == "check" else node.op, role)

    def feeding(self, roots: list[int]) -> set[int]:
        """Return the nodes that these depend on, themselves included."""
        found, sees = set(roots), self.sees
        for index in reversed(self.sequence):
            if index in found:
                found.update([o.index for o in self.operands[index] if type(o) is Ref])
                found.update(sees.get(index, ()))
        return found

    @cached_property
    def sees(self) -> dict[int, list[int]]:
        return self.draft.memory.dependencies()[0]

    @cached_property
    def checks(self) -> list[int]:
        return [index for index in self.sequence if self.nodes[index].op in ops.CHECKS]

    @cached_property
    def effects(self) -> list[int]:
        """The nodes that matter for their own sake: outputs, draws, collectives, outside writes."""
        memory = self.draft.memory
        outside = memory.outside() if memory.writes else set()
        return [
            index
            for index in self.sequence
            if self.nodes[index].op in ("return", "keep", "gradient")
            or ops.ordered(self.nodes[index])
            or any(memory.storage(target) in outside for target in memory.writes.get(index, ()))
        ]

    @cached_property
    def only_checked(self) -> set[int]:
        """The checks, and the nodes that feed nothing else."""
        return self.feeding(self.checks) - self.feeding(self.effects) if self.checks else set()

    @cached_property
    def progress(self) -> dict[int, float]:
        return {index: at / len(self.sequence) for at, index in enumerate(self.sequence)}

    # For reports.

    @cached_property
    def _calls_in(self) -> dict[str, set[str]]:
        """The operations of each module that the file writes inline."""
        found: dict[str, set[str]] = defaultdict(set)
        for node in self.nodes:
            if node.module != (node.calls[-1][0] if node.calls else ""):
                found[node.module].add(node.op)
        return found

    def variable(self, index: int, reader: str) -> str:
        node = self.nodes[index]
        if not node.module or node.op == "input":
            return node.local_name
        if self._calls_in[node.module] == {node.op}:
            return path_stem(node.module)  # The module does only this.
        return (
            node.local_name
            if node.module == reader
            else f"{path_stem(node.module)}.{node.local_name}"
        )

    def operand_text(self, operand: Operand, reader: str) -> str:
        if isinstance(operand, Ref):
            return self.variable(operand.index, reader) + item_text(operand.item)
        if within(operand.path, reader):
            return state_text(relative(operand.path, reader))
        return "model" + state_text(operand.path)[4:]

    def line(self, index: int) -> str:
        node = self.nodes[index]
        call = fill(template(node), (self.operand_text(o, node.module) for o in node.operands))
        return shorten(f"{self.variable(index, node.module)} = {call}" if node.type else call)

    def operand_key(self, operand: Operand, reader: str) -> str:
        """Describe an operand in a way that is the same in every layer."""
        layers = [path for path in lineage(reader) if is_index(last_part(path))]
        if isinstance(operand, State):
            return last_part(operand.path)
        node = self.nodes[operand.index]
        inside = within(node.module, layers[-1] if layers else "")
        return without_indices(node.name) + item_text(operand.item) if inside else ""
