"""Finds the reads that changed sides with a write, and the draws or collectives that swapped."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph import ops
from ..match.matching import Matching
from ..match.side import Side


def reordered(matching: Matching, edited: set[int]) -> Iterator[tuple[int, int | None, bool]]:
    """Yield the new node, the write if it is about one, and whether the node now comes first."""
    old, new = matching.old, matching.new
    steady_new = matching.to_old.keys() - edited if old.sees or new.sees else set()
    steady_old = {matching.to_old[j] for j in steady_new}
    before, after = _seen_writes(old, steady_old), _seen_writes(new, steady_new)
    latest = -1
    for j in new.sequence if before or after else new.ordered:
        if j not in matching.to_old:
            continue
        i = matching.to_old[j]
        if (before or after) and j in steady_new:
            was = {matching.to_new[write] for write in before.get(i, ())}
            if moved := was ^ after.get(j, frozenset()):
                yield j, min(moved), min(moved) in was
        if ops.ordered(new.nodes[j]) and ops.ordered(old.nodes[i]):
            if old.order[i] < latest:
                yield j, None, False
            latest = old.order[i]


def _seen_writes(side: Side, steady: set[int]) -> dict[int, frozenset[int]]:
    """Return the last writes that each node sees, looking past those that are reported anyway."""
    found: dict[int, frozenset[int]] = {}
    for index, writes in side.sees.items():
        parts = ([write] if write in steady else found.get(write, ()) for write in writes)
        found[index] = frozenset(write for part in parts for write in part)
    return found
