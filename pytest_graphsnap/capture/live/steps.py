"""Decides where a program's training step begins and ends."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.util import Finalize
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import CaptureError
from ..intercept.patching import patched
from ..model.holdings import unwrap
from ..model.interface import Interface
from ..pytorch import frames, private
from ..restore.lazy_modules import is_lazy
from .kinds import Call
from .open_step import OpenStep
from .scope import Model, Scope

__tracebackhide__ = True
_LATER = "it first ran after the training step that was recorded"
_UNANNOUNCED = "it has no optimizer, so nothing told of its only backward pass beforehand"


class Steps:
    def __init__(self, lock: Any, hook: Callable[[Any], Any]) -> None:
        """`lock` is held while any session is open. `hook` wraps a `__call__` for all modules."""
        self._lock, self._hook = lock, hook
        self._optimizers: Any = WeakIdKeyDictionary()
        self._made = 0
        #: The step whose modes are in force. It may have ended, and wait to be left.
        self.open: OpenStep | None = None
        self._scope: Scope | None = None
        self._leave = ExitStack()
        self._watched_call: Any = None

    @property
    def recording(self) -> OpenStep | None:
        return self.open if self._scope else None

    def made(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer], self._made = None, self._made + 1

    def differentiating(self, scope: Scope) -> None:
        """Hear of a backward pass. If no step has had its models, their next call begins one."""
        line, pending, scope.pending = frames.user_line(), scope.pending, set()
        if self.recording:
            scope.in_steps.add(line)
            return
        for model in (model for model in pending if not model.differentiated):
            model.differentiated = True
            if not model.stepped:
                scope.skip(f"{model.name}.step", _UNANNOUNCED, unless_stored=True)
        if line and scope.in_steps and line not in scope.in_steps:
            scope.in_steps.add(line)
            scope.skip(f"backward in {os.path.basename(line[0])}, line {line[1]}", _LATER)

    def stepping(self, scope: Scope, optimizer: Optimizer) -> None:
        if step := self.recording:
            step.stepping(optimizer)
        elif scope.in_steps and id(optimizer) not in scope.in_steps:
            scope.skip(f"a step of {type(optimizer).__name__}", _LATER)
        if step or scope.in_steps:
            scope.in_steps.add(id(optimizer))

    def before(self, model: Model, call: Call) -> None:
        """End the open step, if this call is past it."""
        if (step := self.recording) and step.is_over((model, call.kind)):
            self.end()
        self._leave_if_ended()

    def runner(self, scope: Scope, model: Model, call: Call) -> Callable[[], Any] | None:
        """Return what runs the call as a part of a step, if it is one."""
        module, args, kwargs, kind = call
        if kind.gradients:
            scope.pending.add(model)
            self._find_optimizers(module, model)
            likely = model.differentiated or (kind.training and model.optimizers)
            fresh = likely and not self.open and model.in_a_step(kind) not in model.stepped
            if fresh and not any(map(is_lazy, module.modules())):
                model.stepped.add(model.in_a_step(kind))
                owner = frames.calling_model(module)
                self._begin(scope, module if owner is None else owner, call)
        if (step := self.recording) is None:
            return None
        if kind.gradients:
            step.expected |= model.optimizers
            model.stepped.add(model.in_a_step(kind))
        run = partial(self._watched_call, module, *args, **kwargs)
        return partial(step.call, (model, kind), run, (args, kwargs))

    def with_closure(self, scope: Scope, optimizer: Optimizer) -> None:
        """An optimizer that is given a closure runs the whole step, the model's call included."""
        if (step := self.recording) and optimizer in step.stepped:
            self.end()
        self._leave_if_ended()
        if not self.open and optimizer not in scope.closures:
            self._begin(scope, None, None)
        scope.closures[optimizer] = None

    def _find_optimizers(self, module: nn.Module, model: Model) -> None:
        if model.known != self._made:
            own = {id(weight) for weight in module.parameters()}
            groups = ((each, g["params"]) for each in self._optimizers for g in each.param_groups)
            found = (each for each, weights in groups if not own.isdisjoint(map(id, weights)))
            model.optimizers, model.known = frozenset(found), self._made

    def _begin(self, scope: Scope, root: nn.Module | None, call: Call | None) -> None:
        name = _name(root)
        if not scope.has_room(name) or not self._lock.acquire(blocking=False):
            return
        with ExitStack() as stack, scope.listing_errors(name):
            stack.callback(self._lock.release)
            if root is not None and any(map(private.is_compiled_module, root.modules())):
                raise CaptureError("it is compiled; set TORCHDYNAMO_DISABLE=1 to record its step")
            if private.function_depth():
                raise CaptureError("it begins under a TorchFunctionMode")
            interface = Interface(*call[:3]) if call else Interface(_nothing, (), {})
            step = OpenStep(_nothing if root is None else root, interface)
            step.begin()
            stack.callback(step.__exit__, None, None, None)
            self._watched_call = nn.Module.__call__
            stack.enter_context(patched(nn.Module, "__call__", self._hook(self._watched_call)))
            stack.enter_context(patched(os, "putenv", partial(self._setting, os.putenv)))
            # Unlike `atexit`, this also runs at the end of a child process.
            stack.callback(Finalize(None, self.end, exitpriority=100).cancel)
            self.open, self._scope, self._leave = step, scope, stack.pop_all()

    def _setting(self, putenv: Callable[..., None], name: Any, value: Any) -> None:
        """pytest says in this variable that a test has ended."""
        putenv(name, value)
        if os.fsdecode(name) == "PYTEST_CURRENT_TEST":
            self.end()

    def end(self) -> None:
        step, scope, self._scope = self.open, self._scope, None
        if step and scope:
            name = _name(step.tape.holdings.roots.get(""))
            with scope.listing_errors(name):
                scope.store(name, step.end(scope.sink.seeded()))
        self._leave_if_ended()

    def _leave_if_ended(self) -> None:
        """Modes are a stack, so ours can go only while they are on top."""
        ended = self.open and not self._scope and self.open.status.thread == threading.get_ident()
        if ended and (private.function_depth(), private.dispatch_depth()) == (1, 1):
            self.open = self._watched_call = None
            self._leave.close()

    def forked(self) -> None:
        """What the parent was recording is the parent's."""
        self._scope = None
        if self.open:
            self.open.stop()


def _name(root: nn.Module | None) -> str:
    return "step" if root is None else f"{type(unwrap(root)).__name__}.step"


def _nothing() -> None:
    """Stands for the model of a step that begins before any is called."""
