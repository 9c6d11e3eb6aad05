"""A recorded graph as a module, so that it can be one side of a comparison of live code."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...capture.pytorch import private
from ...graph import ops
from ...graph.model import Graph
from ...graph.node import Node
from ...graph.paths import last_part, lineage, parent_of
from ...graph.values import Ref, State, Value
from ...runtime.calls import arguments_of, call, function_for, resolved
from ...verify.computation import Settings
from ...verify.live.places import Frame
from ...verify.live.trace import RECORDED_PLACE


class StoredModel(nn.Module):
    """Interprets a graph, with all floats in the default dtype. Only listed operations are called.

    It takes a list with a tensor for each input node. It returns what the graph returns, tests and
    keeps, and the inputs and buffers that it writes to.
    """

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor], dropout: bool) -> None:
        """Raises `Refused` for a graph with an operation that may not be run.

        With `dropout`, one that was recorded in eval mode is imitated.
        """
        super().__init__()
        for node in graph.nodes:
            if node.op not in ops.SINKS:
                function_for(node.op)
        homes: dict[str, nn.Module] = {"": self}
        for path, tensor in tensors.items():
            for module in (module for module in lineage(parent_of(path)) if module not in homes):
                homes[module] = nn.Module()
                private.registered(homes[parent_of(module)])[2][last_part(module)] = homes[module]
            parameters, buffers, _, unsaved = private.registered(homes[parent_of(path)])
            (parameters if isinstance(tensor, nn.Parameter) else buffers)[last_part(path)] = tensor
            if graph.state[path].kind == "const":
                unsaved.add(last_part(path))
        settings = Settings(training=dropout)
        # In a function, so that no walk of the module's attributes has to cross the graph.
        self.run: Callable[[list[Tensor]], Any] = lambda inputs: _run(
            graph, tensors, inputs, settings
        )

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.run(inputs)


def _run(
    graph: Graph, tensors: Mapping[str, Tensor], inputs: list[Tensor], settings: Settings
) -> Any:
    paths = {path: at for at, path in enumerate(tensors)}
    values: list[Any] = list(tensors.values())
    given, results, others = iter(inputs), list[Any](), dict[str, list[Any]]()

    def local(operand: Ref | State) -> Value:
        if isinstance(operand, State):
            return Ref(paths[operand.path])
        return Ref(operand.index + len(paths), operand.item)

    for node in graph.nodes:
        operands = [resolved(local(operand), values) for operand in node.operands]
        if node.op == "return":
            results = operands
        elif node.op in ops.SINKS and node.op != "input":
            others.setdefault("kept" if node.op == "keep" else "tested", []).extend(operands)
        if node.op in ops.SINKS:
            values.append(next(given) if node.op == "input" else None)
        else:
            values.append(_step(node, node.rewired(local), values, settings))
    for node in graph.nodes:
        for operand in ops.written(node):
            if isinstance(operand, State) and graph.state[operand.path].fixed:
                others.setdefault("written", []).append(tensors[operand.path])
    written = [tensor for tensor in inputs if private.version(tensor)]
    extra = {**others, "inputs": written} if written else others
    return (*results, extra) if extra or len(results) != 1 else results[0]


def _step(node: Node, local: Node, values: list[Any], settings: Settings) -> Any:
    stack = (Frame(*node.source, ""),) if node.source else ()
    token = RECORDED_PLACE.set((node.module, stack))
    try:
        args, kwargs = arguments_of(local, values, torch.get_default_dtype())
        return call(node, function_for(node.op), args, kwargs, settings)
    finally:
        RECORDED_PLACE.reset(token)
