"""Patches what no mode is told about, for as long as a session observes."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..distributed import wrappers
from ..pytorch import private
from ..pytorch.frames import framework_step
from ..pytorch.functions import Function, Kind
from ..pytorch.signatures import from_function
from ..status import Status
from .context import Context
from .function_mode import FunctionRecorder
from .module_calls import meet, method_call, module_call
from .patching import Patch, all_patched
from .raw_kernels import RawAccess

__tracebackhide__ = True


@contextmanager
def patches(context: Context, recorder: FunctionRecorder) -> Iterator[None]:
    with (
        private.eager(),
        # A GPU's backward pass would run in another thread, where modules and frames are not seen.
        torch.autograd.set_multithreading_enabled(False),
        # The optimising executor would run other operations from the third call on.
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        # Looking at a class between two patches would have Python reset all its subclasses again.
        all_patched(list(_replacements(context, recorder))),
    ):
        yield


def _replacements(context: Context, recorder: FunctionRecorder) -> Iterator[Patch]:
    yield nn.Module, "__call__", module_call(context)
    for name, replacement in _module_changes(context).items():
        yield nn.Module, name, replacement
    for listener in context.tape.listeners:
        for module, name in listener.methods():
            yield module, name, method_call(context, listener, module, getattr(module, name))
    for name, position in private.REWRAPPERS.items():
        yield torch.Tensor, name, _rewrapper(context, name, position)
    for name, access in RawAccess(context).methods().items():
        yield torch.Tensor, name, access
    if not context.status.distributed:
        return
    yield from context.pending.methods()
    if dtensor := wrappers.dtensor_class():
        for name in wrappers.DTENSOR_METHODS:
            yield dtensor, name, _as_one(context.status, recorder, dtensor, name)
    if wrappers.replicas(context.tape.holdings) and dist.get_backend() == "fake":
        yield dist, "all_reduce", wrappers.answering(dist.all_reduce)


def _module_changes(context: Context) -> dict[str, Any]:
    """A model from elsewhere must be met before `eval()` changes it, and a new one never."""
    build, assign = nn.Module.__init__, nn.Module.__setattr__

    def __init__(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        context.tape.met.pass_over(module)
        build(module, *args, **kwargs)

    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        meet(context, module)
        assign(module, name, value)

    return {"__init__": __init__, "__setattr__": __setattr__}


def _rewrapper(context: Context, name: str, position: int) -> Any:
    original = getattr(torch.Tensor, name)

    def rewrap(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if len(args) > position and threading.get_ident() == context.status.thread:
            if not context.status.inside:
                with context.status.aside():
                    context.tape.alias(args[position], result)
            if context.joint:
                context.joint.alias(args[position], result)
        return result

    return staticmethod(rewrap) if position else rewrap


def _as_one(status: Status, recorder: FunctionRecorder, owner: Any, name: str) -> Any:
    original = getattr(owner, name)
    static = name == "from_local"
    op = f"torch.distributed.tensor.DTensor.{name}" if static else f"Tensor.{name}"
    function = Function(op, Kind.OPERATION, from_function(original))

    def method(*args: Any, **kwargs: Any) -> Any:
        if status.inside or status.in_backward or framework_step(status.base_frame):
            return original(*args, **kwargs)
        return recorder.record(function, original, args, kwargs)

    return staticmethod(method) if static else method
