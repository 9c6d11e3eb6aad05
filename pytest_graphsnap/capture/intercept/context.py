"""What the interceptors of one session share."""

from __future__ import annotations

from dataclasses import dataclass

from ..status import Status
from ..tape.python_reads import Reads
from ..tape.tape import Tape
from ..training.joint_tape import JointTape
from ..weightless.shapes import Weightless
from .pending_work import PendingWork


@dataclass(frozen=True, slots=True)
class Context:
    status: Status
    tape: Tape
    reads: Reads
    pending: PendingWork
    #: With a backward pass.
    joint: JointTape | None
    #: Where some tensors are on the meta device.
    weightless: Weightless | None
