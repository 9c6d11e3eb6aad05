"""Shows progress on the terminal that pytest runs in."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, suppress

import pytest

from ..store.progress import progress_on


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


def progress(config: pytest.Config, doing: str) -> AbstractContextManager[None]:
    return progress_on(_terminal(config), doing)
