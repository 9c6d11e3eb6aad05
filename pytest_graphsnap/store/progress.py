"""Tells a person at a terminal that a slow capture or comparison is still going."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

#: Seconds before anything is shown.
PATIENCE = 3.0
#: The last one returns a new descriptor of the terminal, or None. pytest adds its own, since it
#: redirects standard error.
FINDERS: list[Callable[[], int | None]] = [lambda: os.dup(2) if os.isatty(2) else None]


@contextmanager
def showing_progress(doing: str) -> Iterator[None]:
    """Show what is being done and for how long, if it is slow and a terminal is watching."""
    if (terminal := FINDERS[-1]()) is None:
        yield
        return
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        if done.wait(PATIENCE):
            return
        with suppress(OSError):
            while not done.is_set():
                # Save the cursor, write with wrapping off, and go back: the line stays whole.
                text = f" {doing} ({time.monotonic() - start:.0f} s)"
                os.write(terminal, f"\x1b7\x1b[?7l{text}\x1b[K\x1b[?7h\x1b8".encode())
                done.wait(0.5)
            os.write(terminal, b"\x1b[K")

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(terminal)
