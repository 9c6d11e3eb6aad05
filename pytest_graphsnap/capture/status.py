"""Whose code is running at this moment: the model's, the backward pass's, or our own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from types import FrameType

from .pytorch import private


@dataclass(slots=True)
class Status:
    distributed: bool
    thread: int
    #: True while a recorded function, or our own code, is running.
    inside: bool = False
    in_backward: bool = False
    #: True inside the kernel of a custom operator.
    in_kernel: bool = False
    #: The frame that started the pass. Searches of the stack stop there.
    base_frame: FrameType | None = None
    #: The error that stopped the recording, in a live program that has to keep running.
    failure: Exception | None = None

    def is_our_thread(self) -> bool:
        """Return whether the caller runs in the session's thread, or in its backward pass."""
        return get_ident() == self.thread or self.in_backward

    def is_recording(self) -> bool:
        """Return whether the caller is code of the model whose operations are being recorded."""
        return not self.inside and self.is_our_thread()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run our own code: nothing is recorded, and `__torch_function__` is off."""
        with self.unrecorded(), private.no_torch_function():
            yield

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Run the program's code unrecorded. Tensor subclasses still work."""
        was_inside, self.inside = self.inside, True
        try:
            with private.no_dispatch_mode():
                yield
        finally:
            self.inside = was_inside
