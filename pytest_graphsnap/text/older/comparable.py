"""Brings two snapshots of different formats down to the facts that both formats can hold."""

from __future__ import annotations

from ...graph.snapshot import Snapshot
from .format1 import as_format_1


def comparable(a: Snapshot, b: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Return both snapshots, in the same order, without what the older format did not record."""
    if (a.format == 1) == (b.format == 1):
        return a, b
    return as_format_1(a, b) if a.format == 1 else as_format_1(b, a)[::-1]
