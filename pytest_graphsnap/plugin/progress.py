"""Tells a person at a terminal that a slow capture or comparison is still going."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pytest

#: Seconds before anything is shown.
PATIENCE = 3.0


def _terminal(config: pytest.Config) -> int | None:
    """Return the descriptor that pytest itself writes to, if that is a terminal.

    While a test runs, pytest has redirected standard output, so the terminal is opened by name.
    """
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or not reporter.isatty or hasattr(config, "workerinput"):
        return None
    with suppress(OSError):
        return os.open("CON" if os.name == "nt" else "/dev/tty", os.O_WRONLY)
    return None


@contextmanager
def progress(config: pytest.Config, doing: str) -> Iterator[None]:
    terminal = _terminal(config)
    if terminal is None:
        yield
        return
    done, start = threading.Event(), time.monotonic()

    def show() -> None:
        if done.wait(PATIENCE):
            return
        with suppress(OSError):
            while not done.is_set():
                # Save the cursor, write with wrapping off, and go back: pytest's line stays whole.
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
