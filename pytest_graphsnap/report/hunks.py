"""Joins the findings on neighbouring operations, so that they read as one stretch of a diff."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from ..diff.differences import NodeDifference
from ..graph.values import Ref
from .verdict import Line
from .wording.finding import Finding


def hunks(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Take those of one module. What came or went stands with all that it touches."""
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while (above := parents.get(key, key)) != key:
            parents[key] = parents.get(above, above)
            key = above
        return key

    told = [(finding, finding.about) for finding in findings if finding.about]
    differing = {key for _, one in told for key in _keys(one)}
    for _, one in told:
        first, *others = (*_keys(one), *_neighbours(one, differing))
        for other in others:
            parents[root(other)] = root(first)
    joined: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding, one in told:
        joined[root(_keys(one)[0])].append(finding)
    yield from (finding for finding in findings if not finding.about)
    yield from (_joined(same) if same[1:] else same[0] for same in _in_order(joined.values()))


def _in_order(groups: Iterable[list[Finding]]) -> list[list[Finding]]:
    """Join those that run in the midst of each other, since neither can be told first."""
    found: list[list[Finding]] = []
    end = -math.inf
    for same in sorted(groups, key=lambda same: min(one.position for one in same)):
        positions = [one.position for one in same]
        if min(positions) < end:
            found[-1] += same
        else:
            found.append(same)
        end = max(end, *positions)
    return found


def _keys(one: NodeDifference) -> list[Hashable]:
    sides = zip(one.matching.sides, (one.old, one.new))
    return [(side, index) for side, index in sides if index is not None]


def _neighbours(one: NodeDifference, differing: set[Hashable]) -> Iterator[Hashable]:
    """What was removed and what was added meet in the operation that reads them."""
    if one.old is not None and one.new is not None:
        return
    matching = one.matching
    side, index = (matching.old, one.old) if one.new is None else (matching.new, one.new)
    assert index is not None
    read = ((side, o.index) for o in side.nodes[index].operands if type(o) is Ref)
    yield from (key for key in read if key in differing)
    for user in side.readers(index):
        if (side, user) in differing:
            yield side, user
        elif (pair := matching.pair_of(side, user)) is not None:
            yield "read by", matching, pair


def _joined(same: list[Finding]) -> Finding:
    removed: dict[int, list[Line]] = defaultdict(list)
    added: dict[int, list[Line]] = defaultdict(list)
    for finding in same:
        one = finding.about
        assert one is not None
        old, new = one.matching.sides
        for line in finding.lines:
            if one.old is not None and (one.new is None or line[0] == "-"):
                removed[old.order[one.old]].append(line)
            elif one.new is not None:
                added[new.order[one.new]].append(line)
    lines = [line for side in (removed, added) for at in sorted(side) for line in _once(side[at])]
    same.sort(key=lambda finding: finding.position)
    return replace(
        same[0],
        judged=tuple(one for finding in same for one in finding.judged),
        lines=tuple(lines),
        key=tuple(finding.key for finding in same),
        source=next((finding.source for finding in same if finding.source), None),
    )


def _once(lines: list[Line]) -> list[Line]:
    """A call whose arguments and operands both changed is shown once."""
    shown = {text for sign, text in lines if sign == "+"}
    kept = (line for line in dict.fromkeys(lines) if line[0] != " " or line[1] not in shown)
    return sorted(kept, key=lambda line: line[0] == " ")
