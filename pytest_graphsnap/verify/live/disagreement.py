"""What any comparison of live code with a reference can find. It does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from .places import Parting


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


#: One of the tensors that are compared: what it is, and its name.
Key: TypeAlias = tuple[Compared, str]


class Cause(Enum):
    OTHER_VALUES = auto()
    OTHER_SHAPE = auto()
    #: The other side has no such tensor.
    MISSING = auto()
    #: The reference has none.
    EXTRA = auto()
    #: The other side's values are the reference's, times the factor.
    SCALED = auto()
    #: No rank has it for some of a weight's elements.
    NOT_HELD = auto()
    #: The ranks differ, and their sum is the reference's, times the factor.
    PARTIAL_SUM = auto()
    #: A rank has several copies of a weight, and the sum over all copies is the reference's.
    UNTIED = auto()
    #: The ranks differ, and their mean is the reference's.
    NOT_AVERAGED = auto()


@dataclass(frozen=True)
class Unequal:
    """One tensor that the sides disagree on."""

    what: Compared
    #: "" for all the weights of a port that have no namesake on the other side.
    name: str
    cause: Cause
    #: The largest difference, as a share of the largest element. Or the share that is not held.
    amount: float = 0.0
    factor: float = 1.0
    #: The reference's and the other side's, if they differ.
    shapes: tuple[tuple[int, ...], ...] = ()
    #: Those on which it is wrong, if the other side runs on ranks.
    ranks: tuple[int, ...] = ()

    @property
    def in_form(self) -> bool:
        """Whether one side has no values to compare with the other's."""
        return self.cause in (Cause.OTHER_SHAPE, Cause.MISSING, Cause.EXTRA, Cause.NOT_HELD)


@dataclass(frozen=True)
class Disagreement:
    """A trial that failed. Each relation adds what else it can find."""

    values: Values
    #: Whether the trial ran in float64.
    wide: bool
    unequal: tuple[Unequal, ...] = ()
    #: The first operation that differs, on each side.
    reference: Parting | None = None
    other: Parting | None = None
    #: An operator that drew random numbers.
    drew: str = ""
    #: Without `tolerance=`: a dtype of the other side's that holds less than the reference's.
    narrower: str = ""
    #: Whether sides that are over `tolerance=` agree once they run in float64.
    only_rounding: bool = False
