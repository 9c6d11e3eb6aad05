"""Builds a GraphModule from a graph."""

from __future__ import annotations

import builtins
import contextlib
import operator
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import fx, nn

from ..canonical.form import canonicalize
from ..capture.model.holdings import Holdings, roots_of
from ..capture.pytorch.functions import resolve
from ..errors import CaptureError
from ..graph.model import Graph, Origin
from ..graph.modes import KERNEL, Autocast, Modes, autocast_in
from ..graph.names import Namer, identifier
from ..graph.node import Node
from ..graph.paths import is_index, last_part, lineage
from ..graph.syntax import is_attribute
from ..graph.traversal import without_kernels
from ..graph.values import KEYED, Make, Ref, State, Sym, Value, pairs_of
from ..text import helpers

_BUILTIN = {"getitem": operator.getitem, "setitem": operator.setitem}
_OWN_NAMES = frozenset([*dir(fx.GraphModule), *dir(nn.Module()), "graph", "code", "meta"])


@cache
def _helpers() -> dict[str, Any]:
    """Return the helpers of a snapshot file. Their source is ours, and never a snapshot's."""
    namespace = {"torch": torch, "contextlib": contextlib, "__name__": __name__}
    exec("\n\n".join(helpers.sources().values()), namespace)
    return namespace


def __getattr__(name: str) -> Any:
    """Lets pickle find the helpers that a GraphModule calls."""
    if name not in helpers.sources():
        raise AttributeError(name)
    return _helpers()[name]


def enter_modes(autocast: torch.dtype | None, no_grad: bool) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    if autocast:
        stack.enter_context(_helpers()["autocast"](autocast))
    if no_grad:
        stack.enter_context(torch.no_grad())
    return stack


def exit_modes(stack: contextlib.ExitStack) -> None:
    stack.close()


