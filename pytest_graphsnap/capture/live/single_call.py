"""Records one call of a model, as the program makes it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from ..model.interface import Interface
from ..pytorch import private
from ..request import Request
from ..restore.lazy_modules import is_lazy
from ..run import record
from .call_kinds import ModelCall
from .live_session import LiveSession
from .scope import Scope, WatchedModel

__tracebackhide__ = True


def record_call(
    scope: Scope, model: WatchedModel, call: ModelCall, plainly: Callable[[], Any]
) -> Any:
    """Run a call, store its snapshot, and return its output. `plainly` runs it unrecorded."""
    module, args, kwargs, kind = call
    name, session = f"{model.name}.{kind.label}", None
    if any(map(is_lazy, module.modules())):
        scope.skip(name, "its only call set up its lazy modules", unless_stored=True)
        return plainly()
    model.called[kind] = call.sizes()
    if not scope.has_room(name):
        return plainly()
    with ExitStack() as stack:
        with scope.listing_errors(name):
            if _runs_otherwise_when_watched(call):
                scope.store(name, record(Request(module, args, kwargs)))
            else:
                session = stack.enter_context(LiveSession(module, Interface(module, args, kwargs)))
        if session is None:
            return plainly()
        try:
            output = nn.Module.__call__(module, *args, **kwargs)
        except Exception as error:
            del model.called[kind]
            scope.skip(name, f"it raised {type(error).__name__}", unless_stored=True)
            raise
    with scope.listing_errors(name):
        if not session.status.failure:
            session.returned(output)
        scope.store(name, session.snapshot(scope.sink.seeded()))
    session.tape.closed = True
    return output


def _runs_otherwise_when_watched(call: ModelCall) -> bool:
    """Return whether recording the call would change the last digits of its result.

    A session runs compiled code eagerly, and keeps attention off its fast path. Such a call is
    recorded in an extra run, which is undone.
    """
    fast = () if call.kind.training else (nn.MultiheadAttention,)
    return any(private.is_compiled_module(m) or isinstance(m, fast) for m in call.module.modules())
