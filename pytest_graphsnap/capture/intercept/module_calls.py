"""Follows module calls, so that each node knows its module and listeners are told of the calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, wraps
from threading import get_ident
from typing import Any

from torch import nn

from ..listener import Listener, ModuleCall
from ..pytorch.patch_table import Target, Wrapper
from .context import Context

__tracebackhide__ = True


def module_patches(context: Context) -> dict[Target, Wrapper]:
    return {
        Target.EAGER_MODULE_CALL: partial(_calling, context),
        Target.MODULE_INIT: partial(_building, context),
        Target.MODULE_SETATTR: partial(_assigning, context),
    }


def followed_methods(context: Context) -> Iterator[tuple[nn.Module, str, Wrapper]]:
    """Yield a patch for each method, such as `encode`, that a listener counts as a module call."""
    for listener in context.tape.listeners:
        for module, name in listener.methods():
            yield module, name, partial(_as_module_call, context, listener, module)


def _calling(context: Context, real: Any) -> Callable[..., Any]:
    tape, position, status = context.tape, context.tape.position, context.status
    modules = tape.holdings.modules
    followed = any(type(each).follows is not Listener.follows for each in tape.listeners)
    watched = context.joint or followed

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (known := modules.get(id(module))) is None:
            _adopt_if_new(context, module)
        if known and len(known[1]) == 1 and not status.inside and get_ident() == status.thread:
            path: str | None = known[1][0]  # The usual case, spelled out for speed.
        else:
            path = _path_of_call(context, module)
        if not path:
            return real(module, *args, **kwargs)
        if watched:
            whole = ModuleCall(path, module, args, kwargs)
            return _run_watched(context, module, whole, partial(real, module))
        outer = position.enter(path)
        try:
            output = real(module, *args, **kwargs)
            tape.last_calls[id(module)] = (position.calls, tape.count())
            return output
        finally:
            position.leave(outer)

    return call


def _building(context: Context, real: Any) -> Callable[..., None]:
    """Wrap `Module.__init__`, so that a module that the run builds is never adopted as a model."""

    def __init__(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        context.tape.met.exclude(module)
        real(module, *args, **kwargs)

    return __init__


def _assigning(context: Context, real: Any) -> Callable[..., None]:
    """Wrap `Module.__setattr__`, to adopt and save an unknown model before `eval()` changes it."""

    def __setattr__(module: nn.Module, name: str, value: Any) -> None:
        _adopt_if_new(context, module)
        real(module, name, value)

    return __setattr__


def _adopt_if_new(context: Context, module: nn.Module) -> None:
    status, met = context.status, context.tape.met
    if met.is_new(module) and not status.inside and status.is_our_thread():
        with status.aside():
            met.adopt_module(module)


def _as_module_call(context: Context, listener: Listener, module: nn.Module, method: Any) -> Any:
    paths = context.tape.holdings.modules[id(module)][1]

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        followed = any(listener.follows(path, context.tape.position.module) for path in paths)
        if not (path := followed and _path_of_call(context, module)):
            return method(*args, **kwargs)
        return _run_watched(context, module, ModuleCall(path, method, args, kwargs), method)

    return call


def _path_of_call(context: Context, module: nn.Module) -> str | None:
    """Return the path that names this call, or None if it is not recorded."""
    if not context.status.is_recording():
        return None
    return context.tape.holdings.path_of_call(module, context.tape.position.module)


def _run_watched(
    context: Context, module: nn.Module, call: ModuleCall, run: Callable[..., Any]
) -> Any:
    """Run a call, and tell the listeners that follow it and the joint tape of its start and end."""
    status, tape, joint = context.status, context.tape, context.joint
    listeners = () if status.in_backward else tape.listeners
    following = [each for each in listeners if each.follows(call.path, tape.position.module)]
    if joint:
        joint.mark(None)
    outer = tape.position.enter(call.path)
    try:
        for listener in following:
            with status.aside():
                listener.entered(call)
        output = run(*call.args, **call.kwargs)
        for listener in following:
            with status.aside():
                listener.left(call, output)
        tape.last_calls[id(module)] = (tape.position.calls, tape.count())
        return output
    finally:
        if joint:
            joint.mark(None)
        tape.position.leave(outer)
