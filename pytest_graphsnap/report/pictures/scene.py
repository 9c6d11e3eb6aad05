"""What a picture shows, before it is DOT: boxes in nested frames, and arrows."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ...graph.model import Graph
from ...graph.modes import BACKWARD
from ...graph.names import path_stem
from ...graph.node import Node
from ...graph.ops import GAPS, value_refs
from ...graph.paths import lineage, relative, within
from ...graph.syntax import fill, item_text, template
from ...graph.types import type_text
from ...graph.values import Operand, Ref
from ...text.folding.lines import mode_text


@dataclass(frozen=True)
class Box:
    lines: tuple[str, ...]
    #: A key of `dot.BOXES`.
    style: str
    #: The titles of the frames around it, outermost first.
    frames: tuple[str, ...] = ()


@dataclass(frozen=True)
class Arrow:
    tail: str
    head: str
    label: str
    #: A key of `dot.ARROWS`.
    style: str = "value"


@dataclass
class Scene:
    boxes: dict[str, Box] = field(default_factory=dict)
    arrows: list[Arrow] = field(default_factory=list)
    #: What is left out, and what the styles mean.
    caption: list[str] = field(default_factory=list)


def call_of(graph: Graph, node: Node) -> str:
    """Return a node's call, with its operands named as seen from its module."""

    def short(index: int) -> str:
        source = graph.nodes[index]
        return source.local_name if within(node.module, source.module) else path_stem(source.module)

    names = {o.index: short(o.index) for o in node.operands if isinstance(o, Ref)}
    bearers = Counter(names.values())

    def text(operand: Operand) -> str:
        if not isinstance(operand, Ref):
            near = within(operand.path, node.module)
            return relative(operand.path, node.module) if near else operand.path
        name = names[operand.index]
        whole = graph.nodes[operand.index].name
        return (name if bearers[name] == 1 else whole) + item_text(operand.item)

    call = fill(template(node), map(text, node.operands))
    return f"return {call[7:-1]}" if node.op == "return" else call.removeprefix("torch.ops.")


def box_of(graph: Graph, node: Node) -> Box:
    modes = [mode_text(mode) for mode in node.modes if mode != BACKWARD]
    lines = (node.name, call_of(graph, node), *modes)
    frames = tuple(lineage(node.module))
    if node.op in ("input", "return"):
        return Box(lines[1:], "end", frames)
    if node.op in GAPS:
        return Box(("GAP: not covered by the gate", *lines), "gap", frames)
    if node.op == "accumulate":
        return Box(("(+) gradients accumulate", *lines), "accumulate", frames)
    if node.op == "gradient":
        return Box(lines, "gradient", frames)
    return Box(lines, "backward" if BACKWARD in node.modes else "operation", frames)


def reads(graph: Graph, node: Node) -> list[tuple[int, str]]:
    """Return the nodes that feed a node, each with the dtype and shape that it hands over."""
    refs = value_refs(node)
    return list(dict.fromkeys((ref.index, type_text(graph.type_of(ref))) for ref in refs))
