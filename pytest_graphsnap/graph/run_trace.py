"""What `graphsnap compare` keeps of one run: fingerprints of its tensors, and its settings.

A trace exists only while two runs are compared. It is not stored, and no fingerprint is shown.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from .node import Source

#: The most optimizer steps that are followed, which means traced operation by operation.
FOLLOWED_STEPS = 10
#: The `op` of values that no followed operation made: a gradient, a weight that an optimizer
#: updated, a tensor from NumPy, a file or a loader's worker, and a tensor put together from parts.
BACKWARD, UPDATE, OUTSIDE, PARTS = "backward", "update", "outside", "parts"
#: The `step` of settings that hold for the whole run.
WHOLE_RUN = -1


class Role(StrEnum):
    """Why a value matters. One without a role matters only through those made from it."""

    NONE = ""
    OUTPUT = "output"
    GRADIENT = "gradient"
    WEIGHT = "weight"
    #: The program read it, sampled from it, or computed it and used it no further.
    RESULT = "result"
    #: A result written into a tensor of an earlier step, such as a moving average.
    STATE = "state"


class Fingerprint(NamedTuple):
    """A tensor's norm, and its products with three fixed random vectors.

    The products are linear, so they differ by about the norm of the difference of two tensors.
    """

    size: int
    #: How many elements are NaN or infinite. They count as small numbers in the rest.
    not_finite: int
    norm: float
    first: float
    second: float
    third: float


@dataclass(slots=True)
class Traced:
    """One tensor of a run."""

    index: int
    step: int
    op: str
    fingerprint: Fingerprint
    #: The machine epsilon of its dtype, or 0 for integers and booleans.
    epsilon: float
    #: The project's lines that were running, the innermost first.
    stack: tuple[Source, ...]
    operands: tuple[int, ...] = ()
    #: The numbers that the operation computed with, and a checksum of its shapes and other options.
    numbers: tuple[float, ...] = ()
    options: int = 0
    in_model: bool = False
    #: Whether its first operand is a whole tensor from an earlier step.
    carried: bool = False
    #: The program's variable that held it, or for a weight or a gradient the parameter's path.
    name: str = ""
    role: Role = Role.NONE

    def row(self) -> list[Any]:
        return [getattr(self, name) for name in self.__slots__]


class Moment(NamedTuple):
    """A point in a run: its step, and how many values came before it."""

    step: int = 0
    values: int = 0


class Noted(NamedTuple):
    """Settings that values may not show, such as an optimizer's or a clipping threshold."""

    step: int
    name: str
    settings: dict[str, Any]
    stack: tuple[Source, ...] = ()


class Shown(NamedTuple):
    """A variable that a line of the program printed, logged or saved, the first time it ran."""

    step: int
    source: Source
    name: str
    fingerprint: Fingerprint


@dataclass
class RunTrace:
    values: dict[int, Traced] = field(default_factory=dict)
    noted: list[Noted] = field(default_factory=list)
    shown: list[Shown] = field(default_factory=list)
    #: For `--init`: the fields of each parameter's `Start`, and the call that drew it.
    starts: dict[str, Any] = field(default_factory=dict)
    #: The optimizer steps, and how many of the first were followed operation by operation.
    steps: int = 0
    followed: int = 0
    #: Whether the process reported its end, and whether `--max-calls` brought that about.
    ended: bool = False
    cut_short: bool = False

    def has_a_model(self) -> bool:
        return self.steps > 0 or any(each.role is Role.OUTPUT for each in self.values.values())

    def text(self) -> str:
        return json.dumps(vars(self) | {"values": [each.row() for each in self.values.values()]})

    @staticmethod
    def joined(texts: Iterable[str]) -> RunTrace:
        """Return a run from its pieces, in order. A value given again replaces the first."""
        run = RunTrace()
        for piece in map(json.loads, texts):
            for value in (Traced(*row) for row in piece["values"]):
                value.fingerprint, value.role = Fingerprint(*value.fingerprint), Role(value.role)
                value.stack, value.numbers = _stack(value.stack), tuple(value.numbers)
                run.values[value.index] = value
            for step, name, settings, stack in piece["noted"]:
                run.noted.append(Noted(step, name, settings, _stack(stack)))
            for step, (file, line), name, numbers in piece["shown"]:
                run.shown.append(Shown(step, (file, line), name, Fingerprint(*numbers)))
            run.followed = piece["followed"]
            run.starts |= piece["starts"]
            run.steps, run.ended, run.cut_short = piece["steps"], piece["ended"], piece["cut_short"]
        return run


def _stack(rows: Iterable[Any]) -> tuple[Source, ...]:
    return tuple((file, line) for file, line in rows)
