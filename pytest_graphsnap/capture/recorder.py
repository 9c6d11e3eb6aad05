"""Records one run at the level that users write: `F.linear`, not the ATen operations inside it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..graph import ops
from ..graph.values import Ref, Sym, Value
from . import binding, operation, private, sharding, walk
from .aten import AtenRecorder
from .catalog import Function, Kind, describe
from .dynamic import kept_axes, mark
from .guard import Guard
from .holdings import Holdings
from .meta import Weightless, needs_value
from .place import Place, framework_step
from .reads import Reads
from .scalars import Traced
from .tape import Tape, Unnameable, result_type

__tracebackhide__ = True
_PLAIN_TYPES = {torch.Tensor, nn.Parameter}
_DTYPE_WORDS = ops.words("type type_as float double half bfloat16 int long short char byte bool")

#: Hears of each module call's path and output.
Observer = Callable[[str, Any], None]


@contextmanager
def _patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Any, body: Any, carried: Any, constant: Any) -> Any:
    while condition(*carried, *constant):
        carried = body(*carried, *constant)
    return carried


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "torch.ops.higher_order.cond": _cond,
    "torch.ops.higher_order.while_loop": _while_loop,
}


class Recorder(TorchFunctionMode):
    def __init__(self, holdings: Holdings, guard: Guard, weightless: Weightless | None) -> None:
        super().__init__()
        self.holdings, self.guard, self.weightless = holdings, guard, weightless
        self.place = Place()
        self.tape = Tape(holdings, guard, self.place)
        self.reads = Reads(self.tape)
        self.aten = AtenRecorder(self)
        self.observer: Observer | None = None
        #: The last call of each module, by id, and how many nodes there were at its end.
        self.last_calls: dict[int, tuple[Any, int]] = {}
        #: True while a recorded function, or our own code, is running.
        self.inside = False
        self.distributed = sharding.active()
        self.boundary = sys._getframe(1)
        self._thread = threading.get_ident()

    # Following the run.

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follow module calls and ATen operations. Enter the recorder itself to see functions."""
        with ExitStack() as stack:
            stack.enter_context(private.eager())
            # The optimising executor would run other operations from the third call on.
            stack.enter_context(torch.jit.optimized_execution(False))
            # Unlike global hooks, this also encloses the module's own hooks.
            stack.enter_context(_patched(nn.Module, "__call__", self._module_call()))
            for name, position in private.REWRAPPERS.items():
                stack.enter_context(_patched(torch.Tensor, name, self._rewrapper(name, position)))
            if self.distributed and (dtensor := sharding.dtensor_class()):
                for name in sharding.DTENSOR_METHODS:
                    stack.enter_context(_patched(dtensor, name, self._as_one(dtensor, name)))
            stack.enter_context(self.aten)
            yield

    def _module_call(self) -> Callable[..., Any]:
        original = nn.Module.__call__

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            place = self.place
            # On a GPU, the backward pass runs in a thread of its own.
            ours = threading.get_ident() == self._thread or self.aten.in_backward
            followed = ours and not self.inside
            path = self.holdings.path_of_call(module, place.module) if followed else None
            if not path:
                return original(module, *args, **kwargs)
            self.aten.mark(None)
            outer = place.enter(path)
            try:
                output = original(module, *args, **kwargs)
                self.last_calls[id(module)] = (place.calls, len(self.tape.nodes))
                if self.observer and not self.aten.in_backward:
                    with self.aside():
                        self.observer(path, output)
                return output
            finally:
                self.aten.mark(None)
                place.leave(outer)

        return call

    def _rewrapper(self, name: str, position: int) -> Any:
        original = getattr(torch.Tensor, name)

        def rewrap(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if len(args) > position and threading.get_ident() == self._thread:
                if not self.inside:
                    with self.aside():
                        self._same_value(self.tape, args[position], result)
                if self.aten.joint:
                    self._same_value(self.aten.joint, args[position], result)
            return result

        return staticmethod(rewrap) if position else rewrap

    def _same_value(self, tape: Tape, source: torch.Tensor, result: torch.Tensor) -> None:
        if tape.known(source) or id(source) in self.holdings.held:
            tape.bind(result, tape.operand(source))

    def _as_one(self, owner: Any, name: str) -> Any:
        original = getattr(owner, name)
        static = name == "from_local"
        op = f"torch.distributed.tensor.DTensor.{name}" if static else f"Tensor.{name}"
        function = Function(op, Kind.OPERATION, binding.from_function(original))

        def method(*args: Any, **kwargs: Any) -> Any:
            if self.inside or self.aten.in_backward or framework_step(self.boundary):
                return original(*args, **kwargs)
            return self._record(function, original, args, kwargs)

        return staticmethod(method) if static else method

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Do work of our own, which is not recorded."""
        was_inside, self.inside = self.inside, True
        suspended = self.aten.suspend()
        try:
            with private.no_torch_function():
                yield
        finally:
            self.inside = was_inside
            if suspended:
                self.aten.resume()

    # Hearing of functions.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        function = describe(func)
        kind = function.kind
        if kind is Kind.QUERY or self.inside:
            return func(*args, **kwargs)
        if kind is Kind.SIZE:
            result = func(*args, **kwargs)
            tensor = args[0] if args else kwargs["input"]
            if self.tape.shape_of(tensor) is None:
                return result
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return self.reads.size(function.name, tensor, dim, result)
        if kind is Kind.PLACE:
            pretend = self.weightless and args[0].is_meta
            return Weightless.place(function.name) if pretend else func(*args)
        if kind is Kind.GRAD_MODE:
            self.place.grad_switched(args[0])
            return func(*args)
        if function.op in _CONTROL_FLOW:
            with self:  # Record the way that it takes, as for a Python `if` or `while`.
                return _CONTROL_FLOW[function.op](*args)
        if kind is Kind.UNNAMED or private.current_transform() is not None:
            return func(*args, **kwargs)  # The ATen recorder sees what this runs.
        if types and any(map(_intercepts, types)) and private.subclasses_enabled():
            return NotImplemented  # The subclass goes first, and we see what it calls.
        if self.distributed and framework_step(self.boundary):
            return func(*args, **kwargs)
        return self._record(function, func, args, kwargs)

    def _record(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        aten = self.aten
        self.inside = True
        suspended = aten.suspend()
        try:
            if function.kind is Kind.OPERATION:
                return self._operation(function, func, args, kwargs)
            if function.kind is Kind.CAST:
                return self._cast(function, func, args, kwargs)
            if function.kind is Kind.LITERAL:
                return self._literal(function, func, args, kwargs)
            return self._read(function, func, args, kwargs)
        except Unnameable:
            pass
        finally:
            self.inside = False
            if suspended:
                aten.resume()
        return func(*args, **kwargs)

    def _run(
        self, function: Function, func: Any, args: Any, kwargs: Any, written: list[Any]
    ) -> tuple[Any, tuple[str, ...]]:
        """Make the real call. Return its result, and tags for the collectives that it implied."""
        aten, weightless = self.aten, self.weightless
        watched = aten.joint is not None or self.distributed
        if watched:
            aten.implied = []
            aten.resume()
        try:
            if weightless:
                result = weightless.run(function, func, args, kwargs, written)
            else:
                result = func(*args, **kwargs)
        finally:
            if watched:
                aten.suspend()
        return result, tuple(aten.implied) if watched else ()

    def _operation(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, name = self.tape, function.name
        if name == "setattr" and function.attribute == "data" and self._set_data(func, *args):
            return None
        call = operation.prepare(tape, function, args, kwargs)
        if name == "backward":
            self.guard.clear_gradients()
        result, implied = self._run(function, func, args, kwargs, call.written)
        if result is NotImplemented:
            return result
        if implied and not sharding.collective_name(call.op):
            call.tags += implied
        if not isinstance(result, torch.Tensor):
            if type(result) in (int, float, bool) and call.operands and ops.foreign(call.op):
                ref = tape.add(call.op, call.args, call.kwargs, result_type(result), call.tags)
                return self.reads.number(ref, result)
            if name.startswith("_assert") and call.args:
                tape.add("expect", (call.args[0], True), {})
                return result
            if not (
                call.written or walk.leaves(result) or name == "backward" or ops.foreign(call.op)
            ):
                return result
        elif not call.written and call.operands and result is call.operands[0]:
            # Whether an activation is contiguous depends on the device, so that is not asked.
            given = type(call.args[0]) is not Ref or tape.nodes[call.args[0].index].op == "input"
            if name == "contiguous" and given:
                return result
            result = self._twin(result)
        self.aten.mark(operation.finish(tape, call, func, args, kwargs, result))
        return result

    def _set_data(self, setter: Any, target: torch.Tensor, source: torch.Tensor) -> bool:
        """After `a.data = b`, an activation `a` is simply `b`. Return whether it was one."""
        tape, origin = self.tape, self.tape.known(target)
        if joint := self.aten.joint:
            joint.bind(target, joint.operand(source))
        if not isinstance(origin, Ref) or tape.nodes[origin.index].op == "input":
            return False
        if id(target) in self.holdings.held:
            return False
        setter(target, source)
        tape.bind(target, tape.operand(source))
        return True

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return another object for a tensor that an operation handed back untouched.

        Dropout in eval mode does that, and `x + drop(x)` must not read as `drop(x) + drop(x)`.
        """
        if not tensor.requires_grad:
            twin = tensor.detach()
        elif tensor.layout is not torch.strided or torch.is_inference_mode_enabled():
            return tensor
        else:
            with torch.enable_grad():
                twin = torch.ops.aten.alias.default(tensor)
        if joint := self.aten.joint:
            self._same_value(joint, private.local_part(tensor), private.local_part(twin))
        return twin

    def _cast(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, source = self.tape, args[0]
        result, _ = self._run(function, func, args, kwargs, [])
        if not isinstance(result, torch.Tensor):
            return result
        given = (*args[1:], *kwargs.values())
        asked = function.name in _DTYPE_WORDS or result.dtype is not source.dtype
        named: dict[str, Value] = {}
        if asked or any(isinstance(value, torch.dtype | torch.Tensor) for value in given):
            named["dtype"] = Sym(str(result.dtype))
        if kwargs.get("memory_format", torch.preserve_format) is not torch.preserve_format:
            named["memory_format"] = Sym(str(kwargs["memory_format"]))
        if kwargs.get("copy"):
            named["copy"] = True
        if result is source:
            # A module may assign the result back, and then it has to be the same parameter.
            if not named or id(source) in self.holdings.held or isinstance(source, nn.Parameter):
                return result
            result = self._twin(source)
        operand = tape.operand(source)
        if named:
            described = mark(result_type(result), kept_axes(tape.type_of(operand)))
            operand = tape.add("Tensor.to", (operand,), named, described)
            self.aten.mark(operand)
        tape.bind(result, operand)
        return result

    def _literal(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, position = self.tape, int(function.name == "new_tensor")
        data = args[position] if len(args) > position else next(iter(kwargs.values()))
        data = kwargs.get("data", data)
        result, _ = self._run(function, func, args, kwargs, [])
        dtype = Sym(str(result.dtype))
        if result is data:
            return result
        if isinstance(data, torch.Tensor):
            source = tape.operand(data)
            described = mark(result_type(result), kept_axes(tape.type_of(source)))
            if function.name in ("tensor", "new_tensor"):
                source = tape.add("torch.detach", (source,), {}, tape.type_of(source))
            ref = tape.add("Tensor.to", (source,), {"dtype": dtype, "copy": True}, described)
        elif _holds_values(data, tape) or (result.is_meta and type(data).__module__ != "numpy"):
            values = tape.encode_index(data, top=False)
            ref = tape.add("torch.tensor", (values,), {"dtype": dtype}, result_type(result))
        elif isinstance(data, list | tuple | int | float) and type(data).__module__ != "numpy":
            ref = tape.unseen.literal(result)
        else:
            ref = tape.unseen.from_outside(result)
        tape.bind(result, ref)
        return result

    def _read(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, name = self.tape, function.name
        if self.weightless and any(map(self.weightless.unknown, walk.leaves(args))):
            raise needs_value(f"a tensor's value (`{name.strip('_')}`)")
        if function.kind is Kind.ESCAPE:
            self.guard.before_write(args[0])  # What leaves may be written to out of sight.
            result, source = func(*args, **kwargs), tape.operand(args[0])
            tape.add("escape", (f"a tensor left torch through `{name.strip('_')}`", source), {})
            tape.unseen.escaped.append(source)
            return result
        call = operation.prepare(tape, function, args, kwargs)
        return self.reads.read(name, call.op, call.args, call.kwargs, func(*args, **kwargs))


def _holds_values(data: Any, tape: Tape) -> bool:
    if isinstance(data, list | tuple):
        return any(_holds_values(item, tape) for item in data)
    return isinstance(data, torch.Tensor | Traced) or id(data) in tape.floats


def _intercepts(kind: type) -> bool:
    """Whether a tensor subclass has its own say in what functions do."""
    if kind in _PLAIN_TYPES or not issubclass(kind, torch.Tensor):
        return False
    own = next(
        vars(b)["__torch_function__"] for b in kind.__mro__ if "__torch_function__" in vars(b)
    )
    inherited = own is vars(torch.Tensor)["__torch_function__"]
    wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (inherited or wraps or own is private.disabled_torch_function)
