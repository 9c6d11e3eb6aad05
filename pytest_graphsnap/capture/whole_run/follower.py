"""Decides which parts of a run are followed, and hands their trace on in pieces.

Following every operation is slow, so it is done in *windows*. One is open in each of the first
steps, and another opens whenever the program runs a line for the first time or builds a model. A
window closes at the next step, or once a model has been called a few times. Gradients, weights and
settings are also taken at ever rarer later steps, so a trace grows with the logarithm of the run.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from multiprocessing.util import Finalize
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from ...graph.node import Source
from ...graph.run_trace import BACKWARD, FOLLOWED_STEPS, UPDATE, Moment, Role, RunTrace, Shown
from ..intercept.session_patches import without_compiling
from ..model import walk
from ..model.holdings import unwrap
from ..pytorch import frames, private
from ..pytorch.patch_table import Target, Wrapper, patched
from .common_draws import CommonDraws
from .common_weights import CommonWeights
from .projections import fingerprint, has_values
from .shown_values import returned_by, shown_by
from .training_settings import TrainingSettings, call_wrappers
from .value_log import ValueLog
from .value_mode import ValueMode

__tracebackhide__ = True
#: A window closes after so many calls of one kind, or so many values.
_MOST_CALLS, _MOST_IN_A_WINDOW = 8, 30_000
#: After so many steps and values in one script or test, the first steps open no more windows.
_FEWEST_STEPS, _MOST_FOR_STEPS = 3, 1_500
#: `--max-calls` waits for so many calls for the step that has begun.
_MOST_IN_A_STEP = 256
_MOST_OUTPUTS, _MOST_SETTLED = 16, 1_024


class Lines(Protocol):
    """What tells the follower of each line of the project that runs for the first time."""

    calls_with_new_lines: int

    def project_file(self, file: str) -> str | None:
        """Return a file's name in the project, or None if it is no part of that."""

    def pause(self, paused: bool) -> None: ...


class TraceSink(Protocol):
    def scope(self) -> Hashable:
        """Return what is running now, such as a test. Each scope has a trace of its own."""

    def traced(self, scope: Any, piece: RunTrace) -> None: ...

    def lost(self, scope: Any, reason: str) -> None:
        """Note that the run could not be followed."""


class _Run:
    """The state of one script or test."""

    def __init__(self, follower: Follower, lines: Lines, scope: Hashable) -> None:
        self.scope, self.piece = scope, RunTrace()
        self.log, self.weights = ValueLog(lines.project_file), CommonWeights()
        self.settings = TrainingSettings()
        self.mode = ValueMode(self.log, self.weights, follower.after_operation)
        self.models: Any = WeakIdKeyDictionary()
        self.optimizers: Any = WeakIdKeyDictionary()
        #: The calls in this window by kind, and the number of values before it.
        self.calls: Counter[Hashable] = Counter()
        self.window_start = 0
        #: How many of the first steps have had a window.
        self.followed = 1
        #: The model calls since the first with gradients in this step.
        self.calls_in_step = 0
        #: The kinds of call whose latest one could not have reached a new line.
        self.settled: set[Hashable] = set()


