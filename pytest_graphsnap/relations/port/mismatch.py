"""What a comparison with a reference found. It does not import torch."""

from __future__ import annotations

from dataclasses import dataclass

from ...graph.conditions import Condition
from ...verify.live.disagreement import Disagreement


@dataclass(frozen=True)
class Misplaced:
    """A `place` in the other's weights, and which of the reference's it holds and should hold."""

    place: str
    holds: str
    expected: str


@dataclass(frozen=True)
class Mismatch(Disagreement):
    condition: Condition | None = None
    #: The error of the other side, where only it raised, and the line of that.
    raised: str = ""
    raised_at: tuple[str, int] | None = None
    #: Whether an earlier trial passed.
    passed_before: bool = False
    misplaced: tuple[Misplaced, ...] = ()
    #: Without a converter: the weights of either side that kept their own values.
    unpaired: tuple[str, ...] = ()
    #: Buffers of one name that hold other values on each side.
    buffers: tuple[str, ...] = ()
    tolerance: float | None = None


@dataclass(frozen=True)
class PortAnswer:
    mismatch: Mismatch | None
    trials: int
    #: Why the code could not run in float64, if it could not.
    not_wide: str = ""
    #: The reference's results that the other side has no counterpart for.
    left_out: tuple[str, ...] = ()
