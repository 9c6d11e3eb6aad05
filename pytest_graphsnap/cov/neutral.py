"""Finds the settings that hide mistakes: a scale of 1 gives the same result wherever it is put."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..graph import ops
from ..graph.facts import facts
from ..graph.node import Calls, Node, Source
from ..graph.traversal import ancestors
from .reach import Neutral

_VALUES = {
    Neutral.RATE: 0,
    Neutral.SCALE: 1,
    Neutral.WEIGHT: 0,
    Neutral.OFFSET: 0,
    Neutral.EXPONENT: 1,
}
#: What the second operand of each is, if that is a number.
_OPERANDS = {
    "mul": (Neutral.SCALE, Neutral.WEIGHT),
    "div": (Neutral.SCALE,),
    "add": (Neutral.OFFSET,),
    "sub": (Neutral.OFFSET,),
    "pow": (Neutral.EXPONENT,),
}
#: A graph does not show a setting that is a function's default, or that an `if` steps around.
_ATTRIBUTES = {
    Neutral.RATE: re.compile(r"dropout|(^|_)(p|layer)?drop(_|$)"),
    Neutral.SCALE: re.compile(r"(^|_)(scale|scaling|multiplier|temperature)(_factor)?$"),
}


def in_attributes(module: object) -> Iterator[tuple[str, Neutral, bool]]:
    """Yield each attribute that is a setting, its kind, and whether it is neutral."""
    for name, value in vars(module).items():
        meaning = "dropout" if name == "p" and "Drop" in type(module).__name__ else name
        for kind, pattern in _ATTRIBUTES.items() if type(value) in (int, float) else ():
            if pattern.search(meaning):
                yield name, kind, value == _VALUES[kind]


def in_operations(nodes: Iterable[Node]) -> Iterator[tuple[str, Source, Neutral, bool]]:
    """Yield each setting that a line uses: its module, line and kind, and if it is neutral."""
    lines: dict[tuple[Calls, str, Source], list[Node]] = defaultdict(list)
    for node in nodes:
        if node.source:
            lines[node.calls, node.module, node.source].append(node)
    for (_, module, source), alike in lines.items():
        numbers = [found for node in alike for found in _numbers(node)]
        neutral = {kind for kind, value in numbers if value == _VALUES[kind]}
        if Neutral.OFFSET in neutral and any(map(_adds_tensors, alike)):
            neutral.remove(Neutral.OFFSET)  # A sum starts at 0.
        for kind in {kind for kind, _ in numbers}:
            yield module, source, kind, kind in neutral


def results_used(tape: Sequence[Node]) -> dict[Source, bool]:
    """Return whether anything that each line computes leads to the output or to an effect."""
    needed = ancestors(tape, (index for index, node in enumerate(tape) if _has_effect(node)))
    used = {tape[index].source for index in needed}
    return {node.source: node.source in used for node in tape if node.source}


def _has_effect(node: Node) -> bool:
    return node.op in ops.SINKS or node.type is None or ops.ordered(node) or bool(ops.written(node))


def _numbers(node: Node) -> list[tuple[Neutral, float]]:
    found = [(kind, value) for kind in _OPERANDS.get(_name(node), ()) for value in node.args[1:2]]
    if facts(node.op).dropout:
        found.append((Neutral.RATE, node.kwargs.get("p", 0.5)))
    if _name(node) == "scaled_dot_product_attention":
        found.append((Neutral.SCALE, node.kwargs.get("scale")))
    return [(kind, value) for kind, value in found if type(value) in (int, float)]


def _adds_tensors(node: Node) -> bool:
    return _name(node) == "add" and len(node.operands) == 2


def _name(node: Node) -> str:
    return ops.base_name(node.op).removesuffix("_")
