"""Records the tensors whose addresses are taken, as Triton and ctypes do to launch a kernel."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...graph.gaps import RAW_KERNEL
from ...graph.tags import Flag, Tags, Writes
from ...graph.values import Operand
from ..pytorch import private
from ..pytorch.frames import called_by_torch
from ..tape.tape import Tape
from .context import Context


class Address(int):
    """One that is compared or hashed only serves to tell tensors apart, and launches nothing."""

    withdrawals: list[Callable[[], None]]

    def __eq__(self, other: object) -> bool:
        for address in (self, other) if isinstance(other, Address) else ():
            address._withdraw()
        return int(self) == (int(other) if isinstance(other, Address) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        self._withdraw()
        return hash(int(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def _withdraw(self) -> None:
        while self.withdrawals:
            self.withdrawals.pop()()


class _Launch:
    """The addresses that were taken with no operation in between, as one node."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self.index = tape, tape.add("gap", (RAW_KERNEL,), {}).index
        self._taken: list[Operand] = []

    def take(self, operand: Operand) -> None:
        self._taken.append(operand)
        self._write()

    def withdraw(self, operand: Operand) -> None:
        if not self._tape.closed:
            self._taken.remove(operand)
            self._write()

    def _write(self) -> None:
        operands, node = list(dict.fromkeys(self._taken)), self._tape.nodes[self.index]
        tags: Tags = (Flag.EFFECT, *(Writes(at + 1) for at in range(len(operands))))
        node = node.calling("gap", RAW_KERNEL, *operands) if operands else node.calling("unused")
        self._tape.nodes[self.index] = replace(node, tags=tags if operands else ())


def data_ptr(context: Context) -> Callable[[torch.Tensor], int]:
    """Return a `data_ptr` for all tensors. No mode is in force in a custom backward."""
    original, status = torch.Tensor.data_ptr, context.status
    launches: dict[int, _Launch] = {}

    def take(tape: Tape, tensor: torch.Tensor) -> Callable[[], None]:
        operand, launch = tape.operand(tensor), launches.get(id(tape))
        if launch is None or launch.index != len(tape.nodes) - 1:
            launch = launches[id(tape)] = _Launch(tape)
        launch.take(operand)
        return partial(launch.withdraw, operand)

    def address_of(tensor: torch.Tensor) -> int:
        with private.no_torch_function():
            address = Address(original(tensor))
        ours = threading.get_ident() == status.thread or status.in_backward
        if not ours or status.inside or called_by_torch() or private.current_transform():
            return int(address)
        tapes: list[Tape] = [] if status.in_backward else [context.tape]
        with status.aside():
            if context.joint:
                context.joint.locate()
                tapes.append(context.joint)
            address.withdrawals = [take(tape, tensor) for tape in tapes]
            context.tape.before_write(tensor)
        return address

    return address_of
