"""What is known about a difference, beyond that it is there."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from ..verify.answer import Answer


@dataclass(frozen=True, slots=True)
class Cost:
    """What a rewrite adds: to the model's FLOPs as a share, to its largest tensor as a factor."""

    flops: float
    largest: float


@dataclass(frozen=True, eq=False, slots=True)
class Evaluated:
    """The answer for one region. All of the region's differences share this object."""

    answer: Answer
    #: The module that holds the whole region.
    home: str
    #: Set if it computes the same, and costs too much.
    cost: Cost | None = None


class Follows(Enum):
    """It is judged through the difference that it follows from."""

    #: A size or a dtype went along with an operand's.
    SIZES = auto()
    #: The joint graph only mirrors the forward one.
    FORWARD_PASS = auto()
    #: The joint graph holds sizes that depend on this run's values.
    VALUES = auto()
    #: The graphs agree once the converter of `migrate=` has made the new weights.
    MIGRATION = auto()


@dataclass(frozen=True, slots=True)
class Respelled:
    """The same forward operation runs as other ATen ones, which have another backward too."""


Evidence: TypeAlias = Evaluated | Follows | Respelled
