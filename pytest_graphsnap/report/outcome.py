"""What became of one snapshot, in a test run or between two revisions."""

from __future__ import annotations

from dataclasses import dataclass

from ..graph.snapshot import Snapshot
from .verdict import Verdict


@dataclass(frozen=True)
class Outcome:
    #: The snapshot's path, as the user would type it.
    path: str
    #: "unchanged", "changed", "added", "removed", "renamed" or "error".
    status: str
    #: Whether the gate fails on it.
    failed: bool
    #: Where there are two graphs that differ.
    diff: Verdict | None = None
    #: The live one in a test run; else the one that was added or removed.
    snapshot: Snapshot | None = None
    #: The id of its test, in a test run.
    test: str = ""
    #: Whether `--snapshot-update` wrote it.
    accepted: bool = False
    renamed_from: str = ""
    #: What is wrong, for an error.
    message: str = ""
