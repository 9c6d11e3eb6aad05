"""Brings two snapshots of different formats down to the facts that both formats can hold."""

from __future__ import annotations

from ...graph.snapshot import Snapshot
from .format1 import as_format_1
from .format2 import as_format_2


def comparable(a: Snapshot, b: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Return both snapshots, in the same order, without what the older format did not record."""
    if a.format > b.format:
        return comparable(b, a)[::-1]
    if a.format < 3 <= b.format:
        a, b = as_format_2(a, b)
    return as_format_1(a, b) if a.format < 2 <= b.format else (a, b)
