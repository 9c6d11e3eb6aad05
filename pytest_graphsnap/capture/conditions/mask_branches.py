"""Sends a run down the side of a branch that none of the masks which were tried leads to."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...graph.model import Graph
from ...graph.node import Source
from ...graph.syntax import input_text
from ...graph.traversal import descendants
from ...graph.types import tensors_in
from ...graph.values import State
from ..pytorch.frames import user_line
from .model_modes import NotSettable

#: A line that is flipped more often than this is taken for a loop that would never end.
_MOST_FLIPS = 1024


def one_sided(first: Graph, others: Iterable[Graph], masks: Collection[str]) -> dict[Source, bool]:
    """Return the lines that branch on these inputs, and that go one way in all of the graphs."""
    taken: dict[Source | None, set[bool]] = defaultdict(set)
    for node in (node for graph in (first, *others) for node in graph.nodes):
        if node.op == "branch":
            taken[node.source].add(bool(node.args[1]))
    lines = (first.nodes[index].source for index in _decided_by(first, masks)) if taken else ()
    return {line: taken[line].copy().pop() for line in lines if line and len(taken[line]) == 1}


def _decided_by(graph: Graph, masks: Collection[str]) -> list[int]:
    """Return the branches that depend on a mask, and on no weight and no other float input."""
    given, valued = [], []
    for index, node in enumerate(graph.nodes):
        held = (graph.state.get(one.path) for one in node.operands if type(one) is State)
        if node.op == "input" and input_text(node.args[0], node.args[1:]) in masks:
            given.append(index)
        elif any(entry and entry.kind == "param" for entry in held) or (
            node.op == "input" and any(tensor.floating for tensor in tensors_in(node.type))
        ):
            valued.append(index)
    found = descendants(graph.nodes, given, True) - descendants(graph.nodes, valued, True)
    return [index for index in sorted(found) if graph.nodes[index].op == "branch"]


class BranchFlipper(TorchFunctionMode):
    """Gives the other answer where one of these lines asks for a tensor's truth.

    It is entered before the session, so the answer that the session records is the flipped one.
    """

    def __init__(self, usual: Mapping[Source, bool]) -> None:
        super().__init__()
        self._usual, self.flips = usual, Counter[Source]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        asks = func in (torch.Tensor.__bool__, torch.Tensor.item)
        if not (asks and (line := user_line()) and self._usual.get(line, ...) is result):
            return result
        self.flips[line] += 1
        if self.flips[line] > _MOST_FLIPS:
            raise NotSettable("the branch is a loop")
        return not result
