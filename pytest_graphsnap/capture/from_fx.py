"""Reads a GraphModule or an ExportedProgram without running it."""

from __future__ import annotations

import inspect
import operator
import re
from dataclasses import replace
from typing import Any

import torch
from torch import fx, nn

from ..canonical.form import canonicalize
from ..errors import CaptureError
from ..graph import ops
from ..graph.model import Argument, Graph
from ..graph.modes import NO_GRAD, Autocast, Modes
from ..graph.names import RESERVED, Namer, identifier, is_safe
from ..graph.node import Node, Source
from ..graph.paths import join, with_parents
from ..graph.tags import Flag
from ..graph.types import TensorType, Type
from ..graph.values import Ref, State, Value, keyed
from ..text.write import flat_code
from .model import checkpoint
from .model.export_ranges import accepted_sizes
from .model.given_data import GivenData
from .model.holdings import Holdings
from .model.interface import Interface
from .model.storage import note_storage
from .pytorch.functions import Kind, identify
from .pytorch.tensor_types import result_type
from .tape import operation
from .tape.buffer_values import note_buffer_values
from .tape.call_grouper import CallGrouper
from .tape.output_structure import encode_output
from .tape.position import Position
from .tape.tape import Tape, Unnameable

#: Tracing stores the code's own constants as buffers with these names.
_CONSTANT = re.compile(r"(^|\.)(_tensor_constant|lifted_tensor_)\d+$")
_PYTHON = {getattr: "getattr", len: "len", int: "int", float: "float", round: "round"}
_SIZES = ops.words("size dim numel shape ndim len item")


def from_fx(
    module: fx.GraphModule, split_bias: bool = False, shipped: checkpoint.Shipped | None = None
) -> Graph:
    reader = _Reader(module)
    namer, arguments, values = Namer(RESERVED), [], []
    for node in module.graph.find_nodes(op="placeholder"):
        name = str(node.target).lstrip("*")
        arguments.append(Argument(namer(name if is_safe(name) else identifier(name) + "_")))
        values.append(reader.add("input", (arguments[-1].name,), {}, _type_of(node)))
    result = reader.inline(module, module.graph, "", values)
    output = encode_output(module.graph.process_outputs(result), reader)
    grouper = CallGrouper(with_parents(node.module for node in reader.nodes))
    nodes = [replace(node, calls=grouper.calls(node)) for node in reader.nodes]
    nodes += [*accepted_sizes(module), Node("return", (output,), {})]
    if shipped or checkpoint.may_differ(reader.holdings):
        checkpoint.note(reader.holdings, module, shipped)
    note_buffer_values(reader)
    note_storage(reader.holdings)
    state = reader.holdings.state
    return canonicalize(Graph(tuple(nodes), tuple(arguments), state), split_bias)


def _type_of(node: fx.Node) -> Type:
    for key in ("val", "example_value"):
        if node.meta.get(key) is not None:
            return result_type(node.meta[key])
    if hasattr(meta := node.meta.get("tensor_meta"), "dtype"):
        shape = tuple(size if type(size) is int else None for size in meta.shape)  # type: ignore[union-attr]
        return TensorType(str(meta.dtype).removeprefix("torch."), shape)  # type: ignore[union-attr]
    return "any"


class _NoLeafTracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return False


