"""Compares a pair of snapshot files, and reports on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..diff.differences import Difference, SnapshotAdded, SnapshotRemoved
from ..diff.judge import judge
from ..diff.policy import Policy
from ..diff.verdict import Verdict
from ..errors import SnapshotError
from ..gate import decide
from ..graph.snapshot import Snapshot
from ..report.account import describe, describe_snapshot
from ..report.schema import Report
from ..store.files import shown
from ..store.pairs import Pair
from ..text.parse import parse


def compare_pair(
    pair: Pair, policy: Policy, locate: Callable[[Snapshot, bytes], Snapshot] | None = None
) -> tuple[Report, Verdict | Snapshot | None]:
    """Return the report on a pair, and what it describes. `locate` adds the new side's lines."""
    latest = pair.new or pair.old
    assert latest is not None
    path, origin = shown(latest.path), shown(pair.old.path) if pair.old and pair.renamed else ""
    advice = ""
    try:
        snapshot = parse(latest.data, latest.name)
        if not (pair.old and pair.new):
            found: Difference = SnapshotAdded() if pair.new else SnapshotRemoved()
            status, failed = "added" if pair.new else "removed", judge(found, None, policy).failed
            return describe_snapshot(snapshot, path, status, failed), snapshot
        if pair.old.data == pair.new.data:
            return _renamed(describe_snapshot(snapshot, path, "unchanged"), origin), snapshot
        advice = " That is the old side. If this change repairs it, review the new file as a whole."
        old = parse(pair.old.data, pair.old.name)
    except SnapshotError as error:
        return Report(path, "error", True, f"{error}{advice}", renamed_from=origin), None
    verdict = decide(old, locate(snapshot, latest.data) if locate else snapshot, policy)
    return _renamed(describe(verdict, path), origin), verdict


def _renamed(report: Report, origin: str) -> Report:
    return replace(report, status="renamed", renamed_from=origin) if origin else report
