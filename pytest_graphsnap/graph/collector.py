"""Keeps the garbage collector from rescanning a large graph while it is being built."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Nodes hold no cycles, and with the collector on, the time grows faster than the graph."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def young_only() -> Iterator[None]:
    """While the model runs its own cycles are still freed, but nothing is scanned twice."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 30_000), 2**30, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*before)
