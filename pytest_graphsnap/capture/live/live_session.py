"""A session that gives up on an error of its own, and lets the program run on."""

from __future__ import annotations

from typing import Any

from ...errors import CaptureError
from ...graph.snapshot import Snapshot
from ..model import checkpoint
from ..model.holdings import Holdings
from ..model.interface import Interface
from ..model.inventory import Inventory
from ..model.storage import note_storage
from ..session import Session
from .drawn_constants import leave_out_drawn
from .recorders import LiveAten, LiveFunctions, LiveTraining

__tracebackhide__ = True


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
