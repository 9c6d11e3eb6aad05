"""Lists the values that have to be equal for two graphs to compute the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from ...graph.ops import BRANCHES
from ...graph.values import Operand, Ref, State
from ..detect.interface_diff import Outputs
from ..match.side import Side
from .cuts import Cuts

#: A branch that has left its module is looked for among so many of the new ones.
_MOST_CANDIDATES = 8

#: A value, and the node that reads it. That tells which writes to it have happened.
Read: TypeAlias = tuple[Operand, int]


@dataclass(frozen=True)
class Wanted:
    """What a target asks of one graph."""

    reads: tuple[Read, ...] = ()
    #: Nodes whose own results are compared; and writes that only have to run.
    results: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()

    @property
    def values(self) -> list[Operand]:
        return [*(value for value, _ in self.reads), *map(Ref, self.results)]


@dataclass(frozen=True)
class Target:
    """Two values, two sets of checks or two series of writes that have to come out the same."""

    old: Wanted
    new: Wanted
    #: The cut whose results are equal if this target is.
    cut: int | None = None
    about_checks: bool = False

    @property
    def sides(self) -> tuple[Wanted, Wanted]:
        return self.old, self.new


class Targets:
    """The targets of two matched graphs. `uncut` are cuts that are known to differ."""

    def __init__(self, cuts: Cuts, outputs: Outputs) -> None:
        self._cuts, self._outputs = cuts, outputs
        self._matching = cuts.matching

    def __iter__(self) -> Iterator[Target]:
        cuts, new = self._cuts, self._matching.new
        for j in cuts.in_question:
            outside = not cuts.edited_roots or not cuts.ignored.root(new, j)
            if outside and cuts.pair(new, j) is not None and new.nodes[j].op not in BRANCHES:
                yield from [self.on_result(j)] if j in cuts.edited else self.on_operands(j)
        yield from self.on_checks()
        yield from self._on_writes()
        yield from self._on_ignored_modules()

    def on_result(self, j: int) -> Target:
        """Return the target on a cut's result. For a write, that is all of the memory it is in."""
        wanted = []
        for side, index in zip(self._matching.sides, (self._matching.to_old[j], j)):
            memory = side.draft.memory
            # Writes to the inputs and to the model are compared anyway.
            own = (o for o in memory.writes.get(index, ()) if memory.storage(o) not in side.given)
            reads = tuple((base, index) for view in own for base in side.bases(view))
            wanted.append(Wanted(reads, (index,)))
        return Target(wanted[0], wanted[1], j)

    def on_operands(self, j: int, uncut: Container[int] = ()) -> Iterator[Target]:
        """Yield a target for each pair of a cut's operands that is not known to be equal."""
        old, new = self._matching.sides
        i = self._matching.to_old[j]
        if new.nodes[j].op == "return":
            pairs = list(self._outputs.pairs.values())
        else:
            pairs = self._matching.operand_pairs(i, j, old.keys, new.keys)
        for a, b in dict.fromkeys(pairs):
            key = self._cuts.key(old, a, i, uncut)
            if key is None or key != self._cuts.key(new, b, j, uncut):
                yield Target(Wanted(((a, i),)), Wanted(((b, j),)), j)

    def on_outputs(self) -> Target:
        i, j = self._outputs.ends
        pairs = self._outputs.pairs.values()
        return Target(
            Wanted(tuple((a, i) for a, _ in pairs)), Wanted(tuple((b, j) for _, b in pairs))
        )

    def on_checks(self, uncut: Container[int] = (), module: str | None = None) -> Iterator[Target]:
        """Yield a target for each module whose branches, or whose checks' conditions, differ."""
        matching, (old, new) = self._matching, self._matching.sides
        groups: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for j in (j for j in new.checks if j in matching.to_old and new.nodes[j].op in BRANCHES):
            if module in (None, new.home(j)) and any(self.on_operands(j, uncut)):
                groups[new.home(j)][0].append(matching.to_old[j])
                groups[new.home(j)][1].append(j)
        for i in self._unmatched_branches(old):
            if module in (None, old.home(i)):
                groups[old.home(i)][0].append(i)
        added = self._unmatched_branches(new)
        for place, (before, after) in groups.items():
            near = [j for j in added if new.home(j) == place] or added[:_MOST_CANDIDATES]
            yield Target(Wanted((), tuple(before)), Wanted((), (*after, *near)), about_checks=True)

    def _unmatched_branches(self, side: Side) -> list[int]:
        branches = (index for index in side.checks if side.nodes[index].op == "branch")
        return [index for index in branches if self._matching.pair_of(side, index) is None]

    def _on_writes(self) -> Iterator[Target]:
        """Yield a target for the inputs and for each of the model's tensors whose writes differ."""
        last: dict[Hashable, list[tuple[int, ...]]] = defaultdict(lambda: [(), ()])
        differing = set()
        for number, side in enumerate(self._matching.sides):
            for storage in (storage for storage in side.writes_to if storage in side.given):
                name = side.state_key(storage.path) if isinstance(storage, State) else storage
                last[name][number] = (side.writes_to[storage][-1],)
                if storage in self._cuts.open[number]:
                    differing.add(name)
        for name, (old, new) in last.items():
            if name in differing:
                yield Target(Wanted(writes=old), Wanted(writes=new))

    def _on_ignored_modules(self) -> Iterator[Target]:
        """Yield a target for each changed input of an ignored module, which is still compared."""
        cuts, (old, new) = self._cuts, self._matching.sides
        before, after = cuts.ignored.ports
        for root in sorted(before.keys() & after.keys()) if cuts.edited_roots else ():
            reads = [
                {cuts.key(side, *read) or read: read for read in ports[root].entering.items()}
                for side, ports in ((old, before), (new, after))
            ]
            lost, gained = (
                [read for key, read in mine.items() if key not in theirs or isinstance(key, tuple)]
                for mine, theirs in (reads, reads[::-1])
            )
            if len(lost) == len(gained):
                yield from (Target(Wanted((a,)), Wanted((b,))) for a, b in zip(lost, gained))
