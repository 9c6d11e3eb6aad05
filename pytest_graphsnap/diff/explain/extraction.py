"""Writes a region as a `Rewrite`: leaves, shared nodes, and a program for each side."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from ...graph import ops
from ...graph.facts import facts
from ...graph.modes import CUSTOM_GRAD
from ...graph.node import Node
from ...graph.paths import last_part
from ...graph.traversal import reachable
from ...graph.types import LONG, TensorType
from ...graph.values import Make, Operand, Ref, State, Sym, number
from ...relations.rewrite.sides import Rewrite
from ...runtime.program import Program
from ...verify.answer import Reason, Refused
from ...verify.leaves import Leaf, Role
from ..match.side import Side
from .cuts import Cuts, Key
from .domains import Domains
from .evaluator import can_run
from .subgraphs import Region, Subgraph, subgraph_for
from .targets import Read, Target, Wanted

_MOST_GUARDS, _GUARD_REACH = 24, 400
#: The dtypes that trials can make values of.
_DTYPES = {*LONG.values(), "bool"} - {"complex64", "complex128"}


@dataclass(frozen=True)
class _Use:
    """A read of a cut by one side."""

    side: Side
    read: Read

    @property
    def value(self) -> Operand:
        return self.read[0]


class Extraction:
    """Writes one region. Raises `Refused` if it cannot be evaluated."""

    def __init__(
        self, cuts: Cuts, domains: dict[Side, Domains], target: Target, with_gradients: bool
    ) -> None:
        self._cuts, self._domains, self._target = cuts, domains, target
        self._with_gradients = with_gradients
        #: Where each cut's value is: a leaf, or the result of a shared node.
        self._places: dict[Key, Ref] = {}
        self._leaves: list[Leaf] = []
        self._shared: list[Node] = []
        #: For each leaf, the value of the new graph that it stands for, if there is one.
        self.new_values: list[Operand | None] = []

    def rewrite(self, region: Region) -> Rewrite:
        sides, uses = self._cuts.matching.sides, _uses(region)
        # Both sides get the old one's integers, so that a change to those is not blamed on them.
        computed = {
            key: _as_made(use) if key.write is None else use
            for key, (use, *_) in uses.items()
            if not self._is_free(use)
        }
        wanted = [Wanted(tuple(u.read for u in computed.values() if u.side is s)) for s in sides]
        producers = self._producers(wanted, computed)
        if any(map(_overwrites_what_is_wanted, producers, wanted)):
            raise Refused(Reason.NOT_PURE)
        shared_uses = _uses(producers)
        free = {
            key: [*uses.get(key, ()), *shared_uses.get(key, ())]
            for key in uses | shared_uses
            if key not in computed
        }
        self._add_leaves(free, selects_less=_selections(region[0]) > _selections(region[1]))
        for key, its in free.items():
            if key not in self._places and (key in shared_uses or len(its) == 2):
                self._places[key] = self._add_constant(its[0], self._shared)
        for subgraph, reads in zip(producers, wanted):
            keys = (key for key, use in computed.items() if use.side is subgraph.side)
            self._places.update(zip(keys, self._write(subgraph, reads, self._shared, {})))
        old = self._program(region[0], self._target.old, producers[:1])
        new = self._program(region[1], self._target.new, [])
        reads_nan = self._domains[sides[0]].reads_nan
        return Rewrite(old, new, self._target.about_checks, nan_is_read=reads_nan)

    def _producers(self, wanted: list[Wanted], computed: Container[Key]) -> list[Subgraph]:
        """Return the nodes of each side that make the `computed` cuts from free values."""
        old, new = self._cuts.matching.sides

        def is_free_in_old(value: Operand) -> bool:
            # The old side's nodes come first, so they cannot read what the new side's compute.
            cut = self._cuts.source(old, value, value.index, ()) if type(value) is Ref else None
            return self._domains[old].is_free(value) and cut not in computed

        return [
            subgraph_for(self._cuts, old, wanted[0], (), is_free_in_old),
            subgraph_for(self._cuts, new, wanted[1], (), self._domains[new].is_free),
        ]

    def _is_free(self, use: _Use) -> bool:
        return self._domains[use.side].is_free(use.value)

    def _add_leaves(self, free: dict[Key, list[_Use]], selects_less: bool) -> None:
        new = self._cuts.matching.new
        for key, uses in free.items():
            if self._domains[uses[0].side].stored_values(uses[0].value) is None:
                self._places[key] = Ref(len(self._leaves))
                self._leaves.append(self._leaf(uses, selects_less))
                self.new_values.append(next((use.value for use in uses if use.side is new), None))

    def _leaf(self, uses: list[_Use], selects_less: bool) -> Leaf:
        """Return the leaf for a cut, with every value that either graph can have there.

        `selects_less` says that a `where` is gone. Unlike a product with a mask, it kept any
        infinity out.
        """

        def either(holds: Callable[[Domains, Operand], object]) -> bool:
            return any(holds(self._domains[use.side], use.value) for use in uses)

        last, result = uses[-1], _leaf_type(uses)
        domains = self._domains[last.side]
        bounds = (self._domains[use.side].bound(use.value) for use in uses)
        below = next(filter(None, bounds), None)
        if result.dtype == "bool" or (either(Domains.is_mask) and not below):
            role = Role.MASK
        elif not result.floating:
            role = Role.INTEGER
        elif all(self._domains[use.side].is_probability(use.value) for use in uses):
            role = Role.PROBABILITY
        else:
            role = Role.WEIGHT if domains.entry(last.value) else Role.ACTIVATION
        leaf = Leaf(result, role, below=below, held=any(map(_is_held, uses)))
        if isinstance(last.value, State):
            leaf = replace(
                leaf, name=last_part(last.value.path), constant=domains.constant(last.value)
            )
        if role is Role.MASK and result.dtype != "bool":
            return replace(leaf, special=self._special_values(last))
        if not leaf.is_activation:
            return leaf
        infinite = either(Domains.is_masked_out) or (
            selects_less and either(Domains.may_be_singular)
        )
        learns = self._with_gradients and either(Domains.learns)
        return replace(leaf, learns=learns, masked_out=infinite)

    def _special_values(self, mask: _Use) -> tuple[int, ...]:
        """Return what either graph looks for in a mask, even where only one is run on it."""
        matching, found = self._cuts.matching, set[int]()
        assert isinstance(mask.value, Ref)
        partners = matching.to_new if mask.side is matching.old else matching.to_old
        for side, domains in self._domains.items():
            index = mask.value.index if side is mask.side else partners.get(mask.value.index)
            found.update(() if index is None else domains.special_values(Ref(index)))
        return tuple(sorted(found))

    def _add_constant(self, use: _Use, into: list[Node]) -> Ref:
        """Add the nodes that make a constant whose values the file has."""
        result = use.side.draft.tensor(use.value)
        texts = self._domains[use.side].stored_values(use.value)
        assert result is not None and texts is not None
        numbers = map(float, texts)
        items = tuple(
            int(n) if n.is_integer() and not result.floating else number(n) for n in numbers
        )
        flat, dtype = TensorType(result.dtype, (len(items),)), Sym("torch." + result.dtype)
        start = len(self._leaves) + len(into)
        into.append(Node("torch.tensor", (Make("list", items),), {"dtype": dtype}, flat))
        into.append(Node("torch.reshape", (Ref(start),), {"shape": result.shape}, result))
        return Ref(start + 1)

    def _write(
        self, subgraph: Subgraph, wanted: Wanted, into: list[Node], moved: dict[int, Ref]
    ) -> list[Ref]:
        """Add a subgraph's nodes to a program's, and return where the wanted values are.

        `moved` has the place of each node that is there already.
        """
        side, places = subgraph.side, dict(self._places)

        def place(operand: Operand, reader: int) -> Ref:
            if (key := subgraph.keys.get((operand, reader))) is None:
                assert isinstance(operand, Ref)
                return Ref(moved[operand.index].index, operand.item)
            if key not in places:
                places[key] = self._add_constant(_Use(side, (operand, reader)), into)
            return places[key]

        for index in sorted(subgraph.indices - moved.keys(), key=side.order.__getitem__):
            node = side.nodes[index].rewired(lambda operand, at=index: place(operand, at))  # type: ignore[misc]
            if CUSTOM_GRAD in node.modes:
                node = replace(node, modes=tuple(m for m in node.modes if m != CUSTOM_GRAD))
            moved[index] = Ref(len(self._leaves) + len(into))
            into.append(node)
        return [*(place(*read) for read in wanted.reads), *(moved[at] for at in wanted.results)]

    def _program(self, subgraph: Subgraph, wanted: Wanted, producers: list[Subgraph]) -> Program:
        nodes, moved = list(self._shared), dict[int, Ref]()
        results = self._write(subgraph, wanted, nodes, moved)
        count = len(nodes)
        for guard in () if self._target.about_checks else self._guards(subgraph, producers):
            self._write(guard, Wanted(), nodes, moved)
        leaves, guards = tuple(self._leaves), tuple(nodes[count:])
        return Program(leaves, tuple(nodes[:count]), tuple(results), len(self._shared), guards)

    def _guards(self, subgraph: Subgraph, producers: list[Subgraph]) -> Iterator[Subgraph]:
        """Yield the checks that can be worked out from the program's values alone.

        A new branch is none of them: what it does on its other way is not known to be the same.
        """
        side, is_old = subgraph.side, subgraph.side is self._cuts.matching.old
        near = [i for one in (subgraph, *producers) for i in (*one.indices, *one.sources)]
        near += [j for j in side.inputs if self._cuts.source(side, Ref(j), j, ()) in self._places]
        cuts = [key.source for key in self._places if type(key.source) is int]
        near += [self._cuts.matching.to_old[j] for j in cuts] if is_old else cuts

        def stops_at(value: Operand) -> bool:
            index = value.index if isinstance(value, Ref) else -1
            if index in subgraph.indices:
                return False
            at_hand = self._cuts.source(side, value, index, ()) in self._places
            return at_hand or (
                index not in side.only_checked and self._domains[side].is_free(value)
            )

        for check in _checks_after(side, near):
            if side.nodes[check].op == "expect" or (is_old and side.nodes[check].op == "branch"):
                try:
                    guard = subgraph_for(self._cuts, side, Wanted(results=(check,)), (), stops_at)
                except Refused:
                    continue
                if self._can_add(guard, guard.indices - subgraph.indices):
                    yield guard

    def _can_add(self, guard: Subgraph, added: set[int]) -> bool:
        known = all(key in self._places for (_, at), key in guard.keys.items() if at in added)
        nodes = (guard.side.nodes[index] for index in added)
        return known and all(can_run(n) and not (ops.written(n) or ops.draws(n)) for n in nodes)


def _as_made(use: _Use) -> _Use:
    """Return a read of a value before any write to it. The region makes those writes itself."""
    value = use.value
    return _Use(use.side, (value, value.index)) if isinstance(value, Ref) else use


def _overwrites_what_is_wanted(subgraph: Subgraph, wanted: Wanted) -> bool:
    """Return whether one value is only ready after a write that another must not have seen."""
    side, memory = subgraph.side, subgraph.side.draft.memory
    return any(
        side.order[write] > side.order[reader] and memory.storage(target) == memory.storage(value)
        for write in subgraph.indices
        for target in memory.writes.get(write, ())
        for value, reader in wanted.reads
    )


def _leaf_type(uses: list[_Use]) -> TensorType:
    """Where the types differ, as after a change of width, both sides are run on the new one."""
    side, value = uses[-1].side, uses[-1].value
    result = side.draft.type_of(value)
    if not isinstance(result, TensorType) or not result.static:
        raise Refused(Reason.NOT_PURE, side.nodes[value.index].op if isinstance(value, Ref) else "")
    if result.dtype not in _DTYPES or not result.strided:
        raise Refused(Reason.NOT_PURE, result.layout or result.dtype)
    # A table that one side keeps in float64 is the same cut only if it is read as float32.
    dtypes = {tensor.dtype for use in uses if (tensor := use.side.draft.tensor(use.value))}
    is_table = isinstance(value, State) and dtypes == {"float32", "float64"}
    return TensorType("float32" if is_table else result.dtype, result.shape)


def _is_held(use: _Use) -> bool:
    memory = use.side.draft.memory
    return bool(memory.writes) and memory.storage(use.value) in use.side.given


def _selections(subgraph: Subgraph) -> int:
    return sum(facts(node.op).selects for node in subgraph.nodes)


def _uses(subgraphs: Iterable[Subgraph]) -> dict[Key, list[_Use]]:
    """Return one use of each cut by each subgraph, in an order that is the same in every layer."""
    found: dict[Key, list[_Use]] = {}
    for subgraph in subgraphs:
        reads = sorted(subgraph.keys, key=lambda read: subgraph.side.order[read[1]])
        for key, read in {subgraph.keys[read]: read for read in reads}.items():
            found.setdefault(key, []).append(_Use(subgraph.side, read))
    return found


def _checks_after(side: Side, sources: list[int]) -> list[int]:
    """Return the checks that these nodes reach through nodes that feed nothing but checks."""

    def users(index: int) -> Iterable[int]:
        return side.only_checked.intersection(side.draft.users(index))

    reached = islice(reachable(sources if side.checks else (), users), len(sources) + _GUARD_REACH)
    checks = (index for index in reached if side.nodes[index].op in ops.CHECKS)
    return sorted(checks, key=side.order.__getitem__)[:_MOST_GUARDS]
