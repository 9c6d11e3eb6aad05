"""Decides where a training step begins and ends, for `graphsnap record`, which has only one run."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from multiprocessing.util import Finalize
from operator import eq
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import CaptureError
from ..model.holdings import unwrap
from ..model.interface import Interface
from ..pytorch import frames, private
from ..pytorch.patch_table import Target, patched
from ..restore.lazy_modules import is_lazy
from .call_kinds import CallKind, ModelCall, call_site
from .open_step import OpenStep
from .optimizer_history import OptimizerHistory
from .scope import Scope, WatchedModel

__tracebackhide__ = True
_OUTSIDE = "it ran outside the training steps that were recorded"
_UNFINISHED = "its process ended before the step did"
_FED_FROM_BEFORE = (
    "what is computed from the results of earlier calls, before its first call, is an input"
)
_ONE_PASS = "it has no optimizer and only one backward pass; let it run two steps"


class StepBoundaries:
    def __init__(self, lock: Any, hook: Callable[[Any], Any]) -> None:
        """`lock` is held while any session is open. `hook` wraps a `__call__` for all modules."""
        self._lock, self._hook = lock, hook
        self._optimizers: Any = WeakIdKeyDictionary()
        self._made, self._per_thread = 0, threading.local()
        #: The step whose modes are in force. It may have ended, and wait to be left.
        self.open: OpenStep | None = None
        self._scope: Scope | None = None
        self._leave = ExitStack()
        self._watched_call: Any = None
        #: The calls that ran before the step, and may have fed it.
        self._earlier_calls: set[tuple[WatchedModel, CallKind]] = set()
        self._early = False

    @property
    def recording(self) -> OpenStep | None:
        return self.open if self._scope else None

    def made(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer], self._made = None, self._made + 1

    def mark_differentiated(self, scope: Scope) -> bool:
        """Mark the models of a backward pass, so that their next call starts a recorded step.

        Return whether one of them has been in no step yet.
        """
        pending, scope.pending = scope.pending, set()
        if step := self.recording:
            scope.skip(_name(step.root), _UNFINISHED, unless_stored=True)
            return False
        fresh = [model for model in pending if not model.differentiated]
        for model in fresh:
            model.differentiated = True
            if not model.stepped:
                scope.skip(f"{model.name}.step", _ONE_PASS, unless_stored=True)
        return any(not model.stepped for model in fresh)

    def differentiating(self, scope: Scope, listed: bool) -> None:
        """Callback for a backward pass. List it if no step holds one from the same line."""
        site, marked = call_site(), self.mark_differentiated(scope)
        if self.recording:
            scope.sites.add(site)
        elif listed and site and site not in scope.sites and (scope.sites or not marked):
            # The line at which it parts from the nearest backward pass that is known.
            shared = (sum(takewhile(bool, map(eq, site, other))) for other in scope.sites)
            file, line = site[min(max(shared, default=len(site)), len(site) - 1)]
            scope.skip(f"backward in {os.path.basename(file)}, line {line}", _OUTSIDE)

    def stepping(self, scope: Scope, optimizer: Optimizer) -> None:
        """Callback before an optimizer steps. Record that, or else how its rates have changed."""
        name = type(optimizer).__name__
        if step := self.recording:
            step.stepping(optimizer)
            with step.status.aside():
                scope.histories.setdefault(optimizer, OptimizerHistory(optimizer))
        elif history := scope.histories.get(optimizer):
            for news in history.changes(optimizer):
                scope.sink.later(scope.key, name, news)
        elif scope.sites:
            scope.skip(f"a step of {name}", _OUTSIDE)

    def before(self, model: WatchedModel, call: ModelCall) -> None:
        """End the open step, if this call is past it.

        If the call is of a kind that ran without gradients before that step, begin an early one.
        """
        key, scope, step = (model, call.kind), self._scope, self.recording
        if scope and step and step.is_over(key):
            root, passes = step.root, step.between.backward_passes
            again = bool(passes) and key in self._earlier_calls
            if again or (passes and call.kind.gradients):
                self._earlier_calls = set()
            self.end()
            if again and not self.open:
                # What this call computes may go into the loss, so the next round is recorded whole.
                self._begin(scope, root, None, early=True)
        self._leave_if_ended()

    def runner(
        self, scope: Scope, model: WatchedModel, call: ModelCall, plainly: Callable[[], Any]
    ) -> Callable[[], Any] | None:
        """Return what runs the call as a part of a step, if it is one.

        It begins a step if the model is being trained, and no step has had this kind of its calls.
        """
        module, args, kwargs, kind = call
        if kind.gradients:
            scope.pending.add(model)
            self._find_optimizers(module, model)
            likely = model.differentiated or (kind.training and model.optimizers)
            unseen = likely and model.in_a_step(kind) not in model.stepped
            if unseen and (step := self.recording) and step.between.early:
                self.end()
            if unseen and not self.open and not any(map(is_lazy, module.modules())):
                model.stepped.add(model.in_a_step(kind))
                owner = frames.calling_model(module)
                self._begin(scope, module if owner is None else owner, call)
        if (step := self.recording) is None:
            if not kind.gradients:
                scope.calls_before_step.add((model, kind))
            return None
        run = partial(self._watched_call, module, *args, **kwargs)
        if kind.gradients:
            step.expected |= model.optimizers
            model.stepped.add(model.in_a_step(kind))
        if kind.gradients and _is_a_plain_loss(module):
            model.called.setdefault(kind, None)
            return plainly
        return partial(step.call, (model, kind), run, (args, kwargs), kind.gradients)

    def with_closure(self, scope: Scope, optimizer: Optimizer) -> None:
        """Start a step now, since an optimizer with a closure calls the model itself."""
        if (step := self.recording) and optimizer in step.stepped:
            self._earlier_calls = set()
            self.end()
        self._leave_if_ended()
        if not self.open and optimizer not in scope.closures:
            self._begin(scope, None, None)
        scope.closures[optimizer] = None

    def _find_optimizers(self, module: nn.Module, model: WatchedModel) -> None:
        if model.known != self._made:
            own = {id(weight) for weight in module.parameters()}
            groups = ((each, g["params"]) for each in self._optimizers for g in each.param_groups)
            found = (each for each, weights in groups if not own.isdisjoint(map(id, weights)))
            model.optimizers, model.known = frozenset(found), self._made

    def _begin(
        self, scope: Scope, root: nn.Module | None, call: ModelCall | None, early: bool = False
    ) -> None:
        name = _name(root)
        if not scope.has_room(name) or not self._lock.acquire(blocking=False):
            return
        with ExitStack() as stack, scope.listing_errors(name, is_a_step=True):
            stack.callback(self._lock.release)
            if root is not None and any(map(private.is_compiled_module, root.modules())):
                raise CaptureError("it is compiled; set TORCHDYNAMO_DISABLE=1 to record its step")
            if private.function_depth():
                raise CaptureError("it begins under a TorchFunctionMode")
            interface = Interface(*call[:3]) if call else Interface(_nothing, (), {})
            step = OpenStep(_nothing if root is None else root, interface, early)
            step.begin()
            stack.callback(step.__exit__, None, None, None)
            self._watched_call = nn.Module.__call__
            stack.enter_context(patched({Target.MODULE_CALL: self._hook}))
            stack.enter_context(patched({Target.PUTENV: lambda real: partial(self._putenv, real)}))
            # Unlike `atexit`, this also runs at the end of a child process.
            stack.callback(Finalize(None, self.end, exitpriority=100).cancel)
            stack.callback(self._at_end_of_thread().detach)
            self.open, self._scope, self._leave = step, scope, stack.pop_all()
            self._earlier_calls, scope.calls_before_step = scope.calls_before_step, set()
            self._early = early

    def _at_end_of_thread(self) -> weakref.finalize[Any, Any]:
        """End the step when its thread ends. No other thread can take its modes off the stack."""
        sign = vars(self._per_thread).setdefault("sign", set())
        ending = weakref.finalize(sign, self.end)
        ending.atexit = False
        return ending

    def _putenv(self, putenv: Callable[..., None], name: Any, value: Any) -> None:
        """Set a variable. If it is the one in which pytest names the test, end the step."""
        putenv(name, value)
        if os.fsdecode(name) == "PYTEST_CURRENT_TEST":
            self.end()

    def end(self) -> None:
        step, scope, self._scope = self.open, self._scope, None
        if step and scope:
            name = _name(step.root)
            if self._earlier_calls or (self._early and not step.between.backward_passes):
                scope.skip(name, _FED_FROM_BEFORE)
            with scope.listing_errors(name, is_a_step=True):
                if not self._early or step.status.failure or step.uses_early_results():
                    scope.store(name, step.end(scope.sink.seeded()))
            step.stop()
            for optimizer in step.scheduled.intersection(scope.histories):
                scope.histories[optimizer].scheduled = True
        self._leave_if_ended()

    def _leave_if_ended(self) -> None:
        """Take an ended step's modes off torch's stacks, if no other mode lies on top of them."""
        ended = self.open and not self._scope and self.open.status.thread == threading.get_ident()
        if ended and (private.function_depth(), private.dispatch_depth()) == (1, 1):
            self.open = self._watched_call = None
            self._leave.close()

    def forked(self) -> None:
        """Stop the step in a forked child, so that only the parent stores it."""
        self._scope = None
        if self.open:
            self.open.stop()


def _is_a_plain_loss(module: nn.Module) -> bool:
    """Return whether it is one of torch's losses, and so another spelling of a function."""
    return type(module).__module__ == nn.MSELoss.__module__


def _name(root: nn.Module | None) -> str:
    return "step" if root is None else f"{type(unwrap(root)).__name__}.step"


def _nothing() -> None:
    """Stands for the model of a step that begins before any is called."""