def _call_module(module: nn.Module, _settings: Any, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def tensor_in(argument: Any, path: str) -> Any:
    """Find a tensor of a model that is passed as an argument."""
    found = _helpers()["Tree"](argument)
    for part in path.split("."):
        found = found[int(part) if is_index(part) else part]
    return found


def to_fx(graph: Graph, model: Any) -> fx.GraphModule:
    if any(KERNEL in node.modes for node in graph.nodes):
        graph = canonicalize(replace(graph, nodes=without_kernels(graph.nodes)))
    return _Builder(graph, model.module() if hasattr(model, "graph_signature") else model).build()


class _Builder:
    def __init__(self, graph: Graph, model: Any) -> None:
        self._source, self._graph, self._root = graph, fx.Graph(), nn.Module()
        roots = roots_of(model)
        self._tree = _helpers()["Tree"](roots.get("", roots))
        holdings = Holdings(model)
        self._classes = {p: type(m) for m, paths in holdings.modules.values() for p in paths}
        self._device = next((t.device for t, _ in holdings.held.values() if t.is_cuda), None)
        self._values: dict[Any, Any] = {}
        self._arguments: dict[str, fx.Node] = {}
        self._safe: dict[str, str] = {"": ""}
        self._namers: dict[str, Namer] = defaultdict(Namer)

    def build(self) -> fx.GraphModule:
        graph = self._graph
        for argument in self._source.arguments:
            self._arguments[argument.name.lstrip("*")] = graph.placeholder(argument.name)
        modes: Modes = ()
        region = None
        for index, node in enumerate(self._source.nodes):
            # A check may raise, and must not leave a mode switched on when it does.
            wanted = () if node.op in ("branch", "expect", "gap") else node.modes
            if wanted != modes:
                if modes:
                    graph.call_function(exit_modes, (region,))
                modes, region = wanted, self._enter(wanted) if wanted else None
            first = len(graph.nodes)
            self._values[Ref(index)] = self._node(node)
            self._describe(node, len(graph.nodes) - first)
        for target in (
            enter_modes,
            exit_modes,
            operator.setitem,
            *map(_helpers().get, ("branch", "expect")),
        ):
            fx.node.has_side_effect(target)  # type: ignore[arg-type]
        return fx.GraphModule(self._root, graph)

    def _enter(self, modes: Modes) -> fx.Node:
        autocast = autocast_in(modes)
        dtype = getattr(torch, autocast.dtype) if autocast else None
        no_grad = not all(isinstance(mode, Autocast) for mode in modes)
        return self._graph.call_function(enter_modes, (dtype, no_grad))

    def _describe(self, node: Node, count: int) -> None:
        """Give the last `count` fx nodes, which were made for `node`, its stack of modules."""
        stack = {path: (path, self._classes.get(path, nn.Module)) for path in lineage(node.module)}
        for made, _ in zip(reversed(self._graph.nodes), range(count)):
            made.meta["nn_module_stack"] = dict(stack)

    def _node(self, node: Node) -> fx.Node:
        graph, op = self._graph, node.op
        if op == "input":
            return self._input(node)
        args = tuple(map(self._value, node.args))
        kwargs = {key: self._value(value) for key, value in node.kwargs.items()}
        if op == "return":
            return graph.create_node("output", "output", args)
        if op == "subgraph":
            return args[0]  # type: ignore[no-any-return]
        name = identifier(node.name)
        if op.startswith("Tensor."):
            if "from" in kwargs:  # Not a name that generated code can spell.
                args = (*args, kwargs.pop("from"))
            return graph.create_node("call_method", op[7:], args, kwargs, name)
        if self._device and op.startswith("torch.") and not node.operands:
            kwargs["device"] = self._device
        if op == "opaque":
            target: Any = _call_module
        else:
            target = resolve(op) if "." in op else _BUILTIN.get(op) or _helpers().get(op)
        return graph.create_node(
            "call_function", target or getattr(builtins, op), args, kwargs, name
        )

    def _input(self, node: Node) -> fx.Node:
        found = self._arguments[node.args[0]]
        for step in node.args[1:]:
            if isinstance(step, Make):
                target = getattr if step.kind == "attr" else _helpers()["nth"]
                found = self._graph.call_function(target, (found, step.items[0]))
            else:
                found = self._graph.call_function(operator.getitem, (found, step))
        return found

    def _value(self, value: Value) -> Any:
        if isinstance(value, Ref | State):
            if value not in self._values:
                self._values[value] = (
                    self._item(value) if isinstance(value, Ref) else self._state(value)
                )
            return self._values[value]
        if isinstance(value, Sym):
            special = {"...": ..., "-torch.inf": -torch.inf}
            return special[value.text] if value.text in special else resolve(value.text)
        if isinstance(value, tuple):
            return tuple(map(self._value, value))
        if not isinstance(value, Make):
            return value
        items = self._value(value.items)
        if value.kind in KEYED:
            pairs = [(self._value(key), self._value(item)) for key, item in pairs_of(value)]
            return items[1::2] if value.kind == "row" else dict(pairs)
        if value.kind in ("list", "slice"):
            return list(items) if value.kind == "list" else slice(*items)
        return self._graph.call_function(_helpers().get(value.kind, complex), items)

    def _item(self, ref: Ref) -> fx.Node:
        whole = self._value(Ref(ref.index, ref.item[:-1]))
        return self._graph.call_function(operator.getitem, (whole, ref.item[-1]))

    def _state(self, state: State) -> fx.Node:
        if (entry := self._source.state.get(state.path)) and entry.origin is Origin.PASSED:
            argument, _, inner = state.path.partition(".")
            return self._graph.call_function(tensor_in, (self._arguments[argument], inner))
        value = self._tree
        try:
            for part in state.path.split("."):
                value = value[int(part) if is_index(part) else part]
        except (AttributeError, LookupError, TypeError):
            raise CaptureError(
                f"the model has no `{state.path}`, which the graph reads. Pass the model that the "
                "graph was captured from."
            ) from None
        value = vars(value)["_Tree__node"] if type(value) is type(self._tree) else value
        *above, name = self._safe_path(state.path).split(".")
        owner = self._root
        for part in above:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
            owner.register_buffer(name, value)
        else:
            setattr(owner, name, value)
        return self._graph.create_node("get_attr", ".".join([*above, name]))

    def _safe_path(self, path: str) -> str:
        """Return a path that fx can write as code: the same one, if its names are ordinary."""
        safe = ""
        for prefix in lineage(path):
            if prefix not in self._safe:
                part = last_part(prefix)
                if not is_index(part) and (not is_attribute(part) or part in _OWN_NAMES):
                    part = identifier(part) + "_"
                self._safe[prefix] = f"{safe}.{self._namers[safe](part)}".lstrip(".")
            safe = self._safe[prefix]
        return safe
