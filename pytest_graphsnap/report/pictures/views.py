"""Marks the nodes that differ, for the pictures of the forward and of the backward pass."""

from __future__ import annotations

from collections.abc import Iterator

from ...diff import differences as d
from ...diff.compare import Comparison
from ...diff.evidence import Follows
from ...diff.judge import Status
from ...diff.match.matching import Matching
from ...graph.modes import BACKWARD
from ..findings import is_real
from ..verdict import Marks, View

FORWARD = "The forward pass"
BOTH_PASSES = "The forward and backward passes, as ATen operations"


def views_of(comparison: Comparison) -> Iterator[View]:
    old, new, matching = comparison.old.main, comparison.new.main, comparison.matching
    moved = (one.difference for one in comparison.judged if isinstance(one.difference, d.Moved))
    found = [*real_in_forward(comparison), *(one for one in moved if one.matching is matching)]
    yield View(FORWARD, old.forward, new.forward, marks_of(matching, found))
    # What only mirrors the forward pass is not told, but it is drawn.
    later = [
        one.difference
        for one in comparison.judged
        if isinstance(one.difference, d.NodeDifference)
        and BACKWARD in one.difference.node.modes
        and is_real(one)
        and (one.status is not Status.EXPLAINED or one.evidence is Follows.FORWARD_PASS)
        and not one.difference.inherited
    ]
    if later and old.joint and new.joint:
        yield View("The backward pass", old.joint, new.joint, marks_of(later[0].matching, later))


def real_in_forward(comparison: Comparison) -> list[d.NodeDifference]:
    found = (
        one.difference
        for one in comparison.judged
        if is_real(one) and one.status is not Status.EXPLAINED
    )
    return [
        one
        for one in found
        if isinstance(one, d.NodeDifference) and one.matching is comparison.matching
    ]


def marks_of(matching: Matching | None, found: list[d.NodeDifference]) -> Marks:
    if matching is None:
        return Marks()
    old, new = matching.old.nodes, matching.new.nodes
    return Marks(
        frozenset(one.node.name for one in found if one.new is None),
        frozenset(one.node.name for one in found if one.old is None),
        frozenset(one.node.name for one in found if None not in (one.old, one.new)),
        {old[i].name: new[j].name for i, j in matching.to_new.items()},
    )
