"""What a comparison can find. Each difference is data, and has every kind that applies."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import dataclass_transform

from ..graph.conditions import Condition, Raises, Unrecorded, Varied
from ..graph.model import Entry
from ..graph.modes import Modes
from ..graph.node import Node
from ..graph.paths import parent_of
from ..graph.snapshot import Numerics, Recording, Sample
from ..graph.types import Type
from ..graph.values import Operand, Value
from .inert import TakenOut
from .match.matching import Matching
from .match.side import Side


@dataclass_transform(frozen_default=True, eq_default=False, kw_only_default=True)
class _Record:
    """Makes each subclass a frozen dataclass that takes keywords, and is equal only to itself."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, kw_only=True)(cls)


class Difference(_Record):
    #: One with no kind is only context, and no policy fails on it.
    kinds: frozenset[str] = frozenset()
    module: str = ""
    breaks_checkpoints: bool = False

    @property
    def modules(self) -> list[str]:
        """The modules that it concerns. It is ignored only if all of them are."""
        return [self.module]


# Between nodes.


class NodeDifference(Difference):
    matching: Matching
    #: The node's index on each side that has it.
    old: int | None
    new: int | None
    #: Whether only sizes differ, as they do after a change of the input's shape.
    sizes_only: bool = False
    #: Whether those sizes went along with an operand's.
    inherited: bool = False

    @property
    def ends(self) -> list[tuple[Side, int]]:
        """Each side that has the node, the old one first, with the node's index there."""
        sides = zip(self.matching.sides, (self.old, self.new))
        return [(side, index) for side, index in sides if index is not None]

    @property
    def nodes(self) -> list[Node]:
        return [side.nodes[index] for side, index in self.ends]

    @property
    def node(self) -> Node:
        """The new node, or else the old one."""
        if self.new is not None:
            return self.matching.new.nodes[self.new]
        assert self.old is not None
        return self.matching.old.nodes[self.old]


class Added(NodeDifference):
    """Only the new graph has the node."""


class Removed(NodeDifference):
    """Only the old graph has the node."""


class Replaced(NodeDifference):
    """Another operation stands in its place."""


class ArgumentChanged(NodeDifference):
    #: Positions and keywords.
    arguments: tuple[int | str, ...]


class Rewired(NodeDifference):
    operands: tuple[tuple[Operand, Operand], ...]


class Retyped(NodeDifference):
    """The same call gives a result of another type."""


class ModeChanged(NodeDifference):
    lost: Modes
    gained: Modes


class EffectsChanged(NodeDifference):
    """Its collectives, or its other tags."""


class Moved(NodeDifference):
    """It runs in another module."""


class Reordered(NodeDifference):
    #: The write that it changed sides with; None if it moved among the draws and collectives.
    write: int | None = None
    now_before: bool = False


class CheckChanged(NodeDifference):
    """A check came or went, with all that only it reads."""


class OutcomeChanged(NodeDifference):
    """A check came out another way."""


@dataclass(frozen=True, slots=True)
class Container:
    """In an output: "tuple", or the kind of a `Make`; and an object's fields."""

    kind: str
    fields: tuple[Value, ...] = ()


@dataclass(frozen=True, slots=True)
class Plain:
    """In an output: a value that is no tensor, as Python source."""

    source: str
    is_count: bool


#: What an output has at some path; None if nothing.
Slot = Operand | Container | Plain | None


class OutputChanged(NodeDifference):
    path: str
    before: Slot
    after: Slot


class InertPartChanged(Difference):
    part: TakenOut
    added: bool


class Crossing(Enum):
    """What has changed at the edge of an ignored module."""

    CALLS = auto()
    ARGUMENTS = auto()
    #: Which of its results is read.
    RESULT = auto()
    TYPE = auto()
    GRADIENTS = auto()


class CallChanged(Difference):
    """What a caller does with an ignored module."""

    callee: str
    what: Crossing


# What a difference that passes does to the model's caller.


class OutputRetyped(Difference):
    path: str
    before: Type
    after: Type


class InputWritten(Difference):
    input: Node
    added: bool


# Between inputs.


class InputChanged(Difference):
    """An input came, went, or has another type."""

    before: Node | None
    after: Node | None


def retypes_an_input(one: Difference) -> bool:
    """Return whether it is about an input that both sides have, with another shape or dtype."""
    return isinstance(one, InputChanged) and bool(one.before and one.after)


class ArgumentRenamed(Difference):
    before: str
    after: str


class ArgumentsReordered(Difference):
    before: tuple[str, ...]
    after: tuple[str, ...]


class FlagChanged(Difference):
    """A plain argument has another value. Alone, that is just another input."""

    name: str
    before: str
    after: str


# Between tables of state.


class Trait(Enum):
    """What about a tensor has changed."""

    NAME = auto()
    KIND = auto()
    FROZEN = auto()
    SAVED = auto()
    UNTIED = auto()
    TIED = auto()
    #: Whose memory it lies in, and where.
    SHARING = auto()
    #: The type that a hook gives it in the checkpoint.
    SAVED_AS = auto()
    SHAPE = auto()
    DTYPE = auto()
    PLACEMENT = auto()
    VALUES = auto()
    #: Its values were compared, and are unknown now.
    KNOWN = auto()
    #: Whether the backward pass reaches it.
    REACHED = auto()


class TensorChanged(Difference):
    trait: Trait
    path: str
    old_path: str
    before: Entry
    after: Entry

    @property
    def modules(self) -> list[str]:
        return [parent_of(self.old_path), self.module]


class TensorCameOrWent(Difference):
    path: str
    entry: Entry
    added: bool


class ModuleRenamed(Difference):
    before: str

    @property
    def modules(self) -> list[str]:
        return [self.before, self.module]


class Renumbered(Difference):
    """Layers of one stack have other numbers: each one's old and new path."""

    layers: tuple[tuple[str, str], ...]

    @property
    def modules(self) -> list[str]:
        return [path for pair in self.layers for path in pair]


class Migrated(Difference):
    """The weights are laid out in another way, which the converter of `migrate=` accounts for."""

    trials: int


# Between what was recorded, and between measures.


class Part(Enum):
    BACKWARD = auto()
    NUMERICS = auto()
    INIT = auto()
    COST = auto()
    COMPILE = auto()


class PartCameOrWent(Difference):
    """Only one side has it, so it is not compared."""

    part: Part
    added: bool


class FocusChanged(Difference):
    before: tuple[str, ...]
    after: tuple[str, ...]


class TolerancesChanged(Difference):
    before: Numerics
    after: Numerics


class SampleDiverged(Difference):
    before: Sample
    after: Sample
    #: How many fingerprints were compared.
    among: int


# Between the conditions of `vary=`.

#: What a snapshot has under a condition; None if it does not have the condition.
Result = Recording | Raises | Unrecorded | None


class ConditionChanged(Difference):
    """At most one side has a graph under this condition."""

    condition: Condition
    before: Result
    after: Result


class AxesChanged(Difference):
    """One side has no `vary=`, or has other free axes."""

    before: Varied | None
    after: Varied | None


# Between sets of snapshots.


class SnapshotAdded(Difference):
    """It has no kind, so it passes: a new test changes no model."""


class SnapshotRemoved(Difference):
    """It fails under every policy, since nothing checks its model any more."""


class CallAdded(Difference):
    """A recorded program makes a model call, or takes a step, that it did not before."""


class RunChanged(Difference):
    """The runs of two revisions differ in a value or a setting."""


class CourseChanged(Difference):
    """An optimizer's rates or parameters change otherwise after its recorded step."""
