"""What a comparison with a reference found. It does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ...graph.conditions import Condition
from ...verify.live.places import Parting


class Values(Enum):
    """The weights and inputs of a trial."""

    #: Random weights, and the given inputs.
    RANDOM = auto()
    #: Random weights and inputs, smaller or larger than usual.
    SMALL = auto()
    LARGE = auto()
    #: The reference's own weights, and the given inputs.
    OWN = auto()


class Compared(Enum):
    RESULT = auto()
    GRADIENT = auto()
    UPDATE = auto()


@dataclass(frozen=True)
class Unequal:
    """One tensor that the sides disagree on."""

    what: Compared
    #: "" for all the weights that have no namesake on the other side.
    name: str
    #: The largest difference, as a share of the largest element.
    amount: float = 0.0
    #: If they differ in more than values: each side's shape, or "" if it has no tensor.
    forms: tuple[str, str] | None = None
    #: Set if the other's is this multiple of the reference's.
    factor: float | None = None


@dataclass(frozen=True)
class Misplaced:
    """A `place` in the other's weights, and which of the reference's it holds and should hold."""

    place: str
    holds: str
    expected: str


@dataclass(frozen=True)
class Mismatch:
    values: Values
    condition: Condition | None
    unequal: tuple[Unequal, ...] = ()
    #: The error of the other side, where only it raised, and the line of that.
    raised: str = ""
    raised_at: tuple[str, int] | None = None
    wide: bool = True
    #: Whether an earlier trial passed.
    passed_before: bool = False
    reference: Parting | None = None
    other: Parting | None = None
    misplaced: tuple[Misplaced, ...] = ()
    #: Without a converter: the weights of either side that kept their own values.
    unpaired: tuple[str, ...] = ()
    #: Buffers of one name that hold other values on each side.
    buffers: tuple[str, ...] = ()
    #: Without a tolerance: a dtype of the other's that holds less than the reference's.
    narrower: str = ""
    #: An operator that drew random numbers.
    drew: str = ""
    #: Whether a lossy port agrees once it runs in float64.
    only_rounding: bool = False
    tolerance: float | None = None


@dataclass(frozen=True)
class PortAnswer:
    mismatch: Mismatch | None
    trials: int
    #: Why the code could not run in float64, if it could not.
    not_wide: str = ""
    #: The reference's results that the other side has no counterpart for.
    left_out: tuple[str, ...] = ()
