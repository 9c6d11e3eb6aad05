"""Keeps a `Traced` value for each tensor that is followed, and knows which tensor holds which."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ...graph.node import Source
from ...graph.run_trace import OUTSIDE, PARTS, UPDATE, Role, Traced
from .common_weights import fills
from .projections import fingerprint

_MOST_FRAMES = 4
#: A tensor that is filled piece by piece is taken to come from the last so many pieces.
_MOST_PARTS = 64


@dataclass(slots=True)
class _Contents:
    """What is known of one storage."""

    first_step: int
    #: The values of its views, by their place in it.
    views: dict[Hashable, Traced] = field(default_factory=dict)
    #: The values that were written into it, and the `op` for a view of them that is new to us.
    written: list[int] = field(default_factory=list)
    op: str = OUTSIDE


class ValueLog:
    def __init__(self, project_file: Callable[[str], str | None]) -> None:
        """`project_file` returns a file's name in the project, or None for any other file."""
        self._project_file = project_file
        self._storages: WeakKeyDictionary[Any, _Contents] = WeakKeyDictionary()
        self.step = self.count = 0
        #: The values that are new, or have a new name or role, since `take` was called.
        self._fresh: dict[int, Traced] = {}
        #: Those that nothing has used yet, each with the role that it has if nothing does.
        self._unused: dict[int, Role] = {}

    def frames(self) -> list[FrameType]:
        """Return the innermost frames of the project's own code."""
        found: list[FrameType] = []
        frame: FrameType | None = sys._getframe(1)
        while frame and len(found) < _MOST_FRAMES:
            if self._project_file(frame.f_code.co_filename):
                found.append(frame)
            frame = frame.f_back
        return found

    def stack(self, frames: Sequence[FrameType]) -> tuple[Source, ...]:
        return tuple((self._project_file(f.f_code.co_filename) or "", f.f_lineno) for f in frames)

    def add(
        self, tensor: torch.Tensor, op: str, frames: Sequence[FrameType], **more: Any
    ) -> Traced:
        """Return a new value, which the tensor holds from now on."""
        inexact = tensor.is_floating_point() or tensor.is_complex()
        epsilon = torch.finfo(tensor.dtype).eps if inexact else 0.0
        found = fingerprint(tensor)
        value = Traced(self.count, self.step, op, found, epsilon, self.stack(frames), **more)
        self.count += 1
        self._fresh[value.index] = self._contents(tensor).views[_place(tensor)] = value
        for operand in value.operands:
            self.use(operand)
        return value

    def use(self, index: int) -> None:
        self._unused.pop(index, None)

    def known(self, tensor: torch.Tensor) -> Traced | None:
        return self._contents(tensor).views.get(_place(tensor))

    def value_of(self, tensor: torch.Tensor, frames: Sequence[FrameType]) -> Traced:
        """Return the value that a tensor holds, named after a variable that holds the tensor."""
        contents = self._contents(tensor)
        value = self.known(tensor) or self.add(
            tensor, contents.op, frames, operands=tuple(contents.written)
        )
        if frames and not value.name:
            variables = frames[0].f_locals
            value.name = next((name for name, each in variables.items() if each is tensor), "")
            if value.name:
                self._fresh[value.index] = value
        return value

    def overwritten(self, tensor: torch.Tensor, op: str, sources: Sequence[int] = ()) -> list[int]:
        """Forget the views of a tensor's storage. Return its list of writes, to be added to.

        The earlier writes still count if this one, of the kind PARTS, covers only some of it.
        """
        contents = self._contents(tensor)
        kept = [] if fills(tensor) or op != PARTS else contents.written[-_MOST_PARTS:]
        contents.views, contents.written, contents.op = {}, [*kept, *sources], op
        return contents.written

    def forget(self, storages: Sequence[Any] | None = None) -> None:
        """Forget what these storages hold, or all of them: they have changed out of our sight."""
        for storage in list(self._storages) if storages is None else storages:
            if contents := self._storages.get(storage):
                op = UPDATE if contents.op == UPDATE else OUTSIDE
                self._storages[storage] = _Contents(contents.first_step, op=op)

    def is_carried(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is a whole storage that an earlier step made, as an average is."""
        return self._contents(tensor).first_step < self.step and fills(tensor)

    def mark(self, value: Traced, role: Role) -> None:
        """Give a value a role, unless it has one that says more than RESULT."""
        if value.role in (Role.NONE, Role.RESULT):
            value.role, self._fresh[value.index] = role, value

    def mark_if_unused(self, value: Traced, role: Role) -> None:
        self._unused[value.index] = role

    def take(self, finished: bool) -> dict[int, Traced]:
        """Return the fresh values. Unless `finished`, one that a tensor holds may still be used."""
        held = () if finished else list(self._storages.values())
        for value in (each for contents in held for each in contents.views.values()):
            self._unused.pop(value.index, None)
        for index, role in self._unused.items():
            self.mark(self._fresh[index], role)
        fresh, self._fresh, self._unused = self._fresh, {}, {}
        return fresh

    def _contents(self, tensor: torch.Tensor) -> _Contents:
        storage = tensor.untyped_storage()
        if (contents := self._storages.get(storage)) is None:
            contents = self._storages[storage] = _Contents(self.step)
        return contents


def _place(tensor: torch.Tensor) -> Hashable:
    """Return what is equal for two views with the same elements in the same order."""
    extent = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
    return tensor.storage_offset(), tensor.dtype, extent
