"""Joins the traces of all ranks into one, in which a collective reads what each rank gave it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ...verify.live.trace import Trace
from .rank_findings import Channel


@dataclass
class Link:
    """One rank's part in a call: the steps that made what it gave, and those of what it got."""

    gave: tuple[int, ...]
    got: Sequence[int] = ()


@dataclass
class RankTrace:
    trace: Trace
    links: Mapping[Channel, list[Link]] = field(default_factory=dict)


def joined(ranks: Sequence[RankTrace]) -> tuple[Trace, dict[tuple[int, int], int]]:
    """Return one trace in topological order, and the position in it of each rank's each step.

    The lowest rank that can go on does, so the order does not depend on timing.
    """
    sources = _sources(ranks)
    whole = Trace(level=max(each.trace.level for each in ranks))
    positions: dict[tuple[int, int], int] = {}
    done = [0] * len(ranks)
    while True:
        before = len(whole.steps)
        for rank, each in enumerate(ranks):
            for at in range(done[rank], len(each.trace.steps)):
                step = each.trace.steps[at]
                reads = [*((rank, read) for read in step.reads), *sources.get((rank, at), ())]
                if not all(read in positions for read in reads):
                    break
                positions[rank, at], done[rank] = len(whole.steps), at + 1
                whole.steps.append(replace(step, reads=tuple(positions[read] for read in reads)))
        if len(whole.steps) == before:
            return whole, positions


def _sources(ranks: Sequence[RankTrace]) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """Return the steps of other ranks that each step reads."""
    given: dict[tuple[Channel, int], list[tuple[int, int]]] = defaultdict(list)
    sources = {}
    for rank, each in enumerate(ranks):
        for channel, links in each.links.items():
            for nth, link in enumerate(links):
                given[channel, nth] += [(rank, at) for at in link.gave]
                sources.update({(rank, at): given[channel, nth] for at in link.got})
    return sources