class _Reader(Tape):
    """Copies an fx graph onto a tape. Each fx value is an empty tensor, bound as in a real run."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(Holdings(module), Position())
        self.given = GivenData(Interface(module, (), {}), self.holdings)
        state = self.holdings.state
        state.update({p: replace(e, kind="const") for p, e in state.items() if _CONSTANT.search(p)})
        self._modes: Modes = ()
        self._source: Source | None = None
        #: The nodes that give Python numbers or shapes, for which `a + b` is not torch.add.
        self._numbers: set[Any] = set()

    def modes(self) -> Modes:
        return self._modes

    def source(self) -> Source | None:
        return self._source

    def add(self, *args: Any, **kwargs: Any) -> Any:
        ref = super().add(*args, **kwargs)
        return self._stand_in(ref, self.nodes[-1].type)

    def _stand_in(self, ref: Ref, result: Type) -> Any:
        if isinstance(result, tuple):
            parts = enumerate(result)
            return [self._stand_in(Ref(ref.index, (*ref.item, at)), part) for at, part in parts]
        stand_in = torch.empty(0, device="meta")
        self.bind(stand_in, ref)
        return stand_in

    def inline(self, owner: nn.Module, graph: fx.Graph, path: str, inputs: list[Any]) -> Any:
        """Record `graph` as the module at `path` called on `inputs`, and return its output."""
        values: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs))
        home = self.position.module
        for node in graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            stack = list(node.meta.get("nn_module_stack", {}).values())
            inner = re.sub(r"^L\['\w+'\]\.?", "", stack[-1][0]) if stack else ""
            self.position.module = join(path, inner) if inner else home
            frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
            own = [(file, int(line)) for file, line in frames if "/torch/" not in file]
            self._source = own[-1] if own else self._source
            if node.op == "output":
                self.position.module = home
                return args[0]
            if node.op == "get_attr":
                values[node] = self._attribute(owner, path, str(node.target))
            elif node.op == "call_module":
                values[node] = self._module(owner, path, node, args, dict(kwargs))
            elif node.op != "placeholder":
                values[node] = self._call(node, list(args), dict(kwargs))
        raise CaptureError("the GraphModule has no output node. Add one, and call recompile().")

    def _attribute(self, owner: nn.Module, path: str, target: str) -> Any:
        value = operator.attrgetter(target)(owner)
        if isinstance(value, torch.Tensor) and id(value) not in self.holdings.held:
            self.holdings.hold(value, join(path, target))
        return (value, join(path, target)) if isinstance(value, fx.GraphModule) else value

    def _module(self, owner: nn.Module, path: str, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Record a `call_module` node: inline the module, or add "opaque" if it is untraceable."""
        child, path = owner.get_submodule(str(node.target)), join(path, str(node.target))
        if node.target == "_guards_fn":  # torch.export's checks of the input shapes.
            return None
        self.position.module = path
        try:
            graph = (
                child.graph if isinstance(child, fx.GraphModule) else _NoLeafTracer().trace(child)
            )
            bound = inspect.signature(child.forward).bind(*args, **kwargs)
        except Exception:  # Its forward branches on its input, as batch norm's does.
            self._keep_parts(child)
            named = {key: self.encode(value) for key, value in kwargs.items()}
            given = (State(path), self._settings(child), *self.encode(args))
            return self.add("opaque", given, named, _type_of(node))
        bound.apply_defaults()
        result = self.inline(child, graph, path, list(bound.arguments.values()))
        ref = self.known(result) if isinstance(result, torch.Tensor) else None
        if isinstance(ref, Ref) and self.nodes[ref.index].type == "any":
            self.nodes[ref.index] = replace(self.nodes[ref.index], type=_type_of(node))
        return result

    def _settings(self, module: nn.Module) -> Value:
        """Return a module's class and its public numbers, strings and tuples."""
        public = sorted((k, v) for k, v in vars(module).items() if not k.startswith("_"))
        plain = ((k, self.encode(v)) for k, v in public if isinstance(v, int | float | str | tuple))
        return keyed("dict", [("is", type(module).__name__), *plain])

    def _keep_parts(self, module: nn.Module) -> None:
        """Keep the submodules' settings, and the names of functions such as an activation.

        They are memos, so that a file without them still passes.
        """
        for path, part in module.named_modules():
            found = {path: self._settings(part)} if path else {}
            for key, value in vars(part).items():
                if inspect.isroutine(value):
                    found[join(path, key)] = value.__name__
            for name, setting in found.items():
                self.add("keep", (f"setting of {name}", setting), {}, None, (Flag.MEMO,))

    def _call(self, node: fx.Node, args: list[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        result = _type_of(node)
        name = target if isinstance(target, str) else getattr(target, "__name__", "")
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            return self._region(name, args)
        if name.startswith(("_assert_tensor_metadata", "sym_constrain_range")):
            return None
        args = [self._subgraph(*arg) if _is_subgraph(arg) else arg for arg in args]
        numeric = self._numbers.issuperset(node.all_input_nodes)
        if self._gives_a_size(node, args[1] if target is getattr else name):
            self._numbers.add(node)
        python = getattr(target, "__module__", "") in ("_operator", "math", "builtins")
        if isinstance(target, str):
            target = getattr(torch.Tensor, name, None)
        elif (
            python
            and target not in _PYTHON
            and not numeric
            and result not in ("int", "float", "bool")
        ):
            return self._operator(node, name, args, kwargs)
        return self._operation(node, target, name, python, args, kwargs)

    def _gives_a_size(self, node: fx.Node, name: str) -> bool:
        """Return whether a node asks a tensor for a size, or computes with sizes alone."""
        sources = node.all_input_nodes
        is_arithmetic = not isinstance(node.target, str) and name in vars(operator)
        return name in _SIZES or (
            is_arithmetic and bool(sources) and self._numbers.issuperset(sources)
        )

    def _operator(self, node: fx.Node, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Record a Python operator on a tensor as the method that it calls, such as `__rmul__`."""
        reflected = not isinstance(args[0], torch.Tensor) or node.args[0] in self._numbers
        prefix = "__r" if reflected else "__"
        method = getattr(torch.Tensor, f"{prefix}{name.rstrip('_')}__", None)
        if not method or (reflected and len(args) != 2):
            return self._operation(node, node.target, name, True, args, kwargs)
        return self._operation(node, method, name, False, args[::-1] if reflected else args, kwargs)

    def _operation(
        self, node: fx.Node, target: Any, name: str, python: bool, args: Any, kwargs: Any
    ) -> Any:
        """Record a call, or a gap if a file cannot name it. With `python`, it is not torch's."""
        function = None if python or target is None else identify(target)
        try:
            if function and function.kind is Kind.OPERATION:
                call = operation.prepare(self, function, args, kwargs)
                void = call.op == "setitem" or name.startswith("_assert")
                tags = (*call.tags, Flag.EFFECT) if void and call.op != "setitem" else call.tags
                return self.add(
                    call.op, call.args, call.kwargs, None if void else _type_of(node), tags
                )
            named = {key: self.encode(value) for key, value in kwargs.items()}
            if python:
                op = _PYTHON.get(target) or f"{target.__module__.lstrip('_')}.{name}"
            else:
                op = (
                    f"Tensor.{name}"
                    if node.op == "call_method"
                    else (function and function.op) or ""
                )
            if op.partition(".")[0] in ("Tensor", "torch", "operator", "math", *_PYTHON.values()):
                return self.add(op, self.encode(args), named, _type_of(node))
            given = (*self.encode(args), *named.values())
        except Unnameable:
            given = tuple(
                self.operand(a) for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)
            )
        reason = f"the graph calls `{name}`, which a snapshot cannot look into"
        return self.add("gap", (reason, *given), {}, _type_of(node))

    def _region(self, name: str, args: list[Any]) -> Any:
        """Inline the subgraph of an exported `no_grad` or `autocast` block, under that mode."""
        at = next(at for at, arg in enumerate(args) if _is_subgraph(arg))
        outer = self._modes
        if name == "wrap_with_autocast":
            kept = [mode for mode in outer if mode == NO_GRAD]
            dtype = str(args[1] or torch.get_autocast_dtype(args[0])).removeprefix("torch.")
            self._modes = (Autocast(dtype), *kept) if args[2] else tuple(kept)
        else:
            others = tuple(mode for mode in outer if mode != NO_GRAD)
            self._modes = others if args[0] else (*others, NO_GRAD)
        result = self.inline(args[at][0], args[at][0].graph, "", args[at + 1 :])
        self._modes = outer
        return result

    def _subgraph(self, module: fx.GraphModule, path: str) -> Any:
        return self.add("subgraph", (State(path), tuple(flat_code(from_fx(module)))), {}, "any")


def _is_subgraph(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], fx.GraphModule)
