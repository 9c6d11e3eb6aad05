"""A training step, as its author thinks of it: events, optimizers, update rules and schedules."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import TypeAlias, TypeVar

from .node import Source
from .paths import natural

#: Parameters, each by the first of its names, in natural order.
Names: TypeAlias = tuple[str, ...]
Setting: TypeAlias = "bool | int | float | str | tuple[Setting, ...] | None"
Settings: TypeAlias = Mapping[str, Setting]

#: The steps at which a schedule's rates are stored.
STEPS = (0, *(digit * 10**power for power in range(6) for digit in (1, 2, 5)), 10**6)
#: The sizes of the gradients that an update rule is tried on.
GRADIENT_SIZES = {"ordinary": 1.0, "tiny": 1e-7, "huge": 1e3}


class Action(StrEnum):
    """What an event does. Independent events are stored in this order."""

    BACKWARD = "backward"
    UNSCALE = "unscale_"
    CLIP_NORM = "clip_grad_norm_"
    CLIP_VALUE = "clip_grad_value_"
    #: The step's own operations, which are in the graph, read or write gradients here.
    USE_GRADIENTS = "uses gradients"
    STEP = "optimizer.step"
    #: The step's own operations read weights that an optimizer has just updated.
    USE_WEIGHTS = "uses updated weights"
    UPDATE_SCALE = "scaler.update"
    SCHEDULE = "scheduler.step"
    #: Something other than a scheduler has changed a group's settings.
    SET = "sets param_groups"
    ZERO = "zero_grad"


@dataclass(frozen=True, slots=True)
class Event:
    action: Action
    parameters: Names = ()
    settings: Settings = field(default_factory=dict)
    #: How often it happens in a row.
    times: int = 1
    source: Source | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Group:
    """The parameters that one class of optimizer updates with the same settings."""

    optimizer: str
    parameters: Names
    settings: Settings


@dataclass(frozen=True, slots=True)
class Rule:
    """An update rule: what the optimizer did to seeded test tensors in place of `parameters`."""

    parameters: Names
    #: The least precise dtype that it computes in, when given the most precise that it accepts.
    precision: str
    #: The keys of its state for each parameter, such as "exp_avg".
    state: tuple[str, ...]
    #: For each of GRADIENT_SIZES: how far the weights moved, and a projection of that.
    moves: tuple[tuple[float, float], ...]


@dataclass(frozen=True, slots=True)
class Schedule:
    """A learning-rate schedule, sampled at STEPS."""

    parameters: Names
    #: At each of STEPS, as a share of the group's `lr`. None where the scheduler refuses the step.
    rates: tuple[float | None, ...]
    #: Between two of STEPS whose rates differ: the step at which the rate has gone part of the way.
    turns: tuple[int, ...]
    #: The settings of a scheduler that follows a metric. Such a one has no `rates`.
    settings: Settings = field(default_factory=dict)


Row = TypeVar("Row", Event, Group, Rule, Schedule)


@dataclass(frozen=True, slots=True)
class Step:
    events: tuple[Event, ...] = ()
    groups: tuple[Group, ...] = ()
    rules: tuple[Rule, ...] = ()
    schedules: tuple[Schedule, ...] = ()

    def outline(self) -> Step:
        """Return the events and groups, which are all that a call's inputs or mode can change."""
        return Step(self.events, self.groups)

    def renamed(self, rename: Callable[[str], str | None]) -> Step:
        """Return the step with its parameters renamed. One that is renamed to None is dropped."""

        def moved(rows: tuple[Row, ...]) -> tuple[Row, ...]:
            new = (names(filter(None, map(rename, row.parameters))) for row in rows)
            pairs = zip(rows, new)
            return tuple(replace(r, parameters=n) for r, n in pairs if n or not r.parameters)

        return Step(
            moved(self.events), moved(self.groups), moved(self.rules), moved(self.schedules)
        )


def names(paths: Iterable[str]) -> Names:
    return tuple(sorted(set(paths), key=natural))
