"""Pairs the nodes of two graphs by module path and dataflow, the surest evidence first."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from operator import eq

from ...graph import ops
from ...graph.values import Operand, Ref, State
from . import aside
from .aside import Pairs, equal_ends, miswired
from .module_map import align
from .side import Side

Label = Mapping[int, Hashable]


class Matching:
    """Which old node is which new one, by their indices: `to_new` and `to_old`."""

    def __init__(self, old: Side, new: Side) -> None:
        self.old, self.new = self.sides = old, new
        self.to_new: dict[int, int] = {}
        self.to_old: dict[int, int] = {}
        #: Each side's nodes in order, without the pairs that were set aside: those are the same
        #: in all, and read only inputs, state and each other.
        self.open: dict[Side, list[int]] = {}
        head, tail = equal_ends(old, new)
        if not self._match(head, tail):
            self._match(head, [])

    def _match(self, head: Pairs, tail: Pairs) -> bool:
        """Match what lies between the equal ends. Return whether the tail then fits onto that."""
        old, new = self.sides
        self._begin(head)
        if wrong := miswired(old, new, head, self.to_new):
            head = head[: max(head.index(wrong[0]) - aside.MARGIN, 0)]
            self._begin(head)
        self.to_new.update(tail)
        self.to_old.update([(j, i) for i, j in tail])
        loose = miswired(old, new, tail, self.to_new)
        for number, (side, paired) in enumerate(zip(self.sides, (self.to_new, self.to_old))):
            watched = {*side.inputs, side.sequence[-1], *(pair[number] for pair in loose)}
            self.open[side] = [i for i in side.sequence if i not in paired or i in watched]
        self._by_state()
        steps: list[Callable[[], None]] = [
            lambda: self._downstream(sure=True),
            lambda: self._upstream(old.keys, new.keys),
            self._downstream,
            lambda: self._upstream(old.kinds, new.kinds),
            lambda: self._in_order(old.keys, new.keys),
            self._downstream,
            lambda: self._upstream(old.kinds, new.kinds),
            lambda: self._in_order(old.kinds, new.kinds),
            lambda: self._downstream(replaced=True),
        ]
        for step in steps:
            if len(self.to_new) < min(len(old.sequence), len(new.sequence)):
                step()
        return not miswired(old, new, loose, self.to_new)

    def _begin(self, head: Pairs) -> None:
        self.to_new, self.to_old = dict(head), {j: i for i, j in head}
        self._pair(self.old.sequence[-1], self.new.sequence[-1])
        self._inputs()

    def _pair(self, old: int, new: int) -> None:
        self.to_new[old], self.to_old[new] = new, old

    def _unmatched(self) -> tuple[list[int], list[int]]:
        before, after = (
            [i for i in self.open[side] if i not in paired and side.nodes[i].op != "input"]
            for side, paired in zip(self.sides, (self.to_new, self.to_old))
        )
        return before, after

    def _comparable(self, old: int, new: int) -> bool:
        """Return False if one node feeds only checks, and the other the output."""
        return (old in self.old.only_checked) == (new in self.new.only_checked)

    def _inputs(self) -> None:
        """Pair inputs by name, or a positional one that was renamed by its position."""
        before, after = self.old.draft.graph.arguments, self.new.draft.graph.arguments
        names = {argument.name for argument in after}, {argument.name for argument in before}
        renamed = {
            a.name: b.name
            for a, b in zip(before, after)
            if not (a.keyword or b.keyword or a.name in names[0] or b.name in names[1])
        }
        inputs = {self.new.nodes[index].args: index for index in self.new.inputs}
        for index in self.old.inputs:
            name, *steps = self.old.nodes[index].args
            if (found := inputs.pop((renamed.get(name, name), *steps), None)) is not None:
                self._pair(index, found)

    def _by_state(self) -> None:
        """Pair the nodes that alone apply some operation to some weight."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for number, (side, indices) in enumerate(zip((self.old, self.new), self._unmatched())):
            for index in indices:
                held = next((o for o in side.operands[index] if type(o) is State), None)
                if held:
                    key = (side.kinds[index], side.state_key(held.path), side.places[index])
                    groups[key][number].append(index)
        for before, after in groups.values():
            if len(before) == len(after) == 1:
                self._pair(before[0], after[0])

    def _inflow(self, side: Side, index: int, translate: Mapping[int, int] | None) -> Hashable:
        """Return a node's operands as old indices, or None while one of them has no match."""
        found = []
        for operand in side.operands[index]:
            if type(operand) is Ref:
                source = operand.index if translate is None else translate.get(operand.index)
                if source is None:
                    return None
                found.append((source, operand.item))
        return tuple(sorted(found) if ops.commutes(side.nodes[index]) else found)

    def _downstream(self, sure: bool = False, replaced: bool = False) -> None:
        """Pair nodes that do the same to matched operands; with `replaced`, that do anything.

        With `sure`, leave a node that has several candidates.
        """
        old, new = self.sides
        before, after = self._unmatched()
        # A node has moved only if its old module has one too many, and its new module lacks one.
        surplus = Counter((old.places[i], old.keys[i]) for i in before)
        surplus.subtract((new.places[i], new.keys[i]) for i in after)
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index in before:
            inflow = self._inflow(old, index, None)
            moved = surplus[old.places[index], old.keys[index]] > 0
            for key in _lookups(old, index, inflow, moved, replaced and bool(inflow)):
                waiting[key].append(index)
        for index in after:
            if (inflow := self._inflow(new, index, self.to_old)) is None:
                continue
            # Without operands, nothing tells it from the others of its like that the module gained.
            gained = surplus[new.places[index], new.keys[index]] < 0
            if sure and gained and not inflow:
                continue
            for key in _lookups(new, index, inflow, gained, replaced):
                if candidates := self._unpaired(waiting[key]):
                    is_exact = key[0] in ("same call", "moved")
                    fits = is_exact or self._comparable(candidates[0], index)
                    if fits and not (sure and len(candidates) > 1):
                        self._pair(candidates.popleft(), index)
                    break

    def _unpaired(self, candidates: deque[int]) -> deque[int]:
        """Drop the old nodes at the front that have found a partner meanwhile."""
        while candidates and candidates[0] in self.to_new:
            candidates.popleft()
        return candidates

    def _upstream(self, old_labels: Label, new_labels: Label) -> None:
        """Pair the like operands of matched nodes."""
        old, new = self.old, self.new
        for index in reversed(self.open[new]):
            if index not in self.to_old:
                continue
            partner = self.to_old[index]
            for a, b in self.operand_pairs(partner, index, old_labels, new_labels):
                if type(a) is not Ref or type(b) is not Ref:
                    continue
                i, j = a.index, b.index
                if i not in self.to_new and j not in self.to_old and old.nodes[i].op != "input":
                    alike = old_labels[i] == new_labels[j] and old.places[i] == new.places[j]
                    if alike and self._comparable(i, j):
                        self._pair(i, j)

    def _in_order(self, old_labels: Label, new_labels: Label) -> None:
        """Pair what is left within each module, by its order there."""
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for number, (side, indices) in enumerate(zip((self.old, self.new), self._unmatched())):
            for index in indices:
                groups[side.places[index], index in side.only_checked][number].append(index)
        for before, after in groups.values():
            labels = [old_labels[i] for i in before], [new_labels[i] for i in after]
            for i, j in align(*labels, gaps=False) if before and after else ():
                self._pair(before[i], after[j])

    @property
    def in_step(self) -> bool:
        """Whether each node has its partner's index and as many operands, and none writes."""
        old, new = self.sides
        drafts = (side.draft for side in self.sides)
        return (
            not any(draft.memory.writes or draft.taken_out for draft in drafts)
            and len(old.nodes) == len(new.nodes) == len(self.to_new)
            and all(map(eq, self.to_new, self.to_new.values()))
            and list(map(len, old.operands)) == list(map(len, new.operands))
        )

    def pair_of(self, side: Side, index: int) -> int | None:
        """Return the new index of a node that has a partner, whichever side it is on."""
        if side is self.old:
            return self.to_new.get(index)
        return index if index in self.to_old else None

    def same(self, a: Operand, b: Operand) -> bool:
        if isinstance(a, Ref) and isinstance(b, Ref):
            return self.to_new.get(a.index) == b.index and a.item == b.item
        if isinstance(a, State) and isinstance(b, State):
            return self.old.state_key(a.path) == self.new.state_key(b.path)
        return False

    def operand_pairs(
        self, old: int, new: int, old_labels: Label, new_labels: Label
    ) -> list[tuple[Operand, Operand]]:
        """Line up two nodes' operands. Where order is free, those that agree come together."""
        before, after = self.old.operands[old], self.new.operands[new]
        if not (ops.commutes(self.old.nodes[old]) and ops.commutes(self.new.nodes[new])):
            return list(zip(before, after))

        def alike(a: Operand, b: Operand) -> bool:
            both = isinstance(a, Ref) and isinstance(b, Ref)
            return both and old_labels[a.index] == new_labels[b.index]  # type: ignore[union-attr]

        pairs, before, after = [], list(before), list(after)
        for agree in (self.same, alike):
            for a in list(before):
                b = next((b for b in after if agree(a, b)), None)
                if b is not None:
                    pairs.append((a, b))
                    before.remove(a)
                    after.remove(b)
        return [*pairs, *zip(before, after)]


def _lookups(
    side: Side, index: int, inflow: Hashable, moved: bool, replaced: bool
) -> Iterator[tuple[Hashable, ...]]:
    """Yield the keys that a node and its partner may share, the most telling first."""
    yield "same call", inflow, side.keys[index], side.places[index]
    if moved:
        yield "moved", inflow, side.keys[index]
    if replaced:
        yield "same place", inflow, side.places[index]
        yield "same kind", inflow, side.kinds[index]
