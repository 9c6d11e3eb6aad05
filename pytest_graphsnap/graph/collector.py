"""Keeps the garbage collector from rescanning a large graph while it is being built."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Turn the collector off. Nodes hold no cycles, and scanning them takes quadratic time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def young_only() -> Iterator[None]:
    """Collect only the youngest generation, which frees a running model's own cycles."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 30_000), 2**30, 2**30)
    try:
        yield
    finally:
        gc.set_threshold(*before)