class Follower:
    def __init__(
        self, sink: TraceSink, lines: Lines, seed: int | None, starts: bool = False
    ) -> None:
        """With a `seed`, draws and initial weights are replaced by common ones.

        With `starts`, the distributions of the program's own initial weights are noted.
        """
        self._sink, self._lines, self._starts = sink, lines, starts
        self._draws = None if seed is None else CommonDraws(seed, self._purpose)
        self._run = _Run(self, lines, None)
        self._runs: dict[Hashable, _Run] = {}
        self._thread, self._failed, self._busy = threading.get_ident(), False, False
        self._finalizer: Any = None

    @contextmanager
    def following(self) -> Iterator[None]:
        wrappers: dict[Target, Wrapper] = {
            Target.OPTIMIZER_INIT: self._then(self._made),
            Target.SCHEDULER_FIRST_STEP: self._then(self._scheduled),
            Target.BACKWARD: self._differentiating,
            Target.PUTENV: self._then(self._variable_set),
            **call_wrappers(self._called),
        }
        with ExitStack() as stack:
            stack.enter_context(without_compiling())
            stack.enter_context(patched(wrappers))
            stack.enter_context(register_module_parameter_registration_hook(self._registered))
            stack.enter_context(register_optimizer_step_pre_hook(self._stepping))
            stack.enter_context(register_optimizer_step_post_hook(self._stepped))
            if self._draws:
                stack.enter_context(self._draws.steering())
            stack.callback(self.finish)
            self.new_line()
            yield

    # What the watcher and the line tracer tell.

    @property
    def step(self) -> int:
        return self._run.log.step

    def is_in_a_step(self) -> bool:
        return 0 < self._run.calls_in_step < _MOST_IN_A_STEP

    def is_training(self) -> bool:
        return self._run.settings.has_optimizer()

    def modes(self) -> int:
        """Return how many of the dispatch modes in force are ours."""
        return int(self._run.mode.is_on_the_stack())

    def new_line(self, frame: FrameType | None = None) -> Moment:
        """Callback for a line of the project that runs for the first time."""
        if not self._busy and threading.get_ident() == self._thread:
            with self._working() as run:
                self._open()
                run.settled.clear()
                if frame:
                    self._show(frame, frame.f_lineno, shown_by(frame))
        return Moment(self.step, self._run.log.count)

    def first_return(self, frame: FrameType, result: Any) -> None:
        """Callback for a function of the project that returns to a library for the first time."""
        if not self._busy and threading.get_ident() == self._thread:
            with self._aside():
                self._show(frame, frame.f_code.co_firstlineno, returned_by(frame, result))

    def _show(self, frame: FrameType, line: int, found: Iterator[tuple[str, torch.Tensor]]) -> None:
        if self._run.mode.has_seen_a_model and not self._run.mode.in_model:
            source = self._lines.project_file(frame.f_code.co_filename) or "", line
            self._run.piece.shown += [Shown(self.step, source, n, fingerprint(t)) for n, t in found]

    def call(self, module: nn.Module, kind: Hashable, run: Callable[[], Any]) -> Any:
        """Run an outermost call of a model, and note its output."""
        with self._working() as state:
            self._meet(state, module)
            state.settings.calling_model(self._stack)
            if state.calls_in_step or (torch.is_grad_enabled() and self.is_training()):
                state.calls_in_step += 1
            state.calls[id(module), kind] += 1
            if state.calls[id(module), kind] > _MOST_CALLS:
                self._close(finished=False)
        state.mode.in_model = state.mode.has_seen_a_model = True
        key, before = (id(module), kind), self._lines.calls_with_new_lines
        self._lines.pause(key in state.settled)
        try:
            output = run()
        finally:
            state.mode.in_model = False
            self._lines.pause(False)
        if before == self._lines.calls_with_new_lines and len(state.settled) < _MOST_SETTLED:
            state.settled.add(key)
        if state.mode.is_on:
            with self._working():
                tensors = [each for _, each in walk.tensors(output) if has_values(each)]
                for tensor in tensors[:_MOST_OUTPUTS]:
                    state.log.mark(state.log.value_of(tensor, state.log.frames()), Role.OUTPUT)
        return output

    def after_operation(self, error: Exception | None) -> None:
        if error:
            self._give_up(error)
        elif self._run.log.count - self._run.window_start > _MOST_IN_A_WINDOW:
            self._close(finished=False)

    def finish(self, cut_short: bool = False) -> None:
        """Hand on the last piece of the current script or test, with the weights that it leaves."""
        run = self._run
        if run.mode.has_seen_a_model and not (run.piece.ended or self._failed):
            with self._aside():
                for optimizer in [] if cut_short else list(run.optimizers):
                    self._take_weights(optimizer, gradients=False)
                run.piece.noted += run.settings.of_run()
                run.piece.ended, run.piece.cut_short = True, cut_short
                self._close(finished=not cut_short, always=True)
        run.mode.is_on = False
        run.mode.suspend()

    def forked(self) -> None:
        """Leave the parent's trace to the parent. The child has one only if it calls a model."""
        self._run.mode.is_on = False
        self._run.mode.suspend()
        self._thread, self._finalizer, self._runs = threading.get_ident(), None, {}
        self._run = _Run(self, self._lines, None)

    # Windows.

    def _open(self, without_a_break: bool = False) -> None:
        """Open a window. Unless one has just closed, tensors may have changed out of our sight."""
        run = self._run
        if not (run.mode.is_on or self._failed or torch.utils.data.get_worker_info()):
            if not without_a_break:
                run.log.forget()
            run.calls.clear()
            run.window_start, run.mode.is_on = run.log.count, True

    def _close(self, finished: bool, always: bool = False) -> None:
        """Close the window, and hand on its values. With `always`, do so even if none is open.

        `finished` says that a value which nothing has used yet counts as a result.
        """
        run = self._run
        if run.mode.is_on or always:
            run.mode.is_on = False
            run.piece.values, run.piece.steps = run.log.take(finished), run.log.step
            run.piece.followed = run.followed
            self._sink.traced(run.scope, run.piece)
            run.piece = RunTrace(ended=run.piece.ended, cut_short=run.piece.cut_short)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Do work of our own, which no mode sees, and whose errors do not reach the program."""
        was_busy, self._busy = self._busy, True
        try:
            with private.no_dispatch_mode(), private.no_torch_function():
                yield
        except Exception as error:
            self._give_up(error)
        finally:
            self._busy = was_busy

    @contextmanager
    def _working(self) -> Iterator[_Run]:
        """As `_aside`, after switching to the state of the current script or test.

        On exit, push our dispatch mode if a window is open, and else pop it.
        """
        ours = threading.get_ident() == self._thread
        if ours and (scope := self._sink.scope()) != self._run.scope:
            self._enter_scope(scope)
        with self._aside():
            yield self._run
        if not ours or private.current_autograd_node():  # The engine would restore the stack.
            return
        if not self._run.mode.is_on:
            self._run.mode.suspend()
        elif not private.dispatch_depth():  # Another mode's owner expects to find it on top.
            self._run.mode.resume()

    def _enter_scope(self, scope: Hashable) -> None:
        self.finish()
        self._run = self._runs.get(scope) or _Run(self, self._lines, scope)
        self._run.piece.ended = False
        # A test goes on after its shared fixtures, so keep the latest few.
        self._runs = dict([*self._runs.items(), (scope, self._run)][-4:])
        if self._draws:
            self._draws.begin_step(self.step)
        self._open()

    def _give_up(self, error: Exception) -> None:
        if not self._failed:
            self._sink.lost(self._run.scope, f"following its values raised {error!r}")
        self._failed, self._run.mode.is_on = True, False

    # What the patches and hooks tell.

    def _then(self, callback: Callable[..., None]) -> Wrapper:
        def wrap(real: Any) -> Any:
            @wraps(real)
            def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = real(first, *args, **kwargs)
                if not self._busy:
                    callback(first, *args)
                return result

            return call

        return wrap

    def _stack(self) -> tuple[Source, ...]:
        return self._run.log.stack(self._run.log.frames())

    def _made(self, optimizer: Optimizer, *_: Any) -> None:
        self._run.settings.made(optimizer, self._stack())

    def _scheduled(self, scheduler: Any) -> None:
        self._run.settings.scheduled(scheduler, self._stack())

    def _called(self, text: str) -> None:
        if self.step < FOLLOWED_STEPS:
            self._run.settings.called(text, self._stack())

    def _variable_set(self, name: Any, value: Any) -> None:
        """Callback for `os.putenv`. End the trace of a test when pytest sets up the next."""
        if os.fsdecode(name) == "PYTEST_CURRENT_TEST" and os.fsdecode(value).endswith("(setup)"):
            self.finish()
            self._run = _Run(self, self._lines, None)
            if self._draws:
                self._draws.begin_test()

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not self._busy:
            with self._working() as run:
                run.weights.registered(parameter)
                self._open()

    def _purpose(self, tensor: torch.Tensor | None) -> str:
        """Return what a draw is for, so that another initialiser or evaluation shifts no batch."""
        if tensor is not None and self._run.weights.is_parameter(tensor):
            return "weights"
        models = list(self._run.models)
        return "training" if not models or any(each.training for each in models) else "evaluation"

    def _meet(self, run: _Run, module: nn.Module) -> None:
        """Name the parameters of a model that is new, and give them their common values."""
        if self._finalizer is None:  # Unlike `atexit`, this also runs at the end of a child.
            self._finalizer = Finalize(None, self.finish, exitpriority=100)
        if module in run.models:
            return
        model = unwrap(frames.calling_model(module) or module)
        run.models[module] = None
        for name, parameter in list(run.weights.name(model)):
            if self._starts:
                run.piece.starts[name] = run.weights.start(parameter)
            if self._draws:
                with self._draws.natively():
                    run.log.forget(run.weights.replace(name, parameter))

    def _differentiating(self, real: Any) -> Any:
        @wraps(real)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if private.current_autograd_node():
                return real(tensors, *args, **kwargs)  # type: ignore[no-any-return]
            with self._working() as run:
                for loss in filter(has_values, walk.leaves(tensors)) if run.mode.is_on else ():
                    run.mode.losses.append(run.log.value_of(loss, run.log.frames()).index)
                    run.log.use(run.mode.losses[-1])
            if self.is_training() and private.dispatch_depth() == self.modes():
                run.mode.suspend()  # It would only note which tensors are overwritten.
            real(tensors, *args, **kwargs)
            with self._working():
                for weight in list(run.weights.names) if run.mode.is_on else ():
                    if weight.grad is not None and has_values(weight.grad):
                        run.log.overwritten(weight.grad, BACKWARD, run.mode.losses)
            if not (self.is_training() or run.mode.in_model):  # It updates its weights by hand.
                self._stepped(None)

        return backward

    def _stepping(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """Let torch's own optimizers run at full speed. Their weights are taken afterwards."""
        has_closure = any(map(callable, (*args, *kwargs.values())))
        if type(optimizer).__module__.startswith("torch.optim") and not has_closure:
            self._lines.pause(True)
            if threading.get_ident() == self._thread and private.dispatch_depth() == self.modes():
                self._run.mode.suspend()

    def _stepped(self, optimizer: Optimizer | None, *_: Any) -> None:
        """End a step, and take its gradients and weights if it is followed or its turn has come."""
        if not self._busy:
            self._end_step(optimizer)
        self._lines.pause(False)

    def _end_step(self, optimizer: Optimizer | None) -> None:
        with self._working() as run:
            step = run.log.step
            is_due = _is_sampled(step)
            if optimizer is not None:
                run.optimizers[optimizer] = None
                run.settings.stepped(optimizer)
                if is_due or run.mode.is_on:
                    self._take_weights(optimizer, gradients=True)
            was_open = run.mode.is_on
            # What is made before the first step may be meant for a much later one.
            self._close(finished=step > 0, always=is_due)
            run.log.step, run.calls_in_step, run.mode.losses = step + 1, 0, []
            if self._draws:
                self._draws.begin_step(step + 1)
            has_room = step + 1 < _FEWEST_STEPS or run.log.count < _MOST_FOR_STEPS
            if step + 1 <= FOLLOWED_STEPS and has_room:
                run.followed = step + 2
                self._open(without_a_break=was_open)

    def _take_weights(self, optimizer: Optimizer, gradients: bool) -> None:
        run, log = self._run, self._run.log
        if not run.mode.is_on:
            log.forget()
        stack = log.frames()
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            name, weight = run.weights.names.get(parameter, ""), private.local_part(parameter)
            if not has_values(weight):
                continue
            made_from: tuple[int, ...] = ()
            if gradients and parameter.grad is not None:
                dense = private.local_part(parameter.grad).to_dense()
                before = log.known(dense)
                sources = (before.index,) if before else tuple(run.mode.losses)
                gradient = log.add(dense, BACKWARD, stack, operands=sources, name=name)
                gradient.role, made_from = Role.GRADIENT, (gradient.index,)
            log.overwritten(weight, UPDATE)
            log.add(weight, UPDATE, stack, operands=made_from, name=name).role = Role.WEIGHT
        run.piece.noted += run.settings.of_optimizer(optimizer, log.step, run.weights.names)


def _is_sampled(step: int) -> bool:
    """Return True for each of the first steps, and then for four steps in each doubling."""
    return step < FOLLOWED_STEPS or step % (1 << (step.bit_length() - 3)) == 0
