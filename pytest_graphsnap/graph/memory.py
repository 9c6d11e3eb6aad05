"""Which values may share storage, and which writes each node therefore depends on."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

from . import ops
from .model import Entry
from .node import Node
from .traversal import Groups
from .types import TensorType
from .values import Make, Operand, Ref, State, Value

#: The caller's tensors may be views of each other, and so may the model's constants.
_INPUTS, _CONSTANTS = "inputs", "constants"


class Memory:
    """Groups values into storages. It errs toward sharing, which only fixes more of the order.

    `sequence` is the order in which the nodes run, as indices into `nodes`. A caller who knows
    that no node writes can save the search with `may_write`.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        state: Mapping[str, Entry],
        sequence: Sequence[int],
        may_write: bool = True,
    ) -> None:
        self._nodes, self._state, self._sequence = nodes, state, sequence
        self._storages = Groups[Hashable]()
        #: The operands that each writing node writes to.
        self.writes = ops.writes_in(nodes, sequence) if may_write else {}
        self._grouped = False

    @cached_property
    def _dirty(self) -> set[Hashable]:
        return {self.storage(o) for found in self.writes.values() for o in found}

    def settle(self) -> None:
        """Group the storages now, not lazily. Call it before the nodes are rewritten."""
        if self.writes and not self._grouped:
            self._group()

    def storage(self, operand: Operand) -> Hashable:
        if not self._grouped:
            self._group()
        return self._storages.find(operand.index if type(operand) is Ref else self._key(operand))

    def _group(self) -> None:
        self._grouped = True
        # The table names one tensor that a flat buffer overlaps, but there may be any others.
        wide = {State(p) for p, e in self._state.items() if e.shares and self._exceeds_owner(e)}
        if wide and any(not wide.isdisjoint(self._nodes[at].operands) for at in self._sequence):
            self._storages.join(*(self._key(State(path)) for path in self._state))
        for index in self._sequence:
            node = self._nodes[index]
            if node.op == "input":
                self._storages.join(_INPUTS, index)
            elif ops.is_fresh(node.op) and not node.tags and index not in self.writes:
                continue
            elif (shared := ops.aliased(node)) and not self._copies(node):
                for operand in shared:
                    self._storages.join(self._key(operand), index)

    def _exceeds_owner(self, entry: Entry) -> bool:
        """Whether a tensor reaches outside the one whose memory it `shares`."""
        shares, own = entry.shares, entry.type
        owner = shares and self._state.get(shares.path)
        if not (shares and own and owner and owner.type):
            return False
        last = sum(((size or 1) - 1) * stride for size, stride in zip(own.shape, shares.strides))
        end = shares.offset + (last + 1) * own.itemsize
        return shares.offset < 0 or end > owner.type.numel * owner.type.itemsize

    def mutated(self, operand: Operand) -> bool:
        """Whether anything writes to this value's storage, before or after."""
        return bool(self._dirty) and self.storage(operand) in self._dirty

    def written_after(self, index: int) -> bool:
        """Whether anything writes to a node's result, or its storage, once the node has run."""
        return self.mutated(Ref(index)) and index in self._overwritten

    @cached_property
    def _overwritten(self) -> set[int]:
        found: set[int] = set()
        later: set[Hashable] = set()
        for index in reversed(self._sequence):
            if self._storages.find(index) in later:
                found.add(index)
            if index in self.writes:
                later.update(map(self.storage, self.writes[index]))
        return found

    def outside(self) -> set[Hashable]:
        """Return the storages that outlive the call without being returned."""
        found = {self.storage(State(path)) for path in self._state}
        for index in self._sequence:
            node = self._nodes[index]
            if ops.existed_before(node):
                found.add(self.storage(Ref(index)))
            if node.op in ("keep", "escape", "gradient"):
                found.update(map(self.storage, node.operands))
        return found

    def dependencies(self) -> tuple[dict[int, list[int]], dict[int, list[int]]]:
        """Return, by node, the writes that it sees and the reads that it must wait for."""
        sees: dict[int, list[int]] = {}
        waits: dict[int, list[int]] = {}
        last_write: dict[Hashable, int] = {}
        readers: dict[Hashable, list[int]] = {}
        for index in self._sequence if self.writes else ():
            node = self._nodes[index]
            if node.op == "keep":  # It names a tensor, whatever is written to it later.
                continue
            for storage in dict.fromkeys(map(self.storage, node.operands)):
                if storage in self._dirty:
                    readers.setdefault(storage, []).append(index)
                    if storage in last_write:
                        sees.setdefault(index, []).append(last_write[storage])
            if index not in self.writes:
                continue
            for storage in dict.fromkeys(map(self.storage, self.writes[index])):
                waits.setdefault(index, []).extend(r for r in readers.pop(storage) if r != index)
                last_write[storage] = index
        return sees, waits

    def _key(self, operand: Operand) -> Hashable:
        if isinstance(operand, Ref):
            return operand.index
        entry = self._state.get(operand.path)
        if entry and entry.shares:
            return State(entry.shares.path)
        if entry is None or entry.kind == "const":
            return _CONSTANTS
        return State(entry.tied) if entry.tied else operand

    def _copies(self, node: Node) -> bool:
        """Whether a possible view is certainly a copy."""
        if node.op == "getitem" and len(node.args) == 2:
            index = node.args[1]
            parts = index if type(index) is tuple else (index,)
            if type(index) is Make and not all(isinstance(n, int) for n in index.items):
                parts = index.items if index.kind == "list" else ()  # torch reads it as a tuple.
            return any(
                _is_list(part) or (type(part) is Ref and self._nodes[part.index].shape)
                for part in parts
            )
        if node.op == "Tensor.to" and node.args and type(node.args[0]) is Ref:
            before = self._nodes[node.args[0].index].type
            return isinstance(before, TensorType) and node.dtype not in (before.dtype, None)
        return False


def _is_list(value: Value) -> bool:
    return type(value) is Make and value.kind == "list"
