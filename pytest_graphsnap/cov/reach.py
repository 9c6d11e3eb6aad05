"""What recordings have reached. That of several adds up, over tests and over processes."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from ..graph.node import Source


@dataclass(frozen=True, slots=True)
class Member:
    """Something that a class of the package holds. It is the same one in each layer and test."""

    #: The Python module of the class, and its name.
    home: str
    owner: str
    path: str

    def __str__(self) -> str:
        return f"{self.owner}.{self.path}"


class Neutral(StrEnum):
    """A value at which an operation gives the same result wherever it stands, or if it is gone."""

    RATE = "a dropout rate of 0"
    SCALE = "a scale of 1"
    WEIGHT = "a weight of 0"
    OFFSET = "an offset of 0"
    EXPONENT = "an exponent of 1"
    #: As a weight of 0 would, and a graph leaves it out.
    UNUSED = "a result that is never used"


@dataclass(frozen=True, slots=True)
class Setting:
    """A number that could be neutral."""

    kind: Neutral
    #: The attribute that holds it, or the line that uses it.
    place: Member | Source


@dataclass(frozen=True, slots=True)
class FileLines:
    """The statements of a file that are model code, each by its first line."""

    statements: tuple[int, ...]
    missing: frozenset[int]


@dataclass
class Reach:
    lines: set[Source] = field(default_factory=set)
    #: The modules that ran, and the parameters that were read.
    used: set[Member] = field(default_factory=set)
    #: What a recording left unused of a module that ran.
    idle_modules: set[Member] = field(default_factory=set)
    idle_parameters: set[Member] = field(default_factory=set)
    #: The settings that were seen at their neutral value, and at another.
    neutral: set[Setting] = field(default_factory=set)
    telling: set[Setting] = field(default_factory=set)

    def add(self, other: Reach) -> None:
        for name, found in vars(other).items():
            getattr(self, name).update(found)
