"""Patches what no mode is told about, for the length of one run: module calls above all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from . import binding, private, sharding
from .catalog import Function, Kind
from .place import framework_step

if TYPE_CHECKING:
    from .recorder import Recorder

__tracebackhide__ = True


@contextmanager
def _patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else setattr(owner, name, before)


@contextmanager
def following(recorder: Recorder) -> Iterator[None]:
    """Follow module calls and ATen operations. Enter the recorder itself to see functions."""
    with ExitStack() as stack:
        stack.enter_context(private.eager())
        # The optimising executor would run other operations from the third call on.
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        # Unlike global hooks, this also encloses the module's own hooks.
        stack.enter_context(_patched(nn.Module, "__call__", _module_call(recorder)))
        for module, name in recorder.focus.methods() if recorder.focus else ():
            method = _method_call(recorder, module, getattr(module, name))
            stack.enter_context(_patched(module, name, method))
        for name, position in private.REWRAPPERS.items():
            stack.enter_context(_patched(torch.Tensor, name, _rewrapper(recorder, name, position)))
        if recorder.distributed and (dtensor := sharding.dtensor_class()):
            for name in sharding.DTENSOR_METHODS:
                stack.enter_context(_patched(dtensor, name, _as_one(recorder, dtensor, name)))
        if (
            sharding.replicas(recorder.holdings)
            and recorder.distributed
            and dist.get_backend() == "fake"
        ):
            stack.enter_context(_patched(dist, "all_reduce", sharding.answering(dist.all_reduce)))
        stack.enter_context(recorder.aten)
        yield


def _module_call(recorder: Recorder) -> Callable[..., Any]:
    original = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (path := _path_of_call(recorder, module)):
            return original(module, *args, **kwargs)
        return _inside(recorder, module, path, module, partial(original, module), args, kwargs)

    return call


def _method_call(recorder: Recorder, module: nn.Module, method: Any) -> Callable[..., Any]:
    """Count a focused module's method as a call of it, where that is what enters the focus."""

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        focus = recorder.focus
        entering = focus is not None and not focus.covers(recorder.place.module)
        if not (path := entering and _path_of_call(recorder, module)):
            return method(*args, **kwargs)
        return _inside(recorder, module, path, method, method, args, kwargs)

    return call


def _path_of_call(recorder: Recorder, module: nn.Module) -> str | None:
    # On a GPU, the backward pass runs in a thread of its own.
    ours = threading.get_ident() == recorder.thread or recorder.aten.in_backward
    followed = ours and not recorder.inside
    return recorder.holdings.path_of_call(module, recorder.place.module) if followed else None


def _inside(
    recorder: Recorder, module: nn.Module, path: str, callee: Any, run: Any, args: Any, kwargs: Any
) -> Any:
    place, forward = recorder.place, not recorder.aten.in_backward
    focus = recorder.focus if forward else None
    focus = focus if focus and focus.covers(path) and not focus.covers(place.module) else None
    recorder.aten.mark(None)
    outer = place.enter(path)
    try:
        if focus:
            with recorder.aside():
                focus.enter(callee, args, kwargs)
        output = run(*args, **kwargs)
        if focus:
            with recorder.aside():
                focus.leave(output)
        recorder.last_calls[id(module)] = (place.calls, len(recorder.tape.nodes))
        if recorder.observer and forward:
            with recorder.aside():
                recorder.observer(path, output)
        return output
    finally:
        recorder.aten.mark(None)
        place.leave(outer)


def _rewrapper(recorder: Recorder, name: str, position: int) -> Any:
    original = getattr(torch.Tensor, name)

    def rewrap(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if len(args) > position and threading.get_ident() == recorder.thread:
            if not recorder.inside:
                with recorder.aside():
                    recorder.tape.alias(args[position], result)
            if recorder.aten.joint:
                recorder.aten.joint.alias(args[position], result)
        return result

    return staticmethod(rewrap) if position else rewrap


def _as_one(recorder: Recorder, owner: Any, name: str) -> Any:
    original = getattr(owner, name)
    static = name == "from_local"
    op = f"torch.distributed.tensor.DTensor.{name}" if static else f"Tensor.{name}"
    function = Function(op, Kind.OPERATION, binding.from_function(original))

    def method(*args: Any, **kwargs: Any) -> Any:
        if recorder.inside or recorder.aten.in_backward or framework_step(recorder.boundary):
            return original(*args, **kwargs)
        return recorder.record(function, original, args, kwargs)

    return staticmethod(method) if static else method
