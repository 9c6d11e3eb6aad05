"""The conditions and axes of `vary=` that format 2 did not try, and so are not compared."""

from __future__ import annotations

from ...graph.conditions import Condition, Varied, When
from ...graph.snapshot import Snapshot

_NEW = (When.NO_GRAD, When.FLOAT16, When.EMPTY_ROW, When.OTHER_BRANCH)


def axes_unknown_to(older: Snapshot, newer: Snapshot) -> set[str]:
    """Return the axes of `newer` that take only shorter sizes, if `older` is of format 2."""
    if not (older.format < 3 <= newer.format and older.varied and newer.varied):
        return set()
    first = newer.varied.sizes
    tried = (size for c in _conditions(newer) if c.when is not When.EXACTLY for size in c.sizes)
    longer = {name for name, size in tried if size > first.get(name, 0)}
    return first.keys() - longer - older.varied.sizes.keys()


def conditions_unknown_to(older: Snapshot, newer: Snapshot) -> set[Condition]:
    """Return the conditions of `newer` that were not recorded, if `older` is of format 2."""
    if not older.format < 3 <= newer.format:
        return set()
    axes = axes_unknown_to(older, newer)
    return {
        condition
        for condition in _conditions(newer) - _conditions(older)
        if condition.when in (*_NEW, When.AT) or any(name in axes for name, _ in condition.sizes)
    }


def _conditions(snapshot: Snapshot) -> set[Condition]:
    return {*snapshot.by_condition, *(snapshot.varied or Varied()).graphless}
