"""Intercepts each outermost module call in a process, and records the first of each kind."""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..pytorch import frames, private
from ..pytorch.functions import identify
from ..pytorch.patch_table import Target, Wrapper, patched
from ..whole_run.follower import Follower
from .call_kinds import ModelCall, call_of
from .scope import Scope, Sink, WatchedModel
from .single_call import record_call
from .step_boundaries import StepBoundaries

__tracebackhide__ = True
_COMPILED = "it is compiled; set TORCHDYNAMO_DISABLE=1 to record that"
_INSTALLED = os.path.dirname(os.path.dirname(torch.__file__))
_TRANSFORMED = "it is called under a transform of torch.func, or a dispatch mode"
_BESIDE = "it is called while another thread is being recorded"


class _Thread(threading.local):
    in_a_call = False


class Watcher:
    def __init__(self, sink: Sink, follower: Follower | None = None) -> None:
        """With a `follower` of the run's values, no training step is looked for or recorded."""
        self._sink, self._follower, self._real = sink, follower, nn.Module.__call__
        self._thread, self._lock = _Thread(), threading.Lock()
        self._scope, self._steps = Scope(sink, None), StepBoundaries(self._lock, self._hook)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        with (
            patched({Target.MODULE_CALL: self._hook}),
            nullcontext() if self._follower else self._finding_steps(),
        ):
            yield

    @contextmanager
    def _finding_steps(self) -> Iterator[None]:
        build, backward, grad = Optimizer.__init__, torch.autograd.backward, torch.autograd.grad
        compile_ = torch.compile

        @wraps(build)
        def building(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            build(optimizer, *args, **kwargs)
            self._steps.made(optimizer)

        @wraps(backward)
        def differentiating(*args: Any, **kwargs: Any) -> None:
            if not (torch.compiler.is_compiling() or private.current_autograd_node()):
                self._steps.differentiating(
                    self._current_scope(), listed=not self._thread.in_a_call
                )
            backward(*args, **kwargs)

        @wraps(grad)
        def taking_gradients(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return grad(*args, **kwargs)
            if not (self._thread.in_a_call or kwargs.get("create_graph")) and self._is_plain():
                self._steps.mark_differentiated(self._current_scope())
            # It tells a mode of itself by this name.
            torch.autograd.grad = grad
            try:
                return grad(*args, **kwargs)
            finally:
                torch.autograd.grad = taking_gradients

        @wraps(compile_)
        def compiling(model: Any = None, *args: Any, **kwargs: Any) -> Any:
            """List a compiled function as not recorded: Dynamo skips our hook on its modules."""
            code = getattr(model, "__code__", None) if inspect.isroutine(model) else None
            off = os.environ.get("TORCHDYNAMO_DISABLE") == "1" or kwargs.get("disable")
            if code and not (off or code.co_filename.startswith(_INSTALLED)):
                self._current_scope().skip(f"what {code.co_name} calls", _COMPILED)
            return compile_(model, *args, **kwargs)

        identify(grad)  # Functions are named by what torch holds when the first is asked for.

        wrappers: dict[Target, Wrapper] = {
            Target.OPTIMIZER_INIT: lambda _: building,
            Target.BACKWARD: lambda _: differentiating,
            Target.GRAD: lambda _: taking_gradients,
            Target.COMPILE: lambda _: compiling,
        }
        with patched(wrappers), register_optimizer_step_pre_hook(self._stepping):
            try:
                yield
            finally:
                self._steps.end()

    def _hook(self, inner: Callable[..., Any]) -> Callable[..., Any]:
        thread, compiling = self._thread, torch.compiler.is_compiling

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            compiled = compiling() or private.dynamo_callback()
            if compiled or thread.in_a_call or private.current_autograd_node():
                return inner(module, *args, **kwargs)
            thread.in_a_call = True
            try:
                if not self._is_plain():
                    self._list(module)
                    return inner(module, *args, **kwargs)
                return self._runner(call_of(module, args, kwargs))()
            finally:
                thread.in_a_call = False

        # Up to torch 2.10, a backend's module is called through this hook, and cannot be traced.
        private.never_compile_alone(call)
        return call

    def _is_plain(self) -> bool:
        """Return whether a call can be recorded: not traced, transformed or in a side thread."""
        step = self._steps.open
        if step and (step.status.inside or step.status.thread != threading.get_ident()):
            return False
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        others = private.dispatch_depth() > (
            self._follower.modes() if self._follower else bool(step)
        )
        return not (others or tracing or private.current_transform())

    def _list(self, module: nn.Module) -> None:
        """Say that a call which is not plain goes unrecorded, unless it only traces the model."""
        name, step = type(module).__name__, self._steps.open
        if step and step.status.thread != threading.get_ident():
            if not frames.loading_data():
                self._scope.skip(name, _BESIDE)
        elif not step and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            self._current_scope().skip(name, _TRANSFORMED)

    def _current_scope(self) -> Scope:
        if (key := self._sink.scope()) != self._scope.key:
            self._steps.end()
            self._scope = Scope(self._sink, key)
        return self._scope

    def _runner(self, call: ModelCall) -> Callable[[], Any]:
        """Return what runs a call: in a step, recorded alone, or `plainly`, without recording."""
        plainly = partial(self._real, call.module, *call.args, **call.kwargs)
        scope, steps, follower = self._current_scope(), self._steps, self._follower
        if (model := scope.model(call.module)) is None:
            return plainly
        steps.before(model, call)
        in_a_step = follower.is_in_a_step() if follower else steps.recording
        if not in_a_step:  # A step that has begun is finished first.
            self._sink.end_if_enough(scope.calls)
        scope.calls += 1
        if follower is None:
            as_part_of_a_step = steps.runner(scope, model, call, plainly)
            return as_part_of_a_step or self._outside_a_step(scope, model, call, plainly)
        if follower.is_training() and next(call.module.parameters(), None) is None:
            return plainly  # A loss or a metric, whose operations are followed like a function's.
        run = self._outside_a_step(scope, model, call, plainly)
        return partial(follower.call, call.module, call.kind, run)

    def _outside_a_step(
        self, scope: Scope, model: WatchedModel, call: ModelCall, plainly: Callable[[], Any]
    ) -> Callable[[], Any]:
        if call.kind not in model.called:
            return partial(self._alone, scope, model, call, plainly)
        if (sizes := model.called[call.kind]) is not None and sizes != call.sizes():
            model.called[call.kind] = None
            self._sink.resized(scope.key, f"{model.name}.{call.kind.label}")
        return plainly

    def _alone(
        self, scope: Scope, model: WatchedModel, call: ModelCall, plainly: Callable[[], Any]
    ) -> Any:
        """Record a call outside a step, unless another thread's session has patched torch."""
        if not self._lock.acquire(blocking=False):
            scope.skip(f"{model.name}.{call.kind.label}", _BESIDE, unless_stored=True)
            return plainly()
        try:
            return record_call(scope, model, call, plainly)
        finally:
            self._lock.release()

    def _stepping(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling() or self._thread.in_a_call:
            return
        if callable(kwargs.get("closure", args[1] if args[1:] else None)) and self._is_plain():
            self._steps.with_closure(self._current_scope(), optimizer)
        self._steps.stepping(self._scope, optimizer)

    def _forked(self) -> None:
        self._scope = Scope(self._sink, None)
        self._steps.forked()
        if self._follower:
            self._follower.windows.forked()
