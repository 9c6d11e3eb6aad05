"""Collects the nodes between a claim and the cuts before it."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field

from ...graph.values import Operand, Ref
from ..match.side import Side
from .cuts import Cuts, Key

#: A value, and the node that reads it.
Read = tuple[Operand, int]
MOST_NODES = 2_000


class TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Demand:
    """What a claim is about on one side."""

    reads: tuple[Read, ...] = ()
    #: Nodes whose own results are compared; and writes that only have to run.
    results: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Claim:
    """That two values, two sets of checks or two series of writes come out the same."""

    old: Demand
    new: Demand
    #: The pair of nodes that has equal results if this holds.
    pair: int | None = None
    about_checks: bool = False


@dataclass
class Cone:
    side: Side
    nodes: set[int] = field(default_factory=set)
    #: What each read of a cut is.
    keys: dict[Read, Key] = field(default_factory=dict)


def cone_of(
    cuts: Cuts,
    side: Side,
    demand: Demand,
    uncut: Container[int],
    stops: Callable[[Operand], bool] = lambda _: True,
) -> Cone:
    """`stops` can refuse a cut, whose producers are then collected too."""
    opened: set[Hashable] = set()
    while True:
        before = len(opened)
        cone = _collect(cuts, side, demand, uncut, stops, opened)
        if len(opened) == before:
            return cone


def _collect(
    cuts: Cuts,
    side: Side,
    demand: Demand,
    uncut: Container[int],
    stops: Callable[[Operand], bool],
    opened: set[Hashable],
) -> Cone:
    """A storage that the cone writes to is `opened`: its views have to be real views."""
    cone, memory, pending = Cone(side), side.draft.memory, list(demand.reads)

    def need(indices: Iterable[int]) -> None:
        for index in (index for index in indices if index not in cone.nodes):
            cone.nodes.add(index)
            opened.update(map(memory.storage, memory.writes.get(index, ())))
            pending.extend((operand, index) for operand in side.operands[index])
        if len(cone.nodes) > MOST_NODES:
            raise TooLarge

    need((*demand.results, *demand.writes))
    while pending:
        operand, reader = read = pending.pop()
        key = cuts.key(side, operand, reader, uncut) if stops(operand) else None
        if key is None or (opened and memory.storage(operand) in opened):
            if (write := side.last_write(operand, reader)) is not None:
                need([write])
            key = cuts.source(side, operand, reader, uncut)
            if isinstance(operand, Ref) and side.nodes[operand.index].op != "input":
                is_view = memory.storage(operand) in opened and side.shares(operand.index)
                if key is None or is_view or not stops(operand):
                    need([operand.index])
                    continue
        assert key is not None
        cone.keys[read] = key
    return cone
