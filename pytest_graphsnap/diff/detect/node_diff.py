"""Turns a matching into differences: what was added, removed, altered, rewired or moved."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import lru_cache
from typing import Any, TypeVar

from ...graph import ops
from ...graph.modes import Autocast, Modes
from ...graph.node import Node
from ...graph.tags import Flag, GradientOf, PartOf, Tags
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
from ..policy import NOTED
from . import arguments, node_kinds
from .order_diff import reordered

#: How far to look through added or removed nodes for where an operand comes from.
_REACH = 64
_UNCOUNTED = (Flag.GLOBAL, Flag.TABLE, Flag.VALUE_DEPENDENT, Flag.CUDA_SCALE)

Found = TypeVar("Found", bound=NodeDifference)


@lru_cache(maxsize=256)
def _shared_set(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(names)


def same_type(a: Type, b: Type) -> bool:
    """A size that depends on values agrees with any, and so does an unknown type."""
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


def counted_modes(node: Node) -> Modes:
    """Return the modes that can change what a node does."""
    if not node.modes or node.op in ops.CHECKS or node.op == "keep":
        return ()
    if not node.operands or (isinstance(node.type, TensorType) and not node.type.differentiable):
        return ()
    moves_only = ops.is_view(node.op)
    return tuple([m for m in node.modes if not (moves_only and isinstance(m, Autocast))])


class NodeDifferences:
    def __init__(self, matching: Matching, ignored: Ignored, is_joint: bool = False) -> None:
        self.matching, self.is_joint, self._ignored = matching, is_joint, ignored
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
        self, form: type[Found], its: Iterable[str], old: int | None, new: int | None, **more: Any
    ) -> Found:
        side, index = (self._old, old) if new is None else (self._new, new)
        assert index is not None
        its = tuple(its)
        if index in side.only_noted and (old is None or old in self._old.only_noted):
            its = ("inert",)
        elif self.is_joint and its[0] not in NOTED:
            its = tuple(node_kinds.in_joint_graph(side.nodes[index], its))
        module = side.home(index)
        return form(
            kinds=_shared_set(its), module=module, matching=self.matching, old=old, new=new, **more
        )

    def _unmatched(self, side: Side, idle: set[int]) -> Iterator[NodeDifference]:
        for index in self.matching.open[side]:
            node = side.nodes[index]
            if self.matching.pair_of(side, index) is not None or node.op == "input":
                continue
            pair = (index, None) if side is self._old else (None, index)
            if index in idle:
                if node.op in ops.SINKS:
                    yield self.make(CheckChanged, ["inert"], *pair)
                continue
            sizes = node.op in ("torch.reshape", "Tensor.expand")
            form = Removed if side is self._old else Added
            yield self.make(form, [node_kinds.of_operation(node)], *pair, sizes_only=sizes)

    def _compare(self, j: int) -> Iterator[NodeDifference]:
        old, new, matching = self._old, self._new, self.matching
        i = matching.to_old[j]
        a, b = old.nodes[i], new.nodes[j]
        if a.op == "input":
            return
        if old.calls[i] == CHECK == new.calls[j] and a.args[1:] != b.args[1:]:
            yield self.make(OutcomeChanged, ["inert"], i, j)
        pairs = matching.operand_pairs(i, j, old.keys, new.keys)
        strays = [(x, y) for x, y in pairs if not matching.same(x, y)]
        self.strays.update([j] * bool(strays))
        rewired = tuple([(x, y) for x, y in strays if not self.explained(x, y)])
        retyped = not same_type(a.type, b.type)
        altered = old.calls[i] != new.calls[j] and not arguments.close_constants(a, b)
        resized = (retyped or altered or a.tags != b.tags) and not all(
            same_type(old.draft.type_of(x), new.draft.type_of(y)) for x, y in pairs
        )
        found = [self._altered(i, j, resized and not rewired)] if altered else []
        if rewired:
            its = ["compute", *["interface"] * (b.op == "keep")]
            found.append(self.make(Rewired, its, i, j, operands=rewired))
        found += self._context(i, j, resized)
        if retyped and not found:
            its = sorted(node_kinds.of_types(a.type, b.type))
            found.append(self.make(Retyped, its, i, j, sizes_only=True, inherited=resized))
        if old.places[i] != new.places[j] and all(one.inherited for one in found):
            found.append(self.make(Moved, ["layout"], i, j))
        yield from found

    def _altered(self, i: int, j: int, resized: bool) -> NodeDifference:
        a, b = self._old.nodes[i], self._new.nodes[j]
        keys = arguments.differing(a, b) if a.op == b.op else ()
        if not keys:
            its = {node_kinds.of_operation(a), node_kinds.of_operation(b)}
            return self.make(Replaced, sorted(its | {"compute"} if len(its) > 1 else its), i, j)
        its = {node_kinds.of_argument(b, key) for key in keys}
        # Several kinds in one call were `compute` before each was told, and gates rely on that.
        its |= {"compute"} if len(its) > 1 else set()
        sizes = arguments.only_sizes_differ(a, b, keys)
        inherited = resized and its == {"shape"}
        return self.make(
            ArgumentChanged,
            sorted(its),
            i,
            j,
            arguments=keys,
            sizes_only=sizes,
            inherited=inherited,
        )

    def _context(self, i: int, j: int, resized: bool) -> Iterator[NodeDifference]:
        a, b = self._old.nodes[i], self._new.nodes[j]
        was, now = (counted_modes(a), counted_modes(b)) if a.modes != b.modes else ((), ())
        for kind in ("dtype", "gradient") if was != now else ():
            lost, gained = (
                tuple(
                    m
                    for m in mine
                    if m not in theirs and isinstance(m, Autocast) == (kind == "dtype")
                )
                for mine, theirs in ((was, now), (now, was))
            )
            if lost or gained:
                yield self.make(ModeChanged, [kind], i, j, lost=lost, gained=gained)
        if a.tags != b.tags and counted_tags(a) != counted_tags(b):
            before, after = ops.collectives(a), ops.collectives(b)
            groups = [[(c.name, c.group) for c in side] for side in (before, after)]
            sizes = before != after and groups[0] == groups[1]
            kind = "sharding" if before or after else "compute"
            yield self.make(
                EffectsChanged, [kind], i, j, sizes_only=sizes, inherited=sizes and resized
            )

    def explained(self, a: Operand, b: Operand) -> bool:
        """Whether an operand differs only because nodes were put into its path, or taken out."""
        old, new, matching = self._old, self._new, self.matching
        lost = isinstance(a, Ref) and a.index not in matching.to_new
        gained = isinstance(b, Ref) and b.index not in matching.to_old
        if not (lost or gained):
            return False
        if isinstance(a, Ref) and isinstance(b, Ref):
            root = self._ignored.root(old, a.index)
            if root and root == self._ignored.root(new, b.index):
                return True
        before, after = self._sources(old, a), self._sources(new, b)
        if before is None or after is None:
            return True
        return bool(before & after) or (lost and gained and not (before or after))

    def _sources(self, side: Side, start: Operand) -> set[Hashable] | None:
        found: set[Hashable] = set()
        pending, seen = [start], set()
        while pending:
            operand = pending.pop()
            if isinstance(operand, State):
                found.add(side.state_key(operand.path))
            elif (pair := self.matching.pair_of(side, operand.index)) is not None:
                found.add((pair, operand.item))
            elif operand.index not in seen:
                seen.add(operand.index)
                pending += side.operands[operand.index]
                if len(seen) > _REACH:
                    return None
        return found
