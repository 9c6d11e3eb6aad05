"""Finds the long stretches before and after an edit that are the same, node for node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import takewhile

from ...graph.node import Node
from ...graph.values import Ref, State, same_literals
from .side import Side

#: So many nodes on each side of an edit are matched with care, although they look the same.
MARGIN = 256
Pairs = list[tuple[int, int]]


def equal_ends(old: Side, new: Side) -> tuple[Pairs, Pairs]:
    """Return the pairs at the start and at the end that differ in nothing but whose results they
    read. Inputs and the return are not among them."""
    before, after = (
        [index for index in side.sequence[:-1] if side.nodes[index].op != "input"]
        for side in (old, new)
    )
    if min(len(before), len(after)) <= MARGIN:
        return [], []

    def alike(pair: tuple[int, int]) -> bool:
        i, j = pair
        a, b = old.nodes[i], new.nodes[j]
        if old.places[i] != new.places[j] or not _same_call(a, b):
            return False
        for x, y in zip(a.operands, b.operands):
            if type(x) is not type(y):
                return False
            if type(x) is State and old.state_key(x.path) != new.state_key(y.path):  # type: ignore[union-attr]
                return False
        return True

    head = list(takewhile(alike, zip(before, after)))
    rest = (reversed(indices[len(head) :]) for indices in (before, after))
    tail = list(takewhile(alike, zip(*rest)))
    return head[: max(len(head) - MARGIN, 0)], tail[::-1][MARGIN:]


def _same_call(a: Node, b: Node) -> bool:
    """Return whether two nodes differ in nothing but their modules and their operands."""
    if (a.op, a.type, a.modes, a.tags, len(a.args)) != (b.op, b.type, b.modes, b.tags, len(b.args)):
        return False
    only_operands = a.leading and b.leading and len(a.operands) == len(b.operands) == len(a.args)
    if not (only_operands or same_literals(a.args, b.args)):
        return False
    if not (a.kwargs or b.kwargs):
        return True
    return [*a.kwargs] == [*b.kwargs] and same_literals([*a.kwargs.values()], [*b.kwargs.values()])


def miswired(
    old: Side, new: Side, pairs: Iterable[tuple[int, int]], to_new: Mapping[int, int]
) -> Pairs:
    """Return the pairs that are not known to read the same results."""
    found = []
    for i, j in pairs:
        for a, b in zip(old.nodes[i].operands, new.nodes[j].operands):
            if type(a) is Ref and (to_new.get(a.index) != b.index or a.item != b.item):  # type: ignore[union-attr]
                found.append((i, j))
                break
    return found
