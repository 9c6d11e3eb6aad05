"""What evaluation is asked: two small programs over the same leaves. Needs no torch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from ..graph.node import Node
from ..graph.syntax import template
from ..graph.types import TensorType, Type, part_of
from ..graph.values import Ref, Value


class Role(Enum):
    ACTIVATION = auto()
    WEIGHT = auto()
    #: Zeros and ones.
    MASK = auto()
    INTEGER = auto()


@dataclass(frozen=True, slots=True)
class Leaf:
    """A value that trials are free to choose."""

    type: TensorType
    role: Role
    #: Whether a gradient can flow to it.
    learns: bool = False
    #: Whether it outlives the call, so that a write to it counts as a result.
    held: bool = False
    #: For token ids and the like: the size of the table that the model looks them up in.
    below: int | None = None
    #: Whether the model can have put an infinity into it.
    masked_out: bool = False


@dataclass(frozen=True, slots=True)
class Program:
    """One side. A `Ref` counts the leaves, then the shared nodes, then `nodes`, then `guards`."""

    nodes: tuple[Node, ...]
    results: tuple[Ref, ...]
    #: Further nodes, among them checks. Where one of those fails, the model would not be here.
    guards: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Question:
    leaves: tuple[Leaf, ...]
    #: The real producers of what cannot be chosen freely, such as positions and masks.
    shared: tuple[Node, ...]
    old: Program
    new: Program
    #: Whether the results are checks, which are compared by the way that they go.
    about_checks: bool = False
    #: Whether the results also have to lie in memory alike.
    about_strides: bool = False

    @property
    def sides(self) -> tuple[Program, Program]:
        return self.old, self.new

    @property
    def start(self) -> int:
        """The index of a side's first node."""
        return len(self.leaves) + len(self.shared)

    def nodes(self) -> Iterator[Node]:
        """Yield the nodes that have to run."""
        yield from (*self.shared, *self.old.nodes, *self.new.nodes)

    def node_at(self, program: Program, value: Value) -> Node | None:
        if type(value) is not Ref or value.index < len(self.leaves):
            return None
        if value.index < self.start:
            return self.shared[value.index - len(self.leaves)]
        at = value.index - self.start
        return (
            program.nodes[at]
            if at < len(program.nodes)
            else program.guards[at - len(program.nodes)]
        )

    def type_of(self, program: Program, value: Value) -> Type:
        if node := self.node_at(program, value):
            return part_of(node.type, value.item)
        return self.leaves[value.index].type if type(value) is Ref else None

    @cached_property
    def key(self) -> Hashable:
        """The same for the same question in another layer."""
        sides = [(_key(p.nodes), p.results, _key(p.guards)) for p in self.sides]
        return (self.leaves, _key(self.shared), *sides, self.about_checks, self.about_strides)


def _key(nodes: tuple[Node, ...]) -> Hashable:
    return tuple([(template(n), tuple(n.operands), n.type, n.modes) for n in nodes])
