"""Follows module calls, which no mode is told about."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from threading import get_ident
from typing import Any

from torch import nn

from ..listener import Listener, ModuleCall
from .context import Context

__tracebackhide__ = True


def module_call(context: Context) -> Callable[..., Any]:
    """Return a `__call__` for all modules. Unlike global hooks, it encloses a module's own."""
    original, tape, position = nn.Module.__call__, context.tape, context.tape.position
    modules, status = tape.holdings.modules, context.status
    watched = context.joint or any(
        type(it).follows is not Listener.follows for it in tape.listeners
    )

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (known := modules.get(id(module))) is None:
            meet(context, module)
        if known and len(known[1]) == 1 and not status.inside and get_ident() == status.thread:
            path: str | None = known[1][0]  # As nearly always.
        else:
            path = _path_of_call(context, module)
        if not path:
            return original(module, *args, **kwargs)
        if watched:
            whole = ModuleCall(path, module, args, kwargs)
            return _run(context, module, whole, partial(original, module))
        outer = position.enter(path)
        try:
            output = original(module, *args, **kwargs)
            tape.last_calls[id(module)] = (position.calls, tape.count())
            return output
        finally:
            position.leave(outer)

    return call


def meet(context: Context, module: nn.Module) -> None:
    status, met = context.status, context.tape.met
    if met.is_new(module) and not status.inside and get_ident() == status.thread:
        with status.aside():
            met.module(module)


def method_call(context: Context, listener: Listener, module: nn.Module, method: Any) -> Any:
    """Return a method that counts as a call of its module, where the listener follows that."""
    paths = context.tape.holdings.modules[id(module)][1]

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        followed = any(listener.follows(path, context.tape.position.module) for path in paths)
        if not (path := followed and _path_of_call(context, module)):
            return method(*args, **kwargs)
        return _run(context, module, ModuleCall(path, method, args, kwargs), method)

    return call


def _path_of_call(context: Context, module: nn.Module) -> str | None:
    status, tape = context.status, context.tape
    # On a GPU, the backward pass runs in a thread of its own.
    ours = get_ident() == status.thread or status.in_backward
    followed = ours and not status.inside
    return tape.holdings.path_of_call(module, tape.position.module) if followed else None


def _run(context: Context, module: nn.Module, call: ModuleCall, run: Callable[..., Any]) -> Any:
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
