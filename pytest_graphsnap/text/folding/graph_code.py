"""Writes a recording's graphs as Python functions."""

from __future__ import annotations

from ...graph.model import Graph, Origin
from ...graph.snapshot import Recording
from ...graph.syntax import quote
from ...graph.types import type_text
from ..annotation import annotation_text
from .blocks import blocks_of
from .emit import WIDTH, Emitter
from .naming import block_names


def graph_code(recording: Recording) -> str:
    """Return `forward`, `joint` if there is a joint graph, and the blocks that each calls."""
    functions = _functions(recording.forward, "forward", "block")
    if recording.joint:
        functions += _functions(recording.joint, "joint", "aten")
    return "\n\n\n".join(functions)


def _functions(graph: Graph, root: str, suffix: str) -> list[str]:
    *blocks, own = blocks_of(graph)
    arguments = [argument.name.lstrip("*") for argument in graph.arguments]
    taken = {*arguments, *(name for b in blocks for name in (*b.parameters, *b.numbers))}
    names = block_names(graph, [block.bodies for block in blocks], suffix, taken)
    functions = {}
    for name, block in zip(names, blocks):
        parameters = ["self", *block.parameters]
        if block.numbers:
            parameters += ["*", *block.numbers]
        suite = Emitter(block, block.parameters, names).suite()
        functions[name] = f"def {name}({', '.join(parameters)}):{suite}"
    wrapper = "gradients(self, {})" if root == "joint" else "{}"
    suite = Emitter(own, arguments, names).own_suite(graph.nodes[-1].args[0], wrapper)
    if graph.state or "self" in suite:
        passed = {p.partition(".")[0] for p, e in graph.state.items() if e.origin is Origin.PASSED}
        models = "".join(f", {name}={name}" for name in arguments if name in passed)
        suite = f"\n    self = Tree(self{models}){suite}"
    decorator = "@torch.no_grad()\n" if root == "joint" else ""
    first = decorator + _signature(graph, root) + suite
    return [first, *(functions[name] for name in sorted(functions))]


def _signature(graph: Graph, name: str) -> str:
    whole = {n.args[0]: n for n in graph.nodes if n.op == "input" and len(n.args) == 1}
    parts = ["self"]
    for argument in graph.arguments:
        if argument.keyword and "*" not in parts and not argument.name.startswith("**"):
            parts.append("*")
        annotation = argument.plain and f"= {argument.plain}"
        if node := whole.get(argument.name):
            annotation = annotation_text(type_text(node.type), node.tags, "")
        parts.append(f"{argument.name}: {quote(annotation)}" if annotation else argument.name)
    line = f"def {name}({', '.join(parts)}):"
    return line if len(line) <= WIDTH else f"def {name}(\n    " + ",\n    ".join(parts) + ",\n):"
