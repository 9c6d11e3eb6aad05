"""The patches and hooks by which the follower hears of steps, new parameters and the next test."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ...graph.run_trace import BACKWARD, FOLLOWED_STEPS
from ..model import walk
from ..pytorch import private
from ..pytorch.patch_table import Target, Wrapper, patched
from .projections import has_values
from .training_settings import call_wrappers
from .windows import Windows

__tracebackhide__ = True
#: After so many steps and values in one script or test, the first steps open no more windows.
_FEWEST_STEPS, _MOST_FOR_STEPS = 3, 1_500


class ProgramHooks:
    def __init__(self, windows: Windows, pause: Callable[[bool], None]) -> None:
        """`pause` stops and resumes the tracing of lines."""
        self._windows, self._pause = windows, pause

    @contextmanager
    def installed(self) -> Iterator[None]:
        wrappers: dict[Target, Wrapper] = {
            Target.OPTIMIZER_INIT: self._then(self._made_optimizer),
            Target.SCHEDULER_FIRST_STEP: self._then(self._made_scheduler),
            Target.BACKWARD: self._differentiating,
            Target.PUTENV: self._then(self._variable_set),
            **call_wrappers(self._clipped_or_scaled),
        }
        with (
            patched(wrappers),
            register_module_parameter_registration_hook(self._registered),
            register_optimizer_step_pre_hook(self._stepping),
            register_optimizer_step_post_hook(self._stepped),
        ):
            yield

    def _then(self, callback: Callable[..., None]) -> Wrapper:
        """Return a patch that runs the real function, and then gives `callback` its arguments."""

        def wrap(real: Any) -> Any:
            @wraps(real)
            def call(first: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = real(first, *args, **kwargs)
                if not self._windows.is_busy:
                    callback(first, *args)
                return result

            return call

        return wrap

    def _made_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        run = self._windows.run
        run.settings.made(optimizer, run.stack())

    def _made_scheduler(self, scheduler: Any) -> None:
        run = self._windows.run
        run.settings.scheduled(scheduler, run.stack())

    def _clipped_or_scaled(self, text: str) -> None:
        run = self._windows.run
        if run.log.step < FOLLOWED_STEPS:
            run.settings.called(text, run.stack())

    def _variable_set(self, name: Any, value: Any) -> None:
        """Callback for `os.putenv`. End the trace of a test when pytest sets up the next."""
        if os.fsdecode(name) == "PYTEST_CURRENT_TEST" and os.fsdecode(value).endswith("(setup)"):
            self._windows.begin_test()

    def _registered(self, module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not self._windows.is_busy:
            with self._windows.working() as run:
                run.weights.registered(parameter)
                self._windows.open()

    def _differentiating(self, real: Any) -> Any:
        """Wrap `backward` to log the losses and gradients. Without an optimizer it ends a step."""

        @wraps(real)
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if private.current_autograd_node():
                return real(tensors, *args, **kwargs)  # type: ignore[no-any-return]
            with self._windows.working() as run:
                for loss in filter(has_values, walk.leaves(tensors)) if run.mode.is_on else ():
                    run.mode.losses.append(run.log.value_of(loss, run.log.frames()).index)
                    run.log.use(run.mode.losses[-1])
            if run.settings.has_optimizer():
                self._suspend_mode()  # It would only note which tensors are overwritten.
            real(tensors, *args, **kwargs)
            with self._windows.working():
                for weight in list(run.weights.names) if run.mode.is_on else ():
                    if weight.grad is not None and has_values(weight.grad):
                        run.log.overwritten(weight.grad, BACKWARD, run.mode.losses)
            if not (self._windows.run.settings.has_optimizer() or run.mode.in_model):
                self._stepped(None)  # The program updates its weights by hand.

        return backward

    def _stepping(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        """Let torch's own optimizers run at full speed. Their weights are taken afterwards."""
        has_closure = any(map(callable, (*args, *kwargs.values())))
        if type(optimizer).__module__.startswith("torch.optim") and not has_closure:
            self._pause(True)
            if self._windows.is_our_thread():
                self._suspend_mode()

    def _suspend_mode(self) -> None:
        """Take our dispatch mode off the stack, unless another mode is in force."""
        mode = self._windows.run.mode
        if private.dispatch_depth() == int(mode.is_on_the_stack()):
            mode.suspend()

    def _stepped(self, optimizer: Optimizer | None, *_: Any) -> None:
        if not self._windows.is_busy:
            self._end_step(optimizer)
        self._pause(False)

    def _end_step(self, optimizer: Optimizer | None) -> None:
        """Log the weights if they are due, close the window, and open one for an early step."""
        with self._windows.working() as run:
            step = run.log.step
            is_due = _is_sampled(step)
            if optimizer is not None:
                run.optimizers[optimizer] = None
                run.settings.stepped(optimizer)
                if is_due or run.mode.is_on:
                    run.take_weights(optimizer, gradients=True)
            was_open = run.mode.is_on
            # What is made before the first step may be meant for a much later one.
            self._windows.close(finished=step > 0, always=is_due)
            run.log.step, run.calls_in_step, run.mode.losses = step + 1, 0, []
            if self._windows.draws:
                self._windows.draws.begin_step(step + 1)
            has_room = step + 1 < _FEWEST_STEPS or run.log.count < _MOST_FOR_STEPS
            if step + 1 <= FOLLOWED_STEPS and has_room:
                run.followed = step + 2
                self._windows.open(without_a_break=was_open)


def _is_sampled(step: int) -> bool:
    """Return True for each of the first steps, and then for four steps in each doubling."""
    return step < FOLLOWED_STEPS or step % (1 << (step.bit_length() - 3)) == 0
