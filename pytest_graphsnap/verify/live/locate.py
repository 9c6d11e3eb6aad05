"""Finds where one run parts from another, by values alone.

With random weights nearly every element of every tensor is unique. So a tensor is *explained* if
its elements occur anywhere in the other run, however they were fused, transposed, sharded or
cached. One that is not may still be right, as a partial sum is: it *heals* if an explained tensor
is computed from it. The runs part at the first tensor that leads to a wrong result, is not
explained, and does not heal.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import islice

import torch

from ...graph.traversal import reachable
from .closeness import BELOW_FLOAT32
from .places import Parting
from .trace import Step, Trace, sampled

#: So few misses are rounding after a cancellation.
NEARLY_ALL = 0.998
_MOST_EARLIER = 12
#: By what share values differ after a table that was rounded to float32.
_ROUNDED_TABLE = 1e-6


def pool_tolerance(rounded: bool, amount: float) -> float:
    """Return a share that covers rounding, and is well below the `amount` by which runs differ."""
    return min(_ROUNDED_TABLE if rounded else BELOW_FLOAT32, (amount or 1.0) / 300)


class Pool:
    """All values of some traces, such as those of all ranks, to look elements up in.

    Two values match if they are within `tolerance`, as a share of the tensor's size. In a large
    pool that is lowered, since any number would match some value by chance.
    """

    def __init__(self, traces: Sequence[Trace], tolerance: float) -> None:
        self._level = max(trace.level for trace in traces)
        found = [step.values for trace in traces for step in trace.steps if step.values is not None]
        values = torch.cat([*found, torch.zeros(1, dtype=torch.float64)])
        self._sorted = values[sampled(values, self._level)].unique()
        population = len(self._sorted) * 2**self._level
        self._tolerance = min(tolerance, 0.5 / population)
        self._chance = self._tolerance * population

    def explains(self, step: Step, enough: float = NEARLY_ALL) -> bool | None:
        """Return whether enough of a step's values are in the pool.

        None if it has no values, or so few that they could all have matched by chance.
        """
        if (values := step.values) is None or not len(values):
            return None
        reach = self._tolerance * (values.abs() + values.abs().mean())
        if self._level:
            # The sample is made of narrow intervals. Skip a value whose reach leaves its interval,
            # since the other run may have dropped its twin.
            inside = sampled(values - reach, self._level) & sampled(values + reach, self._level)
            inside &= sampled(values, self._level) & (reach < values.abs() / 2 ** (self._level + 6))
            values, reach = values[inside], reach[inside]
        at = torch.searchsorted(self._sorted, values - reach).clamp_(max=len(self._sorted) - 1)
        found = int(((self._sorted[at] - values).abs() <= reach).sum())
        if found == len(values) and self._chance**found > 1e-3:
            return None
        return found >= enough * len(values)


def locate(
    trace: Trace,
    pool: Pool,
    ends: Iterable[int],
    enough: float = NEARLY_ALL,
    awaited: Pool | None = None,
) -> Parting | None:
    """Return where the steps that lead to some wrong `ends` leave the pool's values.

    A tensor is explained if `enough` of it is in the pool. `awaited` has the values that the other
    run goes on to compute with where it parts. Where this run only moves them, it lacks a call.
    """
    steps, ends = trace.steps, list(ends)

    @cache
    def explained(at: int) -> bool | None:
        return pool.explains(steps[at], enough)

    def moved(at: int) -> bool:
        """Whether a step only moves values, or has none to go by, as a mask and an index have."""
        return explained(at) is None or _only_moves(trace, at)

    suspects = reachable(ends, lambda at: () if explained(at) else steps[at].reads)
    wrong = sorted(at for at in suspects if explained(at) is False)
    if not wrong:
        last = reachable(ends, lambda at: steps[at].reads if steps[at].values is None else ())
        is_reordered = any(map(explained, last))
        return _parting(trace, max(ends), explained, moved, False) if is_reordered else None
    heals = _healing(trace, wrong, max(ends), explained)
    lasting = [at for at in wrong if at not in heals] or wrong[-1:]
    if enough < NEARLY_ALL:  # A part that was meant to change is wrong only once it meets the rest.
        meeting = (
            at for at in lasting if not moved(at) and _has_right_operand(trace, at, explained)
        )
        lasting = [next(meeting, lasting[0])]
    first = lasting[0]
    # A wrong slice of a tensor that is partly right was computed with that tensor.
    while moved(first) and (
        earlier := [at for at in _sources(trace, first) if explained(at) is False]
    ):
        first = min(earlier)
    return _parting(trace, first, explained, moved, awaited=awaited)


def operands_of(trace: Trace, parting: Parting, tolerance: float) -> Pool:
    """Return the values that the first differing step reads."""
    steps = [trace.steps[at] for at in _sources(trace, parting.step)]
    return Pool([Trace(steps, trace.level)], tolerance)


def _healing(
    trace: Trace, wrong: list[int], end: int, explained: Callable[[int], bool | None]
) -> set[int]:
    """Return the steps, from the `wrong` ones on, from which an explained tensor is computed.

    Picking out the right part of a tensor, as an expert's tokens may be, does not heal it. Nor does
    a step after the `end`: a backward pass may read only a tensor's signs.
    """
    readers: dict[int, list[int]] = defaultdict(list)
    for at, step in enumerate(trace.steps[: end + 1]):
        for source in step.reads:
            readers[source].append(at)
    later = reachable(wrong, lambda at: () if explained(at) else readers[at])
    heals: set[int] = set()
    for at in sorted(later, reverse=True):
        if explained(at):
            heals.update(() if _only_moves(trace, at) else [at])
        elif not heals.isdisjoint(readers[at]):
            heals.add(at)
    return heals


def _sources(trace: Trace, at: int) -> list[int]:
    """Return the steps that a step reads, looking through whole views."""
    steps = trace.steps
    found = reachable(steps[at].reads, lambda i: steps[i].reads if steps[i].values is None else ())
    return [source for source in found if steps[source].values is not None]


def _has_right_operand(trace: Trace, at: int, explained: Callable[[int], bool | None]) -> bool:
    """Return whether a step reads an explained tensor, or none that is known to be wrong."""
    found = set(map(explained, _sources(trace, at)))
    return True in found or False not in found


def _only_moves(trace: Trace, at: int) -> bool:
    """Return whether all of a step's values are among its operands'."""
    values = trace.steps[at].values
    before = [v for i in _sources(trace, at) if (v := trace.steps[i].values) is not None]
    if values is None or not before:
        return values is None
    return bool(torch.isin(values[:64], torch.cat(before)).all())


def _parting(
    trace: Trace,
    first: int,
    explained: Callable[[int], bool | None],
    moved: Callable[[int], bool],
    new_values: bool = True,
    awaited: Pool | None = None,
) -> Parting:
    """Describe step `first`, the moves before it, the latest steps that agree, and the weights."""
    steps = trace.steps
    near = set(reachable([first], lambda at: steps[at].reads if at == first or moved(at) else ()))
    between = sorted((at for at in near - {first} if moved(at)), reverse=True)
    if awaited:
        passing = [
            at for at in between if any(awaited.explains(steps[i]) for i in _sources(trace, at))
        ]
        between = list(dict.fromkeys([*passing[-1:], *between]))
    earlier = sorted(reachable([first], lambda at: steps[at].reads), reverse=True)[1:]
    agreeing = (at for at in earlier if explained(at) and not moved(at))
    here = dict.fromkeys(name for at in (first, *between) for name in steps[at].held)
    read = dict.fromkeys(name for at in earlier for name in steps[at].held if name not in here)
    return Parting(
        first=steps[first].place,
        agreeing=tuple(steps[at].place for at in islice(agreeing, _MOST_EARLIER)),
        between=tuple(steps[at].place for at in between),
        read_here=tuple(here),
        read_earlier=tuple(read)[:_MOST_EARLIER],
        step=first,
        new_values=new_values,
    )
