"""Runs the call on other inputs: to see whether it takes them, or to record it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...errors import CaptureError
from ...graph.conditions import Condition, Raises, Unrecorded
from ...graph.snapshot import Recording, Snapshot
from ..request import Request
from ..session import withheld
from ..tape.output_structure import exhausted
from .inputs import Axis, Inputs
from .settings import NotSettable

__tracebackhide__ = True
Record = Callable[[Request], Snapshot]
Setting = Sequence[AbstractContextManager[Any]]


@dataclass(frozen=True)
class Taken:
    snapshot: Snapshot
    #: Tells a session's listeners, such as coverage, that the file holds this run.
    count: Callable[[], None]

    def under(self, condition: Condition) -> Recording:
        main = self.snapshot.main
        step = main.step and main.step.outline()
        return Recording(main.forward, main.joint, condition=condition, step=step)


Outcome = Taken | Raises | Unrecorded


class _Returned(BaseException):
    """Ends a run whose graph is not wanted."""


@contextmanager
def _entered(setting: Setting) -> Iterator[None]:
    with ExitStack() as stack:
        for one in setting:
            stack.enter_context(one)
        yield


class Trials:
    def __init__(self, request: Request, inputs: Inputs, record: Record) -> None:
        self._inputs, self._record = inputs, record
        #: For the other conditions: graphs, and no measures.
        self.plain = Request(
            request.model,
            warmup=request.warmup,
            backward=request.backward,
            split_bias=request.split_bias,
            focus=request.focus,
            checkpoint=request.checkpoint,
        )
        self._tried: dict[frozenset[tuple[Axis, int]], bool] = {}

    def accepts(self, sizes: Mapping[Axis, int]) -> bool:
        if (key := frozenset(sizes.items())) not in self._tried:
            self._tried[key] = self.returns(self._inputs.resized(sizes))
        return self._tried[key]

    def returns(
        self, tensors: list[torch.Tensor], around: Setting = (), within: Setting = ()
    ) -> bool:
        """`around` is entered before the session, and `within` inside it."""

        def through(call: Callable[[], Any]) -> None:
            with _entered(within):
                exhausted(call())
            raise _Returned

        request = replace(self.plain, warmup=0, focus=(), through=through)
        try:
            with warnings.catch_warnings(action="ignore"), suppress(Exception), _entered(around):
                self._record(self._inputs.call(request, tensors))
        except _Returned:
            return True
        return False

    def recorded(
        self, request: Request, tensors: list[torch.Tensor], around: Setting = ()
    ) -> Outcome:
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                _entered(around),
                withheld() as count,
            ):
                return Taken(self._record(self._inputs.call(request, tensors)), count)
        except NotSettable as error:
            return Unrecorded(str(error))
        except CaptureError:  # Its message may name a file of this machine.
            return Unrecorded("the call cannot be traced under this condition")
        except Exception as error:
            return Raises(type(error).__name__)
