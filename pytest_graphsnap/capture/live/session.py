"""A session that gives up on an error of its own, and lets the program run on."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ...errors import CaptureError
from ...graph.snapshot import Snapshot
from ...text import limits
from ..intercept.context import Context
from ..intercept.dispatch_mode import AtenRecorder
from ..intercept.function_mode import FunctionRecorder
from ..intercept.training_calls import TrainingCalls
from ..model import checkpoint
from ..model.holdings import Holdings
from ..model.interface import Interface
from ..model.inventory import Inventory
from ..model.storage import note_storage
from ..pytorch.functions import Function
from ..session import Session
from .noise import leave_out_noise

__tracebackhide__ = True
#: Room for what is added between two operations.
_MOST_NODES = limits.MAX_NODES - 5_000


class _Witness:
    """Stands in for a function, to tell afterwards whether it has run."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__, self.results, self.raised = function, list[Any](), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first, self.raised = not self.results, not self.results
        result = self.__wrapped__(*args, **kwargs)
        self.results, self.raised = [result] if first else self.results, False
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def give_up(context: Context, error: Exception) -> None:
    context.status.failure = context.status.failure or error
    for tape in filter(None, (context.tape, context.joint)):
        tape.closed = True


def _contained(
    context: Context, record: Callable[[Any], Any], function: Any, args: Any, kwargs: Any
) -> Any:
    """Run the function exactly once, whatever becomes of recording it."""
    if len(context.tape.nodes) + len(context.joint.nodes if context.joint else ()) > _MOST_NODES:
        give_up(context, CaptureError(f"it runs more than {_MOST_NODES:,} operations"))
    if context.tape.closed:
        return function(*args, **kwargs)
    witness = _Witness(function)
    try:
        return record(witness)
    except Exception as error:
        if witness.raised:
            raise
        give_up(context, error)
    return witness.results[0] if witness.results else function(*args, **kwargs)


class LiveFunctions(FunctionRecorder):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._tape.closed:
            return func(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)

    def record(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        record = partial(super().record, function, args=args, kwargs=kwargs)
        return _contained(self._context, record, func, args, kwargs)


class LiveAten(AtenRecorder):
    def _record(self, function: Function, func: Any, args: Any, kwargs: Any, inside: bool) -> Any:
        record = partial(super()._record, function, args=args, kwargs=kwargs, inside=inside)
        return _contained(self._context, record, func, args, kwargs)


class LiveTraining(TrainingCalls):
    def _handled(self, real: Any, handler: Callable[..., Any]) -> Any:
        def careful(real: Any, *args: Any, **kwargs: Any) -> Any:
            record = lambda witness: handler(witness, *args, **kwargs)  # noqa: E731
            return _contained(self._context, record, real, args, kwargs)

        return super()._handled(real, careful)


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
            leave_out_noise(tape)
        return Snapshot((self.recording(),), classes=holdings.classes())
