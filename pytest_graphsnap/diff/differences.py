"""What a comparison can find. Each difference is data, and has every kind that applies."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ..graph.conditions import Condition, Raises, Unrecorded, Varied
from ..graph.model import Entry
from ..graph.modes import Modes
from ..graph.node import Node
from ..graph.snapshot import Numerics, Recording, Sample
from ..graph.types import Type
from ..graph.values import Operand, Value
from .inert import TakenOut
from .match.matching import Matching
from .match.side import Side


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Difference:
    #: One with no kind is only context, and no policy fails on it.
    kinds: frozenset[str] = frozenset()
    module: str = ""
    breaks_checkpoints: bool = False


# Between nodes.


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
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


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Added(NodeDifference):
    pass


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Removed(NodeDifference):
    pass


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Replaced(NodeDifference):
    """Another operation stands in its place."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ArgumentChanged(NodeDifference):
    #: Positions and keywords.
    arguments: tuple[int | str, ...]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Rewired(NodeDifference):
    operands: tuple[tuple[Operand, Operand], ...]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Retyped(NodeDifference):
    """The same call gives a result of another type."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ModeChanged(NodeDifference):
    lost: Modes
    gained: Modes


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class EffectsChanged(NodeDifference):
    """Its collectives, or its other tags."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Moved(NodeDifference):
    """It runs in another module."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Reordered(NodeDifference):
    #: The write that it changed sides with; None if it moved among the draws and collectives.
    write: int | None = None
    now_before: bool = False


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class CheckChanged(NodeDifference):
    """A check came or went, with all that only it reads."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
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


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class OutputChanged(NodeDifference):
    path: str
    before: Slot
    after: Slot


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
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


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class CallChanged(Difference):
    """What a caller does with an ignored module."""

    callee: str
    what: Crossing


# What a difference that passes does to the model's caller.


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class OutputRetyped(Difference):
    path: str
    before: Type
    after: Type


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class InputWritten(Difference):
    input: Node
    added: bool


# Between inputs.


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class InputChanged(Difference):
    """An input came, went, or has another type."""

    before: Node | None
    after: Node | None


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ArgumentRenamed(Difference):
    before: str
    after: str


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ArgumentsReordered(Difference):
    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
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


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class TensorChanged(Difference):
    trait: Trait
    path: str
    old_path: str
    before: Entry
    after: Entry


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class TensorCameOrWent(Difference):
    path: str
    entry: Entry
    added: bool


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ModuleRenamed(Difference):
    before: str


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Renumbered(Difference):
    """Layers of one stack have other numbers: each one's old and new path."""

    layers: tuple[tuple[str, str], ...]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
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


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class PartCameOrWent(Difference):
    """Only one side has it, so it is not compared."""

    part: Part
    added: bool


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class FocusChanged(Difference):
    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class TolerancesChanged(Difference):
    before: Numerics
    after: Numerics


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class SampleDiverged(Difference):
    before: Sample
    after: Sample
    #: How many fingerprints were compared.
    among: int


# Between the conditions of `vary=`.

#: What a snapshot has under a condition; None if it does not have the condition.
Result = Recording | Raises | Unrecorded | None


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ConditionChanged(Difference):
    """At most one side has a graph under this condition."""

    condition: Condition
    before: Result
    after: Result


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class AxesChanged(Difference):
    """One side has no `vary=`, or has other free axes."""

    before: Varied | None
    after: Varied | None


# Between sets of snapshots.


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class SnapshotAdded(Difference):
    """It has no kind, so it passes: a new test changes no model."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class SnapshotRemoved(Difference):
    pass


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class CallAdded(Difference):
    """A recorded program makes a model call, or takes a step, that it did not before."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class RunChanged(Difference):
    """The runs of two revisions differ in a value or a setting."""


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class CourseChanged(Difference):
    """An optimizer's rates or parameters change otherwise after its recorded step."""
