"""The nodes of one side as lines of code that a reader can find in the model."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from ..diff.match.side import Side
from ..graph.names import path_stem
from ..graph.paths import is_index, last_part, lineage, relative, within, without_indices
from ..graph.syntax import fill, item_text, state_text, template
from ..graph.values import Operand, Ref, State

_LONGEST = 200
_REACH = 64


def shorten(text: str, most: int = _LONGEST) -> str:
    return text if len(text) <= most else f"{text[: most - 40]} ... {text[-35:]}"


class Lines:
    def __init__(self, side: Side) -> None:
        self.nodes = side.nodes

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

    def origin(self, start: Operand) -> str:
        """Name the nearest thing upstream with a name of its own: a module, an input, a tensor."""
        operand, home = start, self.nodes[start.index].module if isinstance(start, Ref) else ""
        for _ in range(_REACH):
            if isinstance(operand, State):
                return operand.path
            node = self.nodes[operand.index]
            if node.module != home or not node.operands:
                return node.module or node.name
            operand = node.operands[0]
        return self.operand_text(start, "")

    def returned(self) -> str:
        node = next(node for node in reversed(self.nodes) if node.op == "return")
        return fill(template(node), (self.operand_text(o, "") for o in node.operands))[7:-1]
