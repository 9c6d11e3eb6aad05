"""Finds a scheduler's rates, far beyond the steps that a test runs."""

from __future__ import annotations

import inspect
import itertools
import math
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...graph.step import STEPS, Schedule
from ..pytorch import private
from .group_settings import setting
from .optimizer_copies import steppable_copy

#: From a step to each group's rate, as a share of its first.
_Rates = Callable[[int], list[float]]
#: How far a rate has gone at a turn. No straight line gets there exactly on a step.
_PART = (3 - math.sqrt(5)) / 2
_MOST_WALKED = 10_000
#: How often the search for turns is split, between two stored steps.
_DEPTH = 3
_PLATEAU = "mode factor patience threshold threshold_mode cooldown eps".split()


def schedules(scheduler: Any) -> list[Schedule]:
    """Return the schedule of each of its optimizer's groups, whichever step it is at."""
    groups = range(len(scheduler.optimizer.param_groups))
    if isinstance(scheduler, ReduceLROnPlateau):
        shared = {key: setting(getattr(scheduler, key)) for key in _PLATEAU}
        floors = ({"min_lr": setting(floor)} for floor in scheduler.min_lrs)
        return [Schedule((), (), (), shared | floor) for floor in floors]

    @cache
    def rates(step: int) -> list[float | None]:
        try:
            return [rate if math.isfinite(rate) else None for rate in rates_at(step)]
        except Exception:  # As past the end of one cycle.
            return [None for _ in groups]

    with warnings.catch_warnings(action="ignore"):
        rates_at = _rates_of(scheduler)
        return [_schedule(lambda step, at=at: rates(step)[at]) for at in groups]  # type: ignore[misc]


def _schedule(rate: Callable[[int], float | None]) -> Schedule:
    turns = (turn for span in itertools.pairwise(STEPS) for turn in _turns(rate, *span, _DEPTH))
    rates = (None if found is None else float(f"{found:.7g}") for found in map(rate, STEPS))
    return Schedule((), tuple(rates), tuple(turns))


def _turns(rate: Callable[[int], float | None], first: int, last: int, depth: int) -> Iterator[int]:
    """Yield the turn between two steps and, if the rate is flat after it, those on either side."""
    if not depth or (turn := _turn(rate, first, last)) is None:
        return
    depth = depth - 1 if rate(turn) == rate(turn + 1) else 0
    yield from _turns(rate, first, turn - 1, depth)
    yield turn
    yield from _turns(rate, turn, last, depth)


def _turn(rate: Callable[[int], float | None], first: int, last: int) -> int | None:
    """Return the *turn*: the first step by which the rate has gone `_PART` of its way, if any."""
    start, end = rate(first), rate(last)
    if start is None or last - first < 2:
        return None
    if end is not None and math.isclose(start, end, rel_tol=1e-5, abs_tol=1e-9):
        return None

    def turned(step: int) -> bool:
        now = rate(step)
        return now is None or (end is not None and (now - start) / (end - start) > _PART)

    return bisect_left(range(last), True, first, key=turned)


def _rates_of(scheduler: Any) -> _Rates:
    inner, milestones = private.scheduler_parts(scheduler)
    parts = [_rates_of(part) for part in inner]
    if not parts:
        return _rates_of_copy(scheduler)
    if milestones is None:  # A chain, in which each scales the rate of the one before.
        return lambda step: [math.prod(each) for each in zip(*(part(step) for part in parts))]

    def in_turn(step: int) -> list[float]:
        at = bisect_right(milestones, step)
        return parts[at](step - (0, *milestones)[at])

    return in_turn


def _rates_of_copy(scheduler: Any) -> _Rates:
    """Return the rates of a copy that jumps straight to a step, as a million would take long."""
    copy = steppable_copy(scheduler, {id(scheduler.optimizer.state): {}})
    groups = copy.optimizer.param_groups
    firsts = [float(group.get("initial_lr", group["lr"])) for group in groups]
    by_epoch = type(copy).step.__module__.startswith("torch.")
    by_epoch = by_epoch and "epoch" in inspect.signature(copy.step).parameters
    counters: dict[str, int] = {}
    ones = [1.0] * len(groups)
    walked: list[list[float]] = []

    def jump(step: int, before: list[float]) -> list[float]:
        """Return the rates at a step, given those one step earlier. Both are shares of `firsts`."""
        vars(copy).update({name: step - 1 + ahead for name, ahead in counters.items()})
        for group, first, share in zip(groups, firsts, before):
            group["lr"] = first * share
        if by_epoch:
            copy.step(step)
        else:
            copy.step()
        return [float(group["lr"]) / (first or 1.0) for group, first in zip(groups, firsts)]

    def rates(step: int) -> list[float]:
        if not walked:
            counters.update(_counters(copy))
            walked.append(jump(0, ones))
        # A scheduler that makes each rate from the one before has to be walked there.
        if step > _MOST_WALKED or jump(1, ones) == jump(1, [0.5] * len(ones)):
            return jump(step, ones)
        while len(walked) <= step:
            walked.append(jump(len(walked), walked[-1]))
        return walked[step]

    return rates


def _counters(scheduler: Any) -> dict[str, int]:
    """Return the attributes that count steps, each with its lead on `last_epoch` or the least."""
    before = {name: value for name, value in vars(scheduler).items() if type(value) is int}
    scheduler.step()
    found = {name: at for name, at in before.items() if getattr(scheduler, name) == at + 1}
    first = found.get("last_epoch", min(found.values(), default=0))
    return {name: at - first for name, at in found.items()}
