"""What format 1 did not record, and so cannot be compared with a file of that format."""

from __future__ import annotations

from dataclasses import replace

from ..graph.snapshot import Snapshot


def as_format_1(snapshot: Snapshot) -> Snapshot:
    """Return what a release that wrote format 1 would have recorded of the same run."""
    if snapshot.format == 1:
        return snapshot
    return replace(snapshot, recordings=(snapshot.main,), format=1)
