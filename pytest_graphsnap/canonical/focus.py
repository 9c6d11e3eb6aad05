"""Cuts a graph down to some of its submodules, for `focus=`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..errors import SettingsError, suggest
from ..graph import ops
from ..graph.model import Argument, Graph
from ..graph.names import RESERVED, Namer, identifier
from ..graph.node import Node
from ..graph.paths import matches, natural
from ..graph.values import Make, Operand, Ref, State, keyed
from .form import canonicalize


def check_focus(graph: Graph, globs: Sequence[str]) -> None:
    modules = sorted(graph.modules(), key=lambda path: (path.count("."), natural(path)))
    for glob in globs:
        if not any(matches(path, [glob]) for path in modules):
            raise SettingsError(
                f"focus {glob!r} matches no module that runs an operation or holds a tensor. "
                + suggest(glob, modules)
            )


def focused(graph: Graph, globs: Sequence[str]) -> Graph:
    """What enters the submodules becomes the inputs, and what leaves them the output."""
    check_focus(graph, globs)
    part = _part(graph, globs)
    joint = graph.joint and _part(graph.joint, globs, as_dict=True)
    nodes = (*part.nodes, *(joint.nodes if joint else ()))
    read = {o.path for node in nodes for o in node.operands if isinstance(o, State)}
    state = {p: e for p, e in graph.state.items() if p in read or matches(p, globs)}
    numerics = graph.numerics and replace(
        graph.numerics, samples=tuple(s for s in graph.numerics.samples if matches(s.path, globs))
    )
    return canonicalize(
        replace(
            part, state=state, joint=joint and replace(joint, state=state), numerics=numerics,
            focus=tuple(sorted(set(globs))),
        )
    )  # fmt: skip


def _part(graph: Graph, globs: Sequence[str], as_dict: bool = False) -> Graph:
    chosen = {path: bool(path) and matches(path, globs) for path in {n.module for n in graph.nodes}}
    inside = [chosen[node.module] for node in graph.nodes]
    kept = [index for index, yes in enumerate(inside) if yes]
    by_module = sorted(kept, key=lambda index: natural(graph.nodes[index].module))
    namer = Namer(RESERVED)
    nodes: list[Node] = []
    moved: dict[Ref, Ref] = {}
    for node in (graph.nodes[index] for index in by_module):
        for ref in ops.value_refs(node):
            if not inside[ref.index] and ref not in moved:
                moved[ref] = Ref(len(nodes))
                name = namer(identifier(node.module[-50:]) + "_in")
                nodes.append(Node("input", (name,), {}, graph.type_of(ref) or "any"))
    arguments = tuple(Argument(node.args[0]) for node in nodes)
    position = {index: len(nodes) + at for at, index in enumerate(kept)}

    def swap(operand: Operand) -> Operand:
        if isinstance(operand, State):
            return operand
        return moved.get(operand) or Ref(position[operand.index], operand.item)

    nodes += [graph.nodes[index].rewired(swap) for index in kept]
    outside = (node for node, yes in zip(graph.nodes, inside) if not yes)
    leaving = {ref.index for node in outside for ref in ops.value_refs(node)}
    results = tuple(Ref(position[index]) for index in by_module if index in leaving)
    output = keyed("dict", enumerate(results)) if as_dict else Make("list", results)
    return replace(graph, nodes=(*nodes, Node("return", (output,), {})), arguments=arguments)
