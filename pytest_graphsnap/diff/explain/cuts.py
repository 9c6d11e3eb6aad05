"""The pairs of values at which two graphs can be cut into regions.

A region takes the cuts before it as equal, and has to show that the cut after it is.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from ...graph import ops
from ...graph.digest import same_constant
from ...graph.model import Entry
from ...graph.traversal import producers, reachable
from ...graph.values import Operand, Ref, State
from ..detect.node_diff import NodeDifferences, same_type
from ..differences import Moved, OutcomeChanged, Reordered, Rewired
from ..match.side import Side
from ..match.tensor_map import same_values

#: How many nodes before a pair, and after it, are searched for one that it has moved past.
_NEAR = 16


@dataclass(frozen=True, slots=True)
class Key:
    """Names a value alike on both sides."""

    #: A pair's new index, or whatever else names an input, a tensor or an ignored module's result.
    source: Hashable
    item: tuple[int, ...] = ()
    #: The pair that last wrote to it.
    write: int | None = None


def is_widened(a: Entry, b: Entry) -> bool:
    """Return whether two constants are one table, in float32 and in float64."""
    if not (a.type and b.type and a.digest and b.digest) or a.type.shape != b.type.shape:
        return False
    dtypes = {a.type.dtype, b.type.dtype}
    return dtypes == {"float32", "float64"} and same_constant(a.digest, b.digest, "float32")


class Cuts:
    """The cuts of two matched graphs. A pair of nodes goes by the index of its new one, `j`."""

    def __init__(self, nodes: NodeDifferences) -> None:
        self.matching = matching = nodes.matching
        self.ignored, self._strays = nodes.ignored, nodes.strays
        #: The pairs whose own call differs, and not just what they read.
        self.edited = {
            one.new
            for one in nodes.found
            if one.old is not None and one.new is not None and not one.inherited
            and not isinstance(one, Rewired | Moved | OutcomeChanged | Reordered)
        }  # fmt: skip
        self.edited_roots = {self.ignored.around(one.module) for one in nodes.found} - {""}
        self.open = [self._open_storages(side) for side in matching.sides]
        self._not_cut: set[int] = set()
        #: The new nodes that may not be cuts, or may read other cuts than their partners do.
        self.in_question = (
            matching.open[matching.new] if self._is_local() else matching.new.sequence
        )
        for j in self.in_question:
            if j in matching.to_old and not self._can_cut(matching.to_old[j], j):
                self._not_cut.add(j)

    def _is_local(self) -> bool:
        """Whether nodes that were set aside read the same. A write or a constant can undo that."""
        for side in self.matching.sides:
            constants = (State(p) for p, entry in side.draft.state.items() if entry.fixed)
            if side.draft.memory.writes or any(self.has_changed(side, one) for one in constants):
                return False
        return not self.edited_roots

    def _open_storages(self, side: Side) -> set[Hashable]:
        """Return the storages whose writes or views differ, and so have to be run whole."""
        memory = side.draft.memory
        return {
            memory.storage(operand)
            for index in (side.sequence if memory.writes else ())
            if (j := self.matching.pair_of(side, index)) is None
            or j in self.edited
            or j in self._strays
            for operand in side.shares(index)
            if memory.mutated(operand)
        }

    def _can_cut(self, i: int, j: int) -> bool:
        """Whether what follows may take the old node `i` and its partner `j` as one value."""
        old, new = self.matching.sides
        for side, index, storages in zip((old, new), (i, j), self.open):
            if storages and any(
                side.draft.memory.storage(o) in storages for o in side.shares(index)
            ):
                return False
        if (j in self.edited or j in self._strays) and self._go_separate_ways(i, j):
            return False
        if j in self._strays and self._has_changed_places(i, j):
            return False
        if same_type(old.nodes[i].type, new.nodes[j].type) or new.nodes[j].op == "input":
            return True
        if any(isinstance(o, State) and self._is_widened(new, o) for o in new.operands[j]):
            return False
        # Other weights or inputs have given it another type, and nothing else differs.
        read = producers(new.nodes[j])
        return j not in self.edited and j not in self._strays and self._not_cut.isdisjoint(read)

    def _go_separate_ways(self, i: int, j: int) -> bool:
        """Whether what reads one of two nodes reads another on the other side. Then they only
        look alike, as the first step of a norm and the fused norm do."""
        old, new = (
            {self.matching.pair_of(side, user) for user in side.readers(index)} - {None}
            for side, index in zip(self.matching.sides, (i, j))
        )
        return bool(old) != bool(new)

    def _has_changed_places(self, i: int, j: int) -> bool:
        """Whether another pair comes shortly before this one on one side, and after it on the
        other. The two products in `(q * s) @ k` and `(q @ k) * s` are not equal at any size."""

        def around(side: Side, index: int) -> Iterator[set[int | None]]:
            for onward in (lambda at: producers(side.nodes[at]), side.readers):
                near = islice(reachable([index], onward), 1, _NEAR)
                yield {self.matching.pair_of(side, at) for at in near} - {None}

        (old_before, old_after), (new_before, new_after) = map(around, self.matching.sides, (i, j))
        return bool(old_before & new_after or old_after & new_before)

    def pair(self, side: Side, index: int) -> int | None:
        """Return the cut that a node is in, if it is in one."""
        j = self.matching.pair_of(side, index)
        return None if j in self._not_cut else j

    def key(
        self, side: Side, operand: Operand, reader: int, uncut: Container[int] = ()
    ) -> Key | None:
        """Name a value as `reader` sees it, if it is a cut."""
        source = self.source(side, operand, reader, uncut)
        write = side.last_write(operand, reader)
        if source is None or write is None:
            return source
        j = self.pair(side, write)
        return None if j is None or j in uncut else Key(source.source, source.item, j)

    def source(
        self, side: Side, operand: Operand, reader: int, uncut: Container[int]
    ) -> Key | None:
        """Name a value whatever was written to it, if it is a cut."""
        if isinstance(operand, State):
            return Key(self._tensor(side, operand))
        if self.edited_roots and (result := self._ignored_result(side, operand, reader)):
            return result
        j = self.pair(side, operand.index)
        if side.nodes[operand.index].op == "input":
            return Key(
                ("input", j if j is not None else (side is self.matching.old, operand.index))
            )
        return None if j is None or j in uncut else Key(j, operand.item)

    def _tensor(self, side: Side, tensor: State) -> Hashable:
        """A constant with other values is another tensor, whatever its name."""
        name = side.state_key(tensor.path)
        differs = self.has_changed(side, tensor) and not self._is_widened(side, tensor)
        return (name, side is self.matching.old) if differs else (name,)

    def _entries(self, side: Side, tensor: State) -> list[Entry]:
        """Return a tensor's old and new row, if both graphs have it."""
        rows = [one.entries.get(side.state_key(tensor.path)) for one in self.matching.sides]
        return [] if None in rows else [row for row in rows if row]

    def has_changed(self, side: Side, tensor: State) -> bool:
        """Return whether the code gives a tensor other values in the other graph."""
        rows = self._entries(side, tensor)
        if not any(row.kind == "const" for row in rows):
            # Another shape is another table, unless one number fills it: that may be loaded.
            shapes = {e.type.shape for e in rows if e.type and e.digest and not e.digest.is_filled}
            is_fixed = bool(rows) and all(row.fixed for row in rows)
            return is_fixed and (len(shapes) > 1 or not same_values(*rows))
        return rows[0].type != rows[1].type or not same_values(*rows)

    def _is_widened(self, side: Side, tensor: State) -> bool:
        """Return whether one graph keeps a table in float64, and only reads it as float32."""
        rows = self._entries(side, tensor)
        if not (rows and is_widened(*rows)):
            return False
        wide = self.matching.sides[bool(rows[1].type and rows[1].type.dtype == "float64")]
        name, nodes = side.state_key(tensor.path), wide.nodes

        def users(index: int) -> Iterable[int]:
            return () if ops.is_cast(nodes[index]) else wide.draft.users(index)

        paths = ((i, o.path) for i in wide.sequence for o in wide.operands[i] if type(o) is State)
        first = (index for index, path in paths if wide.state_key(path) == name)
        readers = (nodes[index] for index in reachable(first, users))
        return all(n.dtype == "float32" if ops.is_cast(n) else ops.is_view(n.op) for n in readers)

    def _ignored_result(self, side: Side, value: Ref, reader: int) -> Key | None:
        """Whatever an ignored module does, its results are taken as equal."""
        root = self.ignored.root(side, value.index)
        if root not in self.edited_roots or root == self.ignored.root(side, reader):
            return None
        ports = [of.get(root) for of in self.ignored.ports]
        before, after = (list(one.leaving) if one else [] for one in ports)
        mine = before if side is self.matching.old else after
        if len(before) != len(after) or value not in mine:
            return None
        return Key(("ignored", root, mine.index(value)))

    def after(self, j: int) -> Iterator[int]:
        """Yield the next cuts that read a pair, on either side, and the sinks."""
        matching = self.matching
        for side, start in zip(matching.sides, (matching.to_old[j], j)):

            def onward(index: int, side: Side = side, start: int = start) -> list[int]:
                is_cut = index != start and self.pair(side, index) is not None
                return [] if is_cut else side.readers(index)

            pairs = (self.pair(side, i) for i in reachable([start], onward) if i != start)
            yield from (pair for pair in pairs if pair is not None)
