"""Lists what has to hold at the cuts for two graphs to compute the same."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator

from ...graph.values import Operand, State
from ..detect.interface_diff import Outputs
from .cuts import Cuts
from .subgraphs import Claim, Demand

_CHECKS = ("branch", "expect")


class Claims:
    def __init__(self, cuts: Cuts, outputs: Outputs) -> None:
        self._cuts, self._outputs = cuts, outputs
        self._matching = cuts.matching

    def __iter__(self) -> Iterator[Claim]:
        cuts, new = self._cuts, self._matching.new
        for j in cuts.in_question:
            outside = not cuts.edited_roots or not cuts.ignored.root(new, j)
            if outside and cuts.pair(new, j) is not None and new.nodes[j].op not in _CHECKS:
                yield from [self.on_result(j)] if j in cuts.edited else self.on_operands(j)
        yield from self.on_checks()
        yield from self._on_writes()
        yield from self._on_entering()

    def on_result(self, j: int) -> Claim:
        return Claim(Demand(results=(self._matching.to_old[j],)), Demand(results=(j,)), j)

    def on_operands(self, j: int, uncut: Container[int] = ()) -> Iterator[Claim]:
        """Yield a claim for each operand of a pair that is not one and the same cut."""
        old, new = self._matching.sides
        i = self._matching.to_old[j]
        if new.nodes[j].op == "return":
            pairs = list(self._outputs.pairs.values())
        else:
            pairs = self._matching.operand_pairs(i, j, old.keys, new.keys)
        for a, b in dict.fromkeys(pairs):
            key = self._cuts.key(old, a, i, uncut)
            if key is None or key != self._cuts.key(new, b, j, uncut):
                yield _on_values(a, i, b, j, j)

    def on_outputs(self) -> Claim:
        i, j = self._outputs.ends
        pairs = self._outputs.pairs.values()
        return Claim(
            Demand(tuple((a, i) for a, _ in pairs)), Demand(tuple((b, j) for _, b in pairs))
        )

    def on_checks(self, uncut: Container[int] = (), module: str | None = None) -> Iterator[Claim]:
        """Yield a claim for each module whose branches, or whose checks' conditions, differ."""
        matching = self._matching
        groups: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for j in (j for j in matching.new.checks if j in matching.to_old):
            place = matching.new.home(j)
            wanted = module in (None, place) and matching.new.nodes[j].op in _CHECKS
            if wanted and any(self.on_operands(j, uncut)):
                groups[place][0].append(matching.to_old[j])
                groups[place][1].append(j)
        old, new = (
            [
                i
                for i in side.checks
                if side.nodes[i].op == "branch" and matching.pair_of(side, i) is None
            ]
            for side in matching.sides
        )
        for i in (i for i in old if module in (None, matching.old.home(i))):
            groups[matching.old.home(i)][0].append(i)
        for place, (before, after) in groups.items():
            # A branch that has moved may be in any module.
            near = [j for j in new if matching.new.home(j) == place] or new[:8]
            yield Claim(Demand(results=tuple(before)), Demand(results=(*after, *near)), None, True)

    def _on_writes(self) -> Iterator[Claim]:
        """Yield a claim for the inputs and for each of the model's tensors whose writes differ."""
        last: dict[Hashable, list[tuple[int, ...]]] = defaultdict(lambda: [(), ()])
        wanted = set()
        for number, side in enumerate(self._matching.sides):
            for storage, writes in side.writes_to.items():
                if storage in side.given:
                    name = side.state_key(storage.path) if isinstance(storage, State) else storage
                    last[name][number] = (writes[-1],)
                    wanted.update([name] * (storage in self._cuts.open[number]))
        for name, (old, new) in last.items():
            yield from [Claim(Demand(writes=old), Demand(writes=new))] * (name in wanted)

    def _on_entering(self) -> Iterator[Claim]:
        """An ignored module has to be given the same, whatever it does with that."""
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
            for (a, i), (b, j) in zip(lost, gained) if len(lost) == len(gained) else ():
                yield _on_values(a, i, b, j, None)


def _on_values(a: Operand, i: int, b: Operand, j: int, pair: int | None) -> Claim:
    return Claim(Demand(((a, i),)), Demand(((b, j),)), pair)
