"""The conditions under which `vary=` records a call again."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import product
from typing import TypeAlias

#: The length of each named axis.
Sizes: TypeAlias = Mapping[str, int]
SIZE_NAME = r"(?:batch|length|channels|height|width)(?:_\d)?"
_SIZE = re.compile(rf"({SIZE_NAME}) (\d{{1,3}}(?:,\d{{3}}){{0,3}})", re.ASCII)


class When(StrEnum):
    """How a condition differs from the first recording. The value begins its name in a file."""

    TRAIN = "in train mode"
    EVAL = "in eval mode"
    NO_GRAD = "under no_grad"
    BFLOAT16 = "in bfloat16"
    FLOAT16 = "in float16"
    AUTOCAST = "under autocast"
    PADDED = "with padding"
    UNPADDED = "without padding"
    EMPTY_ROW = "with an empty row in the mask"
    #: The first inputs, with the branches on a mask forced the other way, if no mask did that.
    OTHER_BRANCH = "on the other side of a branch on the mask"
    #: The sizes that formulas are fitted to.
    SAMPLED = "sampled at"
    OWN = "at the test's"
    EXACTLY = "at exactly"
    AT = "at"
    ABOVE = "above"
    BELOW = "below"


#: These differ from the first recording only in the masks, or in the branches taken on them.
MASKED = (When.PADDED, When.UNPADDED, When.EMPTY_ROW, When.OTHER_BRANCH)
_STEP = {When.ABOVE: 1, When.BELOW: -1}
_OPTIONAL = (When.OWN, When.EXACTLY, When.ABOVE, When.BELOW)


@dataclass(frozen=True, slots=True)
class Condition:
    """One way to record the call again, such as "in train mode" or "above length 512"."""

    when: When
    sizes: tuple[tuple[str, int], ...] = ()
    #: TRAIN or EVAL, for a size threshold at which the other mode behaves differently.
    mode: When | None = None

    def __str__(self) -> str:
        sizes = ", ".join(f"{name} {n:,}" for name, n in self.sizes)
        return " ".join(filter(None, (self.when, sizes, self.mode)))

    @property
    def only_sizes(self) -> bool:
        """Whether it is the call of the first recording, on inputs of other sizes."""
        return bool(self.sizes) and not self.mode

    @property
    def optional(self) -> bool:
        """Whether a file may omit it, if the size formulas reproduce its recording exactly."""
        return self.when in _OPTIONAL and not self.mode

    def resolved(self, first: Sizes) -> dict[str, int]:
        """Return the sizes to run at: `first`, updated with its own. "above 512" means 513."""
        return {**first, **{name: n + _STEP.get(self.when, 0) for name, n in self.sizes}}

    @staticmethod
    def named(text: str) -> Condition:
        """Invert `str`. Raises ValueError on anything else."""
        sizes = tuple((name, int(n.replace(",", ""))) for name, n in _SIZE.findall(text[:400]))
        for when, mode in product(When, (None, When.TRAIN, When.EVAL)):
            if str(found := Condition(when, sizes, mode)) == text:
                return found
        raise ValueError(f"{text[:80]!r} is not a condition")


@dataclass(frozen=True, slots=True)
class Raises:
    #: The class of the exception that the model raises under a condition. It is not compared.
    error: str


@dataclass(frozen=True, slots=True)
class Unrecorded:
    """The model has this condition, but it could not be run."""

    reason: str


@dataclass(frozen=True)
class Varied:
    """What a snapshot with `vary=` holds besides its recordings."""

    #: The sizes of the first recording.
    sizes: Sizes = field(default_factory=dict)
    #: The conditions that gave no recording, and why.
    graphless: Mapping[Condition, Raises | Unrecorded] = field(default_factory=dict)
    #: For a reader: what could not be varied, and why.
    unvaried: tuple[str, ...] = ()
