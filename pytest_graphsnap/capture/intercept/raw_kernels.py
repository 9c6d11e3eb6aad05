"""Records the tensors whose addresses or storages are taken, as to launch a Triton kernel."""

from __future__ import annotations

import sys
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
from ..pytorch.patch_table import Target, Wrapper
from ..tape.tape import Tape
from .context import Context


class Address(int):
    """A `data_ptr()` that takes its tensor out of the recorded launch if it proves to start none.

    That is so if it is compared with another, hashed, or only tested for alignment and dropped.
    """

    withdrawals: list[Callable[[], None]]
    _tested_at: tuple[int, int] | None = None

    def __mod__(self, other: int) -> int:
        self._tested_at = _instruction()
        return int(self) % other

    def __del__(self) -> None:
        if self._tested_at and self._tested_at == _instruction():
            self._withdraw()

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


def _instruction() -> tuple[int, int] | None:
    """Return where the code is that has made Python call a special method."""
    frame = sys._getframe(1).f_back
    return (id(frame.f_code), frame.f_lasti) if frame else None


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


class RawAccess:
    """Patches `data_ptr` and the storage getters. No mode is active in a custom backward."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._launches: dict[int, _Launch] = {}

    def patches(self) -> dict[Target, Wrapper]:
        targets = (Target.DATA_PTR, Target.UNTYPED_STORAGE, Target.STORAGE)
        return dict.fromkeys(targets, self._observed)

    def _observed(self, original: Any) -> Callable[[torch.Tensor], Any]:
        status = self._context.status

        def access(tensor: torch.Tensor) -> Any:
            with private.no_torch_function():
                result = original(tensor)
            if not status.is_recording() or called_by_torch() or private.current_transform():
                return result
            with status.aside():
                withdrawals = self._take(tensor)
            if type(result) is int:
                result = Address(result)
                result.withdrawals = withdrawals
            return result

        return access

    def _take(self, tensor: torch.Tensor) -> list[Callable[[], None]]:
        """Add a tensor to each tape's current launch. Return callbacks that take it out again."""
        context = self._context
        withdrawals: list[Callable[[], None]] = []
        tapes: list[Tape] = [] if context.status.in_backward else [context.tape]
        if context.joint:
            context.joint.locate()
            tapes.append(context.joint)
        for tape in tapes:
            operand, launch = tape.operand(tensor), self._launches.get(id(tape))
            if launch is None or launch.index != len(tape.nodes) - 1:
                launch = self._launches[id(tape)] = _Launch(tape)
            launch.take(operand)
            withdrawals.append(partial(launch.withdraw, operand))
        context.tape.before_write(tensor)
        return withdrawals
