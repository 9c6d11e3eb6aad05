"""Finds out whether a call is a training step, and records it accordingly."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..graph.snapshot import Snapshot
from ..text.older.other_runs import STEP_AS_OPERATIONS, with_other_run
from .listener import Listener
from .model.reachability import training_state
from .request import Request
from .restore.random_state import RandomState

__tracebackhide__ = True


class _IsAStep(BaseException):
    """The call trains, and has to be recorded again from its start."""


class StepFinder(Listener):
    """Aborts a plain recording at the first backward pass or optimizer step."""

    def observing(self) -> AbstractContextManager[object]:
        thread = threading.get_ident()

        def stepping(*_: Any) -> None:
            if threading.get_ident() == thread:
                raise _IsAStep

        return register_optimizer_step_pre_hook(stepping)

    def before_backward(self) -> None:
        raise _IsAStep


def as_step_or_call(request: Request, record: Callable[[Request], Snapshot]) -> Snapshot:
    """Record the call as a training step if it is one, and otherwise as a plain call.

    The likelier is tried first, since a second run repeats any side effect that cannot be undone.
    """
    if request.step is not None:
        return record(request)
    given = {"model": request.model, "inputs": request.inputs, "kwargs": request.kwargs}
    if isinstance(request.model, nn.Module) or not training_state(given):
        with suppress(_IsAStep):
            return record(request)
    random, snapshot = RandomState(), record(replace(request, step=True))

    def as_plain_call() -> Snapshot:
        now = RandomState()
        random.restore()
        try:
            return record(replace(request, step=False))
        finally:
            now.restore()

    if not snapshot.main.step:
        return as_plain_call()
    return with_other_run(snapshot, STEP_AS_OPERATIONS, as_plain_call)
