"""What can differ between two training steps."""

from __future__ import annotations

from ..graph.step import Event, Names, Rule, Schedule, Setting
from .differences import Difference


class StepDifference(Difference):
    #: Those that it concerns, by their new names; none if it concerns them all.
    parameters: Names = ()


class EventCameOrWent(StepDifference):
    event: Event
    added: bool
    #: Whether the step that lacks it has others of its kind.
    others: bool


class EventRepeated(StepDifference):
    event: Event
    before: int


class EventsSwapped(StepDifference):
    """`event` came after `other`, and now comes before it."""

    event: Event
    other: Event


class ReachChanged(StepDifference):
    """An event applies to more parameters, or to fewer."""

    event: Event
    added: bool


class SettingChanged(StepDifference):
    #: Its path, such as "betas[1]".
    key: str
    before: Setting
    after: Setting
    #: Whose setting it is, if not a group's.
    event: Event | None = None


class OptimizersChanged(StepDifference):
    """The classes of the optimizers that update some parameters. Either side may have none."""

    before: tuple[str, ...]
    after: tuple[str, ...]
    get_gradients: bool


class RuleChanged(StepDifference):
    optimizer: str
    #: None where it could not be tried.
    before: Rule | None
    after: Rule | None
    #: The sizes of gradient at which the weights move otherwise.
    sizes: tuple[str, ...] = ()


class ScheduleCameOrWent(StepDifference):
    added: bool


class ScheduleChanged(StepDifference):
    before: Schedule
    after: Schedule
    #: The position in STEPS of the first rate that differs, if one does.
    at: int | None
    #: What the old and the new rates are shares of.
    rates: tuple[Setting, Setting]
