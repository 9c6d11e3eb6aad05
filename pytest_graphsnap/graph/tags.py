"""Facts about a node that its operation's name does not tell: its effects, and where it is from."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias


class Flag(StrEnum):
    """A fact with no detail. Its value is its word in a file."""

    #: It advances a random generator.
    RANDOM = "random"
    #: Its result may share storage with its operands.
    VIEW = "view"
    #: It matters although nothing reads it.
    EFFECT = "effect"
    #: A constant that was there before the call, outside the model.
    GLOBAL = "global"
    #: A constant that came from NumPy after other values had gone there.
    TABLE = "table"
    #: A collective that is not waited for before its tensors are used.
    UNAWAITED = "unawaited"
    REQUIRES_GRAD = "requires-grad"
    #: An integer or float input that is meant to hold only zeros and ones.
    MASK = "mask"
    #: An input that is no argument: a batch that the call loads itself.
    DATA = "data"
    #: The scale of a GradScaler for CUDA, which torch turns off where there is no GPU.
    CUDA_SCALE = "cuda-scale"
    #: On a "keep" or an "escape": a change to it gives a note, and never fails.
    NOTE = "note"
    #: On a "keep": a plain value that later calls read, and that this one overwrites for good.
    SETTING = "setting"
    #: On a "keep": a cache of what is the same in every call, so it may be added or removed.
    MEMO = "memo"
    #: On a "keep": the value is stored in an argument, and not on the model.
    GIVEN = "given"
    #: In a joint graph: its arguments hold only for the values that were recorded.
    VALUE_DEPENDENT = "value-dependent"
    #: On the "keep" nodes with which capture marks a focused module's arguments and results.
    BY_POSITION = "by-position"
    BY_NAME = "by-name"
    RESULT = "result"


@dataclass(frozen=True, slots=True)
class Writes:
    """It writes to the argument at this position, or with this keyword."""

    argument: int | str


@dataclass(frozen=True, slots=True)
class Collective:
    name: str
    #: How many ranks take part.
    group: int
    #: In bytes; None where that depends on values.
    size: int | None


@dataclass(frozen=True, slots=True)
class Reduction:
    """How a collective of DDP or FSDP2 reduces, if not by a sum."""

    name: str


@dataclass(frozen=True, slots=True)
class DividedBy:
    """What FSDP2 is set to divide gradients by."""

    divisor: float


@dataclass(frozen=True, slots=True)
class HookStep:
    """An operation of a DDP communication hook, and the literals among its arguments."""

    name: str
    literals: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class PartOf:
    """In a joint graph: the forward node that this one is part of, or differentiates."""

    node: str


@dataclass(frozen=True, slots=True)
class GradientOf:
    """In a joint graph: the forward node or the parameter whose gradient this one gives."""

    name: str


@dataclass(frozen=True, slots=True)
class Unrecognised:
    """A tag in a file that no release writes. It is compared as it stands."""

    text: str


Tag: TypeAlias = (
    Flag
    | Writes
    | Collective
    | Reduction
    | DividedBy
    | HookStep
    | PartOf
    | GradientOf
    | Unrecognised
)
Tags: TypeAlias = tuple[Tag, ...]
