"""Records one run at the level that users write: `F.linear`, not the ATen operations inside it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from . import private, sharding
from .aten import AtenRecorder
from .boundary import Boundary
from .catalog import Function, Kind, describe
from .guard import Guard
from .handlers import Handlers
from .holdings import Holdings
from .meta import Weightless
from .place import Place, framework_step
from .reads import Reads
from .tape import Tape, Unnameable

__tracebackhide__ = True
_PLAIN_TYPES = {torch.Tensor, nn.Parameter}


#: Hears of each module call's path and output.
Observer = Callable[[str, Any], None]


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
        self.focus: Boundary | None = None
        #: The last call of each module, by id, and how many nodes there were at its end.
        self.last_calls: dict[int, tuple[Any, int]] = {}
        #: True while a recorded function, or our own code, is running.
        self.inside = False
        self.distributed = sharding.active()
        self.boundary = sys._getframe(1)
        self.thread = threading.get_ident()
        self._handlers = Handlers(self).by_kind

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

    @contextmanager
    def as_the_model(self) -> Iterator[None]:
        """Inside a handler, call the model's code and record it."""
        self.inside = False
        self.aten.resume()
        try:
            with self:
                yield
        finally:
            self.inside = True
            self.aten.suspend()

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
        if kind is Kind.HOOK:
            handle = func(*args, **kwargs)
            # A wrapper's own state is not put back, so the hooks that it counts on must stay.
            if args[0].is_leaf and not self.distributed:
                self.guard.hooks.append(handle)
            return handle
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
        return self.record(function, func, args, kwargs)

    def record(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        aten = self.aten
        self.inside = True
        suspended = aten.suspend()
        try:
            return self._handlers[function.kind](function, func, args, kwargs)
        except Unnameable:
            pass  # It has not run yet, and the ATen recorder will see it when it does.
        finally:
            self.inside = False
            if suspended:
                aten.resume()
        return func(*args, **kwargs)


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
