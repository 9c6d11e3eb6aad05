"""What became of one snapshot, in a test run or between two revisions."""

from __future__ import annotations

from dataclasses import dataclass

from ..diff.result import Diff
from ..graph.model import Graph


@dataclass(frozen=True)
class Outcome:
    #: The snapshot's path, as the user would type it.
    path: str
    #: "unchanged", "changed", "added", "removed", "renamed" or "error".
    status: str
    #: Whether the gate fails on it.
    failed: bool
    #: Where there are two graphs that differ.
    diff: Diff | None = None
    #: The live graph in a test run; else the one graph of an added or a removed snapshot.
    graph: Graph | None = None
    #: The id of its test, in a test run.
    test: str = ""
    #: Whether `--snapshot-update` wrote it.
    accepted: bool = False
    renamed_from: str = ""
    #: What is wrong, for an error.
    message: str = ""
