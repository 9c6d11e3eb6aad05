"""The pass-or-fail decision, shared by the plugin, the API and the command."""

from __future__ import annotations

from .diff.compare import compare
from .diff.compare_conditions import compare_conditions
from .diff.policy import Policy
from .diff.verdict import Verdict
from .graph.collector import paused
from .graph.snapshot import Snapshot
from .text.older.comparable import comparable


@paused()
def decide(stored: Snapshot, new: Snapshot, policy: Policy | None = None) -> Verdict:
    """Compare a new snapshot with the stored one, and return the verdict under `policy`."""
    policy = policy or Policy()
    if stored.varied or new.varied:
        return compare_conditions(stored, new, policy)
    comparison = compare(*comparable(stored, new), policy)
    return Verdict(comparison.old, comparison.new, comparison)
