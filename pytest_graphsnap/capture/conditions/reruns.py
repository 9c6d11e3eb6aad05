"""Runs the test's call again on other inputs, to record it or only to watch it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...errors import CaptureError
from ...graph.conditions import Raises, Unrecorded
from ...graph.snapshot import Snapshot
from ..request import Request
from ..session import withheld
from ..tape.output_structure import exhausted
from .model_modes import NotSettable
from .other_inputs import Inputs

__tracebackhide__ = True
Recorder = Callable[[Request], Snapshot]
Contexts = Sequence[AbstractContextManager[Any]]


@dataclass(frozen=True)
class Recorded:
    snapshot: Snapshot
    #: Tells a session's listeners, such as coverage, that the file holds this run.
    announce: Callable[[], None]


Rerun = Recorded | Raises | Unrecorded


class _Returned(BaseException):
    """Ends a run whose graph is not wanted."""


@contextmanager
def _entered(contexts: Contexts) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for context in contexts:
            stack.enter_context(context)
        yield


class Reruns:
    """Each method takes tensors for those of `inputs`, and contexts to enter `around` the run."""

    def __init__(self, request: Request, inputs: Inputs, record: Recorder) -> None:
        self._inputs, self._record = inputs, record
        self._request = Request(
            request.model,
            warmup=request.warmup,
            backward=request.backward,
            split_bias=request.split_bias,
            focus=request.focus,
            checkpoint=request.checkpoint,
        )

    def returns(
        self, tensors: list[torch.Tensor], around: Contexts = (), within: Contexts = ()
    ) -> bool:
        """Return whether the call returns. `within` is entered inside the session."""

        def through(call: Callable[[], Any]) -> None:
            with _entered(within):
                exhausted(call())
            raise _Returned

        request = replace(self._request, warmup=0, focus=(), through=through)
        try:
            with suppress(Exception), _entered(around):
                self._record(self._inputs.call(request, tensors))
        except _Returned:
            return True
        return False

    def record(self, tensors: list[torch.Tensor], around: Contexts = (), **fields: Any) -> Rerun:
        """Record the call, with these fields of its request changed. It never raises."""
        try:
            with _entered(around), withheld() as announce:
                request = self._inputs.call(replace(self._request, **fields), tensors)
                return Recorded(self._record(request), announce)
        except NotSettable as error:
            return Unrecorded(str(error))
        except CaptureError:  # Its message may name a file of this machine.
            return Unrecorded("the call cannot be traced under this condition")
        except Exception as error:
            return Raises(type(error).__name__)
