"""Collects the nodes between a target and the cuts before it."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ...graph.node import Node
from ...graph.values import Operand, Ref, State
from ...verify.answer import Reason, Refused
from ..match.side import Side
from .cuts import Cuts, Key
from .targets import Read, Wanted

MOST_NODES = 2_000


@dataclass
class Subgraph:
    """Some nodes of one graph, and the cuts that they read."""

    side: Side
    indices: set[int] = field(default_factory=set)
    keys: dict[Read, Key] = field(default_factory=dict)

    @property
    def nodes(self) -> list[Node]:
        return [self.side.nodes[index] for index in self.indices]

    @property
    def sources(self) -> list[int]:
        """The nodes outside it whose results it reads."""
        return [value.index for value, _ in self.keys if isinstance(value, Ref)]

    @property
    def state(self) -> list[State]:
        return [value for value, _ in self.keys if isinstance(value, State)]


#: The old and the new subgraph of one target.
Region: TypeAlias = tuple[Subgraph, Subgraph]


def subgraph_for(
    cuts: Cuts,
    side: Side,
    wanted: Wanted,
    uncut: Container[int] = (),
    stops_at: Callable[[Operand], bool] = lambda _: True,
) -> Subgraph:
    """Return the nodes that compute `wanted` from the nearest cuts.

    It goes on past the cuts in `uncut`, and those that `stops_at` refuses. Raises `Refused` if that
    is too many nodes.
    """
    written: set[Hashable] = set()
    while True:
        before = len(written)
        subgraph = _collect(cuts, side, wanted, uncut, stops_at, written)
        if len(written) == before:
            return subgraph


def _collect(
    cuts: Cuts,
    side: Side,
    wanted: Wanted,
    uncut: Container[int],
    stops_at: Callable[[Operand], bool],
    written: set[Hashable],
) -> Subgraph:
    """Adds to `written` the storages that the subgraph writes to. Their views are never cuts."""
    subgraph, memory, pending = Subgraph(side), side.draft.memory, list(wanted.reads)

    def include(indices: Iterable[int]) -> None:
        for index in (index for index in indices if index not in subgraph.indices):
            subgraph.indices.add(index)
            written.update(map(memory.storage, memory.writes.get(index, ())))
            pending.extend((operand, index) for operand in side.operands[index])
        if len(subgraph.indices) > MOST_NODES:
            raise Refused(Reason.TOO_LARGE)

    include((*wanted.results, *wanted.writes))
    while pending:
        operand, reader = read = pending.pop()
        key = cuts.key(side, operand, reader, uncut) if stops_at(operand) else None
        if key is None or (written and memory.storage(operand) in written):
            if (write := side.last_write(operand, reader)) is not None:
                include([write])
            key = cuts.source(side, operand, reader, uncut)
            if isinstance(operand, Ref) and side.nodes[operand.index].op != "input":
                is_view = memory.storage(operand) in written and side.shares(operand.index)
                if key is None or is_view or not stops_at(operand):
                    include([operand.index])
                    continue
        assert key is not None
        subgraph.keys[read] = key
    return subgraph
