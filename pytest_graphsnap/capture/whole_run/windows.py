"""Decides which parts of a run are followed, and hands their trace on in pieces.

Following every operation is slow, so it is done in *windows*. One is open in each of the first
steps, and another opens whenever the program runs a line for the first time or builds a model. A
window closes at the next step, or once a model has been called a few times. Gradients, weights and
settings are also taken at ever rarer later steps, so a trace grows with the logarithm of the run.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...graph.node import Source
from ...graph.run_trace import BACKWARD, UPDATE, Role, RunTrace
from ..pytorch import private
from .common_draws import CommonDraws
from .common_weights import CommonWeights
from .projections import has_values
from .training_settings import TrainingSettings
from .value_log import ValueLog
from .value_mode import ValueMode

__tracebackhide__ = True
#: A window closes after so many values.
_MOST_IN_A_WINDOW = 30_000
#: A test goes on after its shared fixtures, so the state of the latest few scopes is kept.
_SCOPES_KEPT = 4


class TraceSink(Protocol):
    def scope(self) -> Hashable:
        """Return what is running now, such as a test. Each scope has a trace of its own."""

    def traced(self, scope: Any, piece: RunTrace) -> None: ...

    def lost(self, scope: Any, reason: str) -> None:
        """Note that the run could not be followed."""


class FollowedRun:
    """The state of one script or test."""

    def __init__(self, windows: Windows, scope: Hashable) -> None:
        self.scope, self.piece = scope, RunTrace()
        self.log, self.weights = ValueLog(windows.project_file), CommonWeights()
        self.settings = TrainingSettings()
        self.mode = ValueMode(self.log, self.weights, windows.after_operation)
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

    def stack(self) -> tuple[Source, ...]:
        """Return the innermost lines of the project that are running."""
        return self.log.stack(self.log.frames())

    def take_weights(self, optimizer: Optimizer, gradients: bool) -> None:
        """Add an optimizer's weights and settings to the trace and, if asked, the gradients."""
        log = self.log
        if not self.mode.is_on:
            log.forget()
        stack = log.frames()
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            name, weight = self.weights.names.get(parameter, ""), private.local_part(parameter)
            if not has_values(weight):
                continue
            made_from: tuple[int, ...] = ()
            if gradients and parameter.grad is not None:
                dense = private.local_part(parameter.grad).to_dense()
                before = log.known(dense)
                sources = (before.index,) if before else tuple(self.mode.losses)
                gradient = log.add(dense, BACKWARD, stack, operands=sources, name=name)
                gradient.role, made_from = Role.GRADIENT, (gradient.index,)
            log.overwritten(weight, UPDATE)
            log.add(weight, UPDATE, stack, operands=made_from, name=name).role = Role.WEIGHT
        self.piece.noted += self.settings.of_optimizer(optimizer, log.step, self.weights.names)


class Windows:
    """Holds the state of the script or test that is running, and opens and closes its windows."""

    def __init__(
        self, sink: TraceSink, project_file: Callable[[str], str | None], seed: int | None
    ) -> None:
        self._sink, self.project_file = sink, project_file
        self.draws = None if seed is None else CommonDraws(seed, self._purpose)
        self.run = FollowedRun(self, None)
        self._runs: dict[Hashable, FollowedRun] = {}
        #: True while we do work of our own, which no hook is to report.
        self.is_busy = False
        self._thread, self._failed = threading.get_ident(), False
        self._finalizer: Any = None

    def is_our_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def after_operation(self, error: Exception | None) -> None:
        if error:
            self._give_up(error)
        elif self.run.log.count - self.run.window_start > _MOST_IN_A_WINDOW:
            self.close(finished=False)

    def finish(self, cut_short: bool = False) -> None:
        """Hand on the last piece of the current script or test, with the weights that it leaves."""
        run = self.run
        if run.mode.has_seen_a_model and not (run.piece.ended or self._failed):
            with self.aside():
                for optimizer in [] if cut_short else list(run.optimizers):
                    run.take_weights(optimizer, gradients=False)
                run.piece.noted += run.settings.of_run()
                run.piece.ended, run.piece.cut_short = True, cut_short
                self.close(finished=not cut_short, always=True)
        run.mode.is_on = False
        run.mode.suspend()

    def finish_at_exit(self) -> None:
        if self._finalizer is None:  # Unlike `atexit`, this also runs at the end of a child.
            self._finalizer = Finalize(None, self.finish, exitpriority=100)

    def begin_test(self) -> None:
        self.finish()
        self.run = FollowedRun(self, None)
        if self.draws:
            self.draws.begin_test()

    def forked(self) -> None:
        """Leave the parent's trace to the parent. The child has one only if it calls a model."""
        self.run.mode.is_on = False
        self.run.mode.suspend()
        self._thread, self._finalizer, self._runs = threading.get_ident(), None, {}
        self.run = FollowedRun(self, None)

    def open(self, without_a_break: bool = False) -> None:
        """Open a window. Unless one has just closed, tensors may have changed out of our sight."""
        run = self.run
        if not (run.mode.is_on or self._failed or torch.utils.data.get_worker_info()):
            if not without_a_break:
                run.log.forget()
            run.calls.clear()
            run.window_start, run.mode.is_on = run.log.count, True

    def close(self, finished: bool, always: bool = False) -> None:
        """Close the window, and hand on its values. With `always`, do so even if none is open.

        `finished` says that a value which nothing has used yet counts as a result.
        """
        run = self.run
        if run.mode.is_on or always:
            run.mode.is_on = False
            run.piece.values, run.piece.steps = run.log.take(finished), run.log.step
            run.piece.followed = run.followed
            self._sink.traced(run.scope, run.piece)
            run.piece = RunTrace(ended=run.piece.ended, cut_short=run.piece.cut_short)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Do work of our own, which no mode sees, and whose errors do not reach the program."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            with private.no_dispatch_mode(), private.no_torch_function():
                yield
        except Exception as error:
            self._give_up(error)
        finally:
            self.is_busy = was_busy

    @contextmanager
    def working(self) -> Iterator[FollowedRun]:
        """As `aside`, after switching to the state of the current script or test.

        On exit, push our dispatch mode if a window is open, and else pop it.
        """
        ours = self.is_our_thread()
        if ours and (scope := self._sink.scope()) != self.run.scope:
            self._enter_scope(scope)
        with self.aside():
            yield self.run
        if not ours or private.current_autograd_node():  # The engine would restore the stack.
            return
        if not self.run.mode.is_on:
            self.run.mode.suspend()
        elif not private.dispatch_depth():  # Another mode's owner expects to find it on top.
            self.run.mode.resume()

    def _enter_scope(self, scope: Hashable) -> None:
        self.finish()
        self.run = self._runs.pop(scope) if scope in self._runs else FollowedRun(self, scope)
        self.run.piece.ended = False
        self._runs = dict([*self._runs.items(), (scope, self.run)][-_SCOPES_KEPT:])
        if self.draws:
            self.draws.begin_step(self.run.log.step)
        self.open()

    def _give_up(self, error: Exception) -> None:
        if not self._failed:
            self._sink.lost(self.run.scope, f"following its values raised {error!r}")
        self._failed, self.run.mode.is_on = True, False

    def _purpose(self, tensor: torch.Tensor | None) -> str:
        """Return what a draw is for, so that another initialiser or evaluation shifts no batch."""
        if tensor is not None and self.run.weights.is_parameter(tensor):
            return "weights"
        models = list(self.run.models)
        return "training" if not models or any(each.training for each in models) else "evaluation"
