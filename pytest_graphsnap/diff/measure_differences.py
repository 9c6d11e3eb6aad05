"""What a comparison can find in the measures of `init=`, `cost=` and `compile=`."""

from __future__ import annotations

from enum import Enum

from ..graph.measures import Break
from ..graph.starts import Start, Trait
from .differences import Difference


class MeasureDifference(Difference):
    """A report words these apart from the differences between graphs."""


class StartChanged(MeasureDifference):
    path: str
    trait: Trait
    before: Start
    after: Start


class Figure(Enum):
    """Its value is its field in a `Usage`."""

    FLOPS = "flops"
    PEAK = "peak"
    SYNCS = "syncs"
    DROPPED = "dropped"


class UsageChanged(MeasureDifference):
    figure: Figure
    before: int
    after: int
    #: The same for the whole model, unless a focus leaves that out.
    whole: tuple[int, int] | None


class BreakCameOrWent(MeasureDifference):
    place: Break
    added: bool


class GraphCountChanged(MeasureDifference):
    before: int
    after: int
