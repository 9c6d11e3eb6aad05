"""One of the two graphs in a comparison, with what matching and evaluation ask of its nodes."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TypeVar

from ...graph import ops
from ...graph.model import Entry
from ...graph.modes import BACKWARD, ROLES, Modes
from ...graph.node import Node
from ...graph.syntax import template
from ...graph.tags import Flag
from ...graph.traversal import producers, reachable
from ...graph.types import tensors_in
from ...graph.values import Operand, Ref, State
from ..inert import Relaxed
from .module_map import GONE

#: The call of a branch or an assertion, whose outcome depends on values.
CHECK = "check"
Label = TypeVar("Label", bound=Hashable)


def call_key(node: Node) -> str:
    """Return a node's call without its operands."""
    if node.op in ops.BRANCHES:
        return CHECK
    return template(node)


def role_of(node: Node) -> Modes:
    """Return the modes that say who ran a node of a joint graph."""
    return tuple([m for m in node.modes if m == BACKWARD or m in ROLES]) if node.modes else ()


def _is_incidental(node: Node) -> bool:
    return node.op == "keep" and (Flag.NOTE in node.tags or Flag.MEMO in node.tags)


def _sorted_keywords(node: Node) -> Node:
    if len(node.kwargs) < 2 or list(node.kwargs) == sorted(node.kwargs):
        return node
    return node.calling(node.op, *node.args, **dict(sorted(node.kwargs.items())))


class _ByNode(dict[int, Label]):
    """A label for each node, computed on first use, so that nodes set aside cost nothing."""

    def __init__(self, label: Callable[[int], Label]) -> None:
        self._label = label
        self._shared: dict[Label, Label] = {}

    def __missing__(self, index: int) -> Label:
        label = self._label(index)
        label = self[index] = self._shared.setdefault(label, label)
        return label


