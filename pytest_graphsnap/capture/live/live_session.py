"""A session for a running program, which must go on whatever becomes of the recording.

In an open step, its recorders also let through the operations that are no part of the step.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ...errors import CaptureError
from ...graph.snapshot import Snapshot
from ..intercept.dispatch_mode import AtenRecorder
from ..intercept.function_mode import FunctionRecorder
from ..intercept.training_calls import TrainingCalls
from ..model import checkpoint, walk
from ..model.holdings import Holdings
from ..model.interface import Interface
from ..model.inventory import Inventory
from ..model.storage import note_storage
from ..pytorch.functions import Function, Kind, identify
from ..session import Session
from .between_calls import BetweenCalls
from .drawn_constants import leave_out_drawn
from .giving_up import run_once

__tracebackhide__ = True


class LiveFunctions(FunctionRecorder):
    between: BetweenCalls | None = None

    def record(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        record = partial(super().record, function, args=args, kwargs=kwargs)
        return run_once(self._context, record, func, args, kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        between, kwargs = self.between, kwargs or {}
        if self._tape.closed:
            return func(*args, **kwargs)
        if between and not self._status.inside and between.is_now():
            if (function := identify(func)).kind is Kind.QUERY:
                return func(*args, **kwargs)
            if not between.takes_part(func, args, kwargs, func in self._special):
                return between.run_unrecorded(func, args, kwargs)
            args = between.with_data_as_tensor(function, args)
        return super().__torch_function__(func, types, args, kwargs)


class LiveAten(AtenRecorder):
    between: BetweenCalls | None = None

    def _record(self, function: Function, func: Any, args: Any, kwargs: Any, inside: bool) -> Any:
        # Some of the program's own work reaches only this mode, as when a worker's batch arrives.
        if self.between and not inside and self.between.is_now():
            operands = walk.leaves([args, [*kwargs.values()]])
            if not self.between.reads_the_step(operands):
                return func(*args, **kwargs)
        record = partial(super()._record, function, args=args, kwargs=kwargs, inside=inside)
        return run_once(self._context, record, func, args, kwargs)


class LiveTraining(TrainingCalls):
    def _handled(self, real: Any, handler: Callable[..., Any]) -> Any:
        def careful(real: Any, *args: Any, **kwargs: Any) -> Any:
            record = lambda spy: handler(spy, *args, **kwargs)  # noqa: E731
            return run_once(self._context, record, real, args, kwargs)

        return super()._handled(real, careful)

    def _hooked(self, stepping: Callable[..., None]) -> AbstractContextManager[object]:
        """Keep the hook for the watcher to call: a step may begin while torch runs its hooks."""
        self.stepping = stepping
        return nullcontext()


class LiveSession(Session):
    aten_recorder = LiveAten
    function_recorder = LiveFunctions
    training_calls = LiveTraining

    def __init__(self, model: Any, interface: Interface, step: bool = False) -> None:
        holdings = Holdings(model, interface.values)
        modules = holdings.all_modules()
        own, given = Inventory(), Inventory()
        for inventory in (own, given):
            inventory.skip([*modules, *holdings.wrappers])
        for module in modules:
            own.watch_module(module)
        holdings.hold_found(own)
        for name, value in interface.values.items():
            given.watch(value, (name, ()))
        super().__init__(holdings, interface, (own, given), step=step)
        if self.on_meta:
            raise CaptureError("it runs on the meta device")

    def snapshot(self, seeded: bool) -> Snapshot:
        if self.status.failure:
            raise self.status.failure
        holdings = self.tape.holdings
        # FSDP's `state_dict()` communicates, and moves the weights.
        sharded = any("FSDP" in type(module).__name__ for module in holdings.all_modules())
        if checkpoint.may_differ(holdings) and not (sharded or self.step):
            checkpoint.note(holdings, None, None)
        note_storage(holdings)
        self.tape.outside.tables.settle_evident()
        for tape in () if seeded else filter(None, (self.tape, self.joint)):
            leave_out_drawn(tape)
        return Snapshot((self.recording(),), classes=holdings.classes())
