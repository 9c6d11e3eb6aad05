"""The distribution of a tensor that has no values, as a recipe for a sample of it.

A recipe is cheap to note while a model is built, and is followed only if `init=` asks.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from ...graph.starts import SAMPLE

_CPU = torch.device("cpu")


@dataclass(frozen=True, slots=True)
class Constant:
    #: NaN where nothing has been written.
    value: float


@dataclass(frozen=True, slots=True, eq=False)
class Draw:
    #: From probabilities to values.
    quantile: Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, slots=True, eq=False)
class Values:
    """A sample of a real tensor, whose making was not followed."""

    sample: torch.Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Applied:
    """An elementwise operator, with laws in place of its tensors."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False)
class Patched:
    """A storage of `size` elements, of which one view has been written to."""

    rest: Law
    part: Law
    size: int
    offset: int
    #: The view's strides, each with its length, the longest stride first.
    axes: tuple[tuple[int, int], ...]


Law = Constant | Draw | Values | Applied | Patched


def normal(mean: float, std: float, low: float = -math.inf, high: float = math.inf) -> Law:
    if not std:
        return Constant(mean)
    a, b = ((1 + math.erf((edge - mean) / std / math.sqrt(2))) / 2 for edge in (low, high))
    return Draw(lambda p: mean + std * torch.special.ndtri(a + (b - a) * p))


def uniform(low: float, high: float) -> Law:
    return Draw(lambda p: low + (high - low) * p)


def positions(size: int) -> torch.Tensor:
    """Return SAMPLE positions in a tensor, spread evenly and in step with none of its axes."""
    steps = torch.arange(SAMPLE, device=_CPU)
    if size <= SAMPLE:
        return steps * size // SAMPLE
    return ((steps + _probabilities(-1)) * (size / SAMPLE)).long().clamp(max=size - 1)


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a real tensor's elements in their order, or SAMPLE of them."""
    size = tensor.numel()
    flat = tensor.flatten()
    return (flat if size <= SAMPLE else flat[positions(size)]).to(_CPU, copy=True)


@lru_cache(maxsize=16)
def _probabilities(draw: int) -> torch.Tensor:
    """Even steps give a law's moments almost exactly. Each draw has an order of its own."""
    order = torch.randperm(SAMPLE, generator=torch.Generator().manual_seed(draw + 1), device=_CPU)
    return (order.double() + 0.5) / SAMPLE


class Sampling:
    """Follows one recipe, with the same result whatever the seed."""

    def __init__(self) -> None:
        self._done: dict[int, torch.Tensor] = {}
        self._draws = 0
        #: The real samples that went into it.
        self.given: list[torch.Tensor] = []

    def __call__(self, law: Any) -> Any:
        if not isinstance(law, Law):
            return law
        if id(law) not in self._done:
            self._done[id(law)] = self._sample(law)
        return self._done[id(law)]

    def _sample(self, law: Law) -> Any:
        match law:
            case Constant(value):
                return torch.full((SAMPLE,), value, dtype=torch.float64, device=_CPU)
            case Draw(quantile):
                self._draws += 1
                return quantile(_probabilities(self._draws))
            case Values(sample):
                self.given.append(sample)
                spread = sample[positions(len(sample))]
                return spread.double() if spread.is_floating_point() else spread
            case Applied(operator, args, kwargs):
                first, *rest = map(self, args)
                first = first.clone() if isinstance(first, torch.Tensor) else first
                return operator(first, *rest, **{key: self(v) for key, v in kwargs.items()})
            case Patched():
                left = positions(law.size) - law.offset
                inside = left >= 0
                for stride, length in law.axes:
                    inside &= left // stride < length
                    left = left % stride
                return torch.where(inside & (left == 0), self(law.part), self(law.rest))