class Side:
    """One graph. `place` gives a module's path in the new graph, and `state_key` gives a tensor
    the key that it shares with its partner."""

    def __init__(
        self, draft: Relaxed, place: Callable[[str], str], state_key: Callable[[str], str]
    ) -> None:
        self.draft, self.place, self.state_key = draft, place, state_key
        self.nodes = nodes = draft.nodes
        self.sequence = draft.sequence
        places = {module: place(module) for module in {node.module for node in self.nodes}}
        #: Each node's module, by its path in the new graph.
        self.places = [places[node.module] for node in self.nodes]
        #: With the keywords sorted, so that their order does not count.
        self.calls = calls = _ByNode(lambda index: call_key(_sorted_keywords(nodes[index])))
        self.operands = operands = [
            _sorted_keywords(node).operands if node.kwargs else node.operands for node in nodes
        ]

        def key(index: int) -> Hashable:
            node = nodes[index]
            held = [state_key(o.path) for o in operands[index] if type(o) is State]
            return (calls[index], role_of(node), *(sorted(held) if ops.commutes(node) else held))

        def kind(index: int) -> Hashable:
            return (CHECK if calls[index] == CHECK else nodes[index].op, role_of(nodes[index]))

        #: All that a node says by itself; and the part of that which survives an edit.
        self.keys, self.kinds = _ByNode(key), _ByNode(kind)

    def feeding(self, roots: list[int]) -> set[int]:
        """Return the nodes that these depend on, themselves included."""
        sees = self.sees if roots else {}
        return set(reachable(roots, lambda at: (*producers(self.nodes[at]), *sees.get(at, ()))))

    @cached_property
    def sees(self) -> dict[int, list[int]]:
        """For each node, the in-place writes whose effect it reads."""
        return self.draft.memory.dependencies()[0]

    @cached_property
    def checks(self) -> list[int]:
        """The sinks that may come and go with a note."""
        nodes = self.nodes
        sinks = (index for index in self.sequence if nodes[index].op in ops.SINKS)
        return [i for i in sinks if nodes[i].op in ops.CHECKS or _is_incidental(nodes[i])]

    @cached_property
    def effects(self) -> list[int]:
        """The nodes that matter for their own sake: outputs, draws, collectives, outside writes."""
        memory = self.draft.memory
        return [
            index
            for index in self.sequence
            if self.nodes[index].op in ("return", "gradient")
            or (self.nodes[index].op == "keep" and not _is_incidental(self.nodes[index]))
            or ops.ordered(self.nodes[index])
            or any(
                memory.storage(target) in self.outside for target in memory.writes.get(index, ())
            )
        ]

    @cached_property
    def only_checked(self) -> set[int]:
        """The checks, and the nodes that feed nothing else."""
        return self.feeding(self.checks) - self.feeding(self.effects) if self.checks else set()

    @cached_property
    def only_noted(self) -> set[int]:
        """The sinks that are never more than a note, and the nodes that feed nothing else."""
        notes = [index for index in self.checks if Flag.NOTE in self.nodes[index].tags]
        others = [*self.effects, *set(self.checks).difference(notes)] if notes else []
        return self.feeding(notes) - self.feeding(others) if notes else set()

    @cached_property
    def order(self) -> dict[int, int]:
        return {index: at for at, index in enumerate(self.sequence)}

    @cached_property
    def inputs(self) -> list[int]:
        return [index for index in self.sequence if self.nodes[index].op == "input"]

    @cached_property
    def input_sizes(self) -> set[int | None]:
        types = (tensor for index in self.inputs for tensor in tensors_in(self.nodes[index].type))
        return {size for tensor in types for size in tensor.shape}

    @cached_property
    def ordered(self) -> list[int]:
        """The draws and the collectives."""
        return [index for index in self.sequence if ops.ordered(self.nodes[index])]

    def home(self, index: int) -> str:
        """Return a node's module by its new path, or by its old one if it is gone."""
        return self.nodes[index].module if GONE in self.places[index] else self.places[index]

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The table of state, by the keys that both sides share."""
        return {self.state_key(path): entry for path, entry in self.draft.state.items()}

    # Memory.

    @cached_property
    def outside(self) -> set[Hashable]:
        return self.draft.memory.outside()

    @cached_property
    def given(self) -> set[Hashable]:
        """The storages that were there before the call."""
        values: tuple[Operand, ...] = (*map(Ref, self.inputs), *map(State, self.draft.state))
        return set(map(self.draft.memory.storage, values))

    @cached_property
    def handed(self) -> Counter[Hashable]:
        """How many values of each storage the call hands out."""
        ends = (self.nodes[i] for i in self.effects if self.nodes[i].op in ops.HANDS_OUT)
        return Counter(self.draft.memory.storage(o) for node in ends for o in node.operands)

    @cached_property
    def exposed(self) -> Counter[Hashable]:
        """For each storage that code out of sight is given, its readers, the caller among them."""
        storage, nodes = self.draft.memory.storage, [self.nodes[i] for i in self.sequence]
        lent = {storage(o) for node in nodes if node.op in ops.GAPS for o in node.operands}
        readers = (node for node in nodes if lent and not ops.is_view(node.op))
        read = (storage(o) for node in readers for o in node.operands)
        return Counter(s for s in (*read, *self.given) if s in lent)

    @cached_property
    def writes_to(self) -> dict[Hashable, list[int]]:
        memory, found = self.draft.memory, defaultdict(list)
        for index, targets in memory.writes.items():
            for storage in dict.fromkeys(map(memory.storage, targets)):
                found[storage].append(index)
        return dict(found)

    def last_write(self, value: Operand, reader: int) -> int | None:
        """Return the write that a node sees in a value. What is kept shows all, even later ones."""
        if not self.draft.memory.mutated(value):
            return None
        writes = self.writes_to[self.draft.memory.storage(value)]
        if self.nodes[reader].op == "keep":
            return writes[-1]
        before = bisect_left(writes, self.order[reader], key=self.order.__getitem__)
        return writes[before - 1] if before else None

    def shares(self, index: int) -> list[Operand]:
        """Return the operands that a node writes to, or that its result may be a view of."""
        memory = self.draft.memory
        own = memory.storage(Ref(index))
        viewed = (o for o in ops.aliased(self.nodes[index]) if memory.storage(o) == own)
        return [*memory.writes.get(index, ()), *viewed]

    def bases(self, *values: Operand) -> list[Operand]:
        """Return the tensors that own the memory which these values are views of."""

        def viewed(one: Operand) -> list[Operand]:
            return self.shares(one.index) if isinstance(one, Ref) else []

        return [one for one in reachable(values, viewed) if not viewed(one)]

    def readers(self, index: int) -> list[int]:
        """Return the nodes that use a node's result, or see what it wrote."""
        return [*self.draft.users(index), *self._seen_by.get(index, ())]

    @cached_property
    def _seen_by(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for index, writes in self.sees.items():
            for write in writes:
                found[write].append(index)
        return found
