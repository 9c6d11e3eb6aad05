"""Whose code is running at this moment: the model, the backward pass, or we."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from .pytorch import private


@dataclass(slots=True)
class Status:
    distributed: bool
    thread: int
    #: True while a recorded function, or our own code, is running.
    inside: bool = False
    in_backward: bool = False
    #: The frame that started the pass. Searches of the stack stop there.
    base_frame: FrameType | None = None

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Do work of our own, which is not recorded."""
        was_inside, self.inside = self.inside, True
        try:
            with private.no_dispatch_mode(), private.no_torch_function():
                yield
        finally:
            self.inside = was_inside
