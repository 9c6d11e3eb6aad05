"""Turns a matching into differences: what was added, removed, altered, rewired or moved."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from ...graph import ops
from ...graph.modes import Autocast
from ...graph.node import Node
from ...graph.tags import Flag, GradientOf, PartOf, Tags
from ...graph.traversal import reachable
from ...graph.types import TensorType, Type
from ...graph.values import Operand, Ref, State
from ..differences import (
    Added,
    ArgumentChanged,
    CheckChanged,
    EffectsChanged,
    ModeChanged,
    Moved,
    NodeDifference,
    OutcomeChanged,
    Removed,
    Reordered,
    Replaced,
    Retyped,
    Rewired,
)
from ..match.ignored import Ignored
from ..match.matching import Matching
from ..match.side import CHECK, Side
from ..policy import NOTED, Policy
from . import arguments, node_kinds
from .order_diff import reordered

#: How far to look through added or removed nodes for where an operand comes from.
_REACH = 64
_UNCOUNTED = (Flag.GLOBAL, Flag.TABLE, Flag.VALUE_DEPENDENT, Flag.CUDA_SCALE)

#: An operand of an old node, and the one in its place in the new node.
_Operands = tuple[Operand, Operand]
Found = TypeVar("Found", bound=NodeDifference)


@lru_cache(maxsize=256)
def _shared_set(names: tuple[str, ...]) -> frozenset[str]:
    """Return one object for equal sets, since there may be a difference for every node."""
    return frozenset(names)


def same_type(a: Type, b: Type) -> bool:
    """Return whether two types agree. An unknown type or size agrees with any."""
    if a == b or "any" in (a, b):
        return True
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same_type, a, b))
    if not (isinstance(a, TensorType) and isinstance(b, TensorType)):
        return False
    sizes = len(a.shape) == len(b.shape) and all(
        x == y or None in (x, y) for x, y in zip(a.shape, b.shape)
    )
    return sizes and (a.dtype, a.layout) == (b.dtype, b.layout)


def counted_tags(node: Node) -> Tags:
    """Return the tags that say what a node does, and not where it is from."""
    return tuple(
        [t for t in node.tags if not isinstance(t, PartOf | GradientOf) and t not in _UNCOUNTED]
    )


class NodeDifferences:
    """All that differs between the nodes of two matched graphs, in `found`."""

    def __init__(self, matching: Matching, policy: Policy, is_joint: bool = False) -> None:
        self.matching, self.is_joint, self.ignored = matching, is_joint, Ignored(matching, policy)
        self._old, self._new = old, new = matching.old, matching.new
        #: The new nodes that have a partner, and read something else than it does.
        self.strays: set[int] = set()
        matched = [index for index in new.checks if index in matching.to_old]
        binding = [i for i in old.checks if i in matching.to_new or old.nodes[i].op == "branch"]
        self.found: list[NodeDifference] = [
            *self._unmatched(old, old.only_checked - old.feeding(binding)),
            *self._unmatched(new, new.only_checked - new.feeding(matched)),
            *(d for j in matching.open[new][:-1] if j in matching.to_old for d in self._compare(j)),
        ]
        edited = {d.new for d in self.found if d.new is not None and not d.inherited}
        edited -= {d.new for d in self.found if isinstance(d, Moved | OutcomeChanged)}
        for j, write, first in reordered(matching, edited):
            kind = "sharding" if ops.collectives(new.nodes[j]) else "compute"
            pair = matching.to_old[j], j
            self.found.append(self.make(Reordered, [kind], *pair, write=write, now_before=first))

    def make(
        self, form: type[Found], kinds: Iterable[str], old: int | None, new: int | None, **more: Any
    ) -> Found:
        """Return a difference of the class `form` between two nodes, of which one may be None."""
        side, index = (self._old, old) if new is None else (self._new, new)
        assert index is not None
        kinds = tuple(kinds)
        if index in side.only_noted and (old is None or old in self._old.only_noted):
            kinds = ("inert",)
        elif self.is_joint and kinds[0] not in NOTED:
            kinds = (node_kinds.in_joint_graph(side.nodes[index], kinds),)
        shared, module = _shared_set(kinds), side.home(index)
        return form(kinds=shared, module=module, matching=self.matching, old=old, new=new, **more)

    def _unmatched(self, side: Side, idle: set[int]) -> Iterator[NodeDifference]:
        """Yield what only this side has. The `idle` nodes feed only checks that steer nothing."""
        for index in self.matching.open[side]:
            node = side.nodes[index]
            if self.matching.pair_of(side, index) is not None or node.op == "input":
                continue
            pair = (index, None) if side is self._old else (None, index)
            if index not in idle:
                sizes = node.op in ("torch.reshape", "Tensor.expand")
                form = Removed if side is self._old else Added
                yield self.make(form, [node_kinds.of_operation(node)], *pair, sizes_only=sizes)
            elif node.op in ops.SINKS:
                yield self.make(CheckChanged, ["inert"], *pair)

    def _compare(self, j: int) -> Iterator[NodeDifference]:
        """Yield what differs between the new node `j` and its partner."""
        old, new, i = self._old, self._new, self.matching.to_old[j]
        a, b = old.nodes[i], new.nodes[j]
        if a.op == "input":
            return
        if old.calls[i] == CHECK == new.calls[j] and a.args[1:] != b.args[1:]:
            yield self.make(OutcomeChanged, ["inert"], i, j)
        pairs = self.matching.operand_pairs(i, j, old.keys, new.keys)
        rewired = self._rewired(j, pairs)
        retyped = not same_type(a.type, b.type)
        altered = old.calls[i] != new.calls[j] and not arguments.close_constants(a, b)
        upstream = self._type_changes(pairs) if retyped or altered or a.tags != b.tags else ()
        resized = bool(upstream)
        found: list[NodeDifference] = []
        if altered:
            reshaped = any(kind != "dtype" for kind in upstream)  # A cast changes no size.
            found.append(self._altered(i, j, reshaped and not rewired))
        if rewired:
            kinds = ["compute", "interface"] if b.op == "keep" else ["compute"]
            found.append(self.make(Rewired, kinds, i, j, operands=rewired))
        if a.modes != b.modes:
            found += self._other_modes(i, j)
        if a.tags != b.tags and counted_tags(a) != counted_tags(b):
            found.append(self._other_tags(i, j, resized))
        if retyped and not found:
            kinds = sorted(node_kinds.of_types(a.type, b.type))
            found.append(self.make(Retyped, kinds, i, j, sizes_only=True, inherited=resized))
        yield from found
        if old.places[i] != new.places[j] and all(one.inherited for one in found):
            yield self.make(Moved, ["layout"], i, j)

    def _rewired(self, j: int, pairs: Iterable[_Operands]) -> tuple[_Operands, ...]:
        """Return the operands that differ, unless added or removed nodes explain that."""
        strays = [(a, b) for a, b in pairs if not self.matching.same(a, b)]
        if strays:
            self.strays.add(j)
        return tuple([(a, b) for a, b in strays if not self.explained(a, b)])

    def _type_changes(self, pairs: Iterable[_Operands]) -> set[str]:
        """Return the kinds in which these operands' types differ, such as "shape" and "dtype"."""
        types = ((self._old.draft.type_of(a), self._new.draft.type_of(b)) for a, b in pairs)
        return {kind for a, b in types if not same_type(a, b) for kind in node_kinds.of_types(a, b)}

    def _altered(self, i: int, j: int, resized: bool) -> NodeDifference:
        """Describe another call. With `resized`, other sizes in it follow from its operands'."""
        a, b = self._old.nodes[i], self._new.nodes[j]
        keys = arguments.differing(a, b) if a.op == b.op else ()
        if not keys:
            kinds = sorted({node_kinds.of_operation(a), node_kinds.of_operation(b)})
            return self.make(Replaced, kinds, i, j)
        kinds = sorted({node_kinds.of_argument(b, key) for key in keys})
        sizes, inherited = arguments.only_sizes_differ(a, b, keys), resized and kinds == ["shape"]
        return self.make(
            ArgumentChanged, kinds, i, j, arguments=keys, sizes_only=sizes, inherited=inherited
        )

    def _other_modes(self, i: int, j: int) -> Iterator[ModeChanged]:
        was, now = ops.counted_modes(self._old.nodes[i]), ops.counted_modes(self._new.nodes[j])
        for kind, is_autocast in (("dtype", True), ("gradient", False)):
            lost = tuple(m for m in was if m not in now and isinstance(m, Autocast) == is_autocast)
            new = tuple(m for m in now if m not in was and isinstance(m, Autocast) == is_autocast)
            if lost or new:
                yield self.make(ModeChanged, [kind], i, j, lost=lost, gained=new)

    def _other_tags(self, i: int, j: int, resized: bool) -> EffectsChanged:
        before, after = ops.collectives(self._old.nodes[i]), ops.collectives(self._new.nodes[j])
        was, now = ([(c.name, c.group) for c in side] for side in (before, after))
        sizes = before != after and was == now
        kinds = ["sharding" if before or after else "compute"]
        return self.make(EffectsChanged, kinds, i, j, sizes_only=sizes, inherited=sizes and resized)

    def explained(self, a: Operand, b: Operand) -> bool:
        """Whether an operand differs only because nodes were put into its path, or taken out."""
        old, new, matching = self._old, self._new, self.matching
        lost = isinstance(a, Ref) and a.index not in matching.to_new
        gained = isinstance(b, Ref) and b.index not in matching.to_old
        if not (lost or gained):
            return False
        if isinstance(a, Ref) and isinstance(b, Ref):
            root = self.ignored.root(old, a.index)
            if root and root == self.ignored.root(new, b.index):
                return True
        before, after = self._matched_sources(old, a), self._matched_sources(new, b)
        if before is None or after is None:
            return True
        return bool(before & after) or (lost and gained and not (before or after))

    def _matched_sources(self, side: Side, start: Operand) -> set[Hashable] | None:
        """Return the state and the matched nodes nearest upstream, or None if they are far."""
        found: set[Hashable] = set()
        unmatched: set[int] = set()

        def upstream(operand: Operand) -> list[Operand]:
            if isinstance(operand, State):
                found.add(side.state_key(operand.path))
            elif (pair := self.matching.pair_of(side, operand.index)) is not None:
                found.add((pair, operand.item))
            else:
                unmatched.add(operand.index)
                return side.operands[operand.index]
            return []

        too_far = any(len(unmatched) > _REACH for _ in reachable([start], upstream))
        return None if too_far else found
