"""Gives the gate's verdict on a pair of snapshot files."""

from __future__ import annotations

from pathlib import Path

from ..diff.policy import Policy
from ..errors import SnapshotError
from ..gate import decide
from ..report.outcome import Outcome
from ..store.files import shown
from ..store.pairs import Pair
from ..store.pyproject import Settings, SettingsFinder
from ..text.parse import parse


def settings_for(pair: Pair, tables: SettingsFinder, copies: bool) -> Settings:
    """Take those of the snapshot's own project, as its test does.

    Files that were named may be `copies` in no project. Then the other side's settings apply, or
    the current folder's.
    """
    starts = [version.path.parent for version in (pair.new, pair.old) if version]
    found = map(tables.nearest, [*starts, Path.cwd()] if copies else starts[:1])
    return next(filter(None, found), Settings())


def judge(pair: Pair, policy: Policy) -> Outcome:
    latest = pair.new or pair.old
    assert latest is not None
    path = shown(latest.path)
    origin = shown(pair.old.path) if pair.old and pair.renamed else ""
    try:
        snapshot = parse(latest.data, latest.name)
        if pair.old is None:
            return Outcome(path, "added", False, snapshot=snapshot)
        if pair.new is None:
            # Nothing vouches for the model any more, whichever kinds are gated.
            return Outcome(path, "removed", True, snapshot=snapshot)
        if pair.old.data == pair.new.data:
            status = "renamed" if origin else "unchanged"
            return Outcome(path, status, False, snapshot=snapshot, renamed_from=origin)
    except SnapshotError as error:
        return Outcome(path, "error", True, renamed_from=origin, message=str(error))
    try:
        old = parse(pair.old.data, pair.old.name)
    except SnapshotError as error:
        advice = "That is the old side. If this change repairs it, review the new file as a whole."
        return Outcome(path, "error", True, renamed_from=origin, message=f"{error} {advice}")
    diff = decide(old, snapshot, policy)
    status = "renamed" if origin else "changed" if diff.changes else "unchanged"
    return Outcome(path, status, diff.failed, diff, renamed_from=origin)
