"""Records one run at the level that users write: `F.linear`, not the ATen operations inside it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..pytorch import private
from ..pytorch.frames import framework_step
from ..pytorch.functions import Function, Kind, identify
from ..tape.device_branches import note_device_read
from ..tape.tape import Unnameable
from ..weightless.shapes import Weightless
from .context import Context
from .dispatch_mode import AtenRecorder
from .handlers import Handlers

__tracebackhide__ = True
_QUERY = Kind.QUERY
_GRADIENT_HOOK = "a tensor's hook can change gradients, which only `backward=True` would show"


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


class FunctionRecorder(TorchFunctionMode):
    def __init__(
        self, context: Context, aten: AtenRecorder, special: Mapping[Any, Callable[..., Any]]
    ) -> None:
        """`special` maps functions to the handlers that run in their place."""
        super().__init__()
        self._special, self._context = special, context
        self._status, self._tape, self._reads = context.status, context.tape, context.reads
        self._weightless, self._aten = context.weightless, aten
        weak = weakref.proxy(self)  # A cycle would keep the whole session until a collection.
        self._handlers = Handlers(context, aten, lambda at_aten: weak._as_the_model(at_aten))

    @contextmanager
    def _as_the_model(self, at_aten: bool) -> Iterator[None]:
        """Inside a handler, record the model's code. With `at_aten`, the dispatch mode does too."""
        self._status.inside = False
        if at_aten:
            self._aten.resume()
        try:
            with self:
                yield
        finally:
            self._status.inside = True
            self._aten.suspend()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._special and func in self._special and not self._status.inside:
            return self._special[func](*args, **kwargs)
        function = identify(func)
        kind = function.kind
        if kind is _QUERY or self._status.inside:
            return func(*args, **kwargs)
        if kind not in Handlers.BY_KIND:
            return self._unrecorded(function, func, args, kwargs)
        if function.op in _CONTROL_FLOW:
            with self:  # Record the way that it takes, as for a Python `if` or `while`.
                return _CONTROL_FLOW[function.op](*args)
        if private.current_transform() is not None:
            return func(*args, **kwargs)  # The ATen recorder sees what this runs.
        plain = private.PLAIN_TENSORS.issuperset(types)
        if not plain and any(map(_intercepts, types)) and private.subclasses_enabled():
            return NotImplemented  # The subclass goes first, and we see what it calls.
        if self._status.distributed and framework_step(self._status.base_frame):
            return func(*args, **kwargs)
        return self.record(function, func, args, kwargs)

    def _unrecorded(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a function that is no operation, such as `size`, and note what follows from it."""
        kind = function.kind
        if kind is Kind.SIZE:
            result = func(*args, **kwargs)
            tensor = args[0] if args else kwargs["input"]
            if self._tape.dynamic_shape(tensor) is None:
                return result
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return self._reads.size(function.name, tensor, dim, result)
        if kind is Kind.DEVICE:
            note_device_read(self._tape)
            pretend = self._weightless and args[0].is_meta
            return Weightless.device_answer(function.name) if pretend else func(*args)
        if kind is Kind.SHOW:
            if function.name == "__repr__" or args[0].dim():  # A number is formatted by `item`.
                self._tape.read_on_host()
            return func(*args, **kwargs)
        if kind is Kind.HOOK:
            handle = func(*args, **kwargs)
            # A wrapper's own state is not put back, so the hooks that it counts on must stay.
            if args[0].is_leaf and not self._status.distributed:
                for listener in self._tape.listeners:
                    listener.hooked(handle)
            if not (self._context.joint or self._status.distributed):
                self._tape.declare_gap(_GRADIENT_HOOK)
            return handle
        if kind is Kind.GRAD_MODE:
            self._tape.position.grad_switched(args[0])
            return func(*args)
        if func is torch.autograd.backward:
            for listener in self._tape.listeners:
                listener.before_backward()
        return func(*args, **kwargs)  # It has no name, and the ATen recorder sees what it runs.

    def record(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        aten = self._aten
        self._status.inside = True
        suspended = aten.suspend()
        try:
            return Handlers.BY_KIND[function.kind](self._handlers, function, func, args, kwargs)
        except Unnameable:
            pass  # It has not run yet, and the ATen recorder will see it when it does.
        finally:
            self._status.inside = False
            if suspended:
                aten.resume()
        return func(*args, **kwargs)


def _intercepts(kind: type) -> bool:
    """Whether a tensor subclass overrides `__torch_function__`, and not `__torch_dispatch__`."""
    if kind in private.PLAIN_TENSORS or not issubclass(kind, torch.Tensor):
        return False
    own = next(
        vars(b)["__torch_function__"] for b in kind.__mro__ if "__torch_function__" in vars(b)
    )
    inherited = own is vars(torch.Tensor)["__torch_function__"]
    wraps = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not (inherited or wraps or own is private.disabled_torch_function)
