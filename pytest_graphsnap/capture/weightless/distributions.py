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
from ..meta_device import CPU


@dataclass(frozen=True, slots=True)
class Constant:
    #: NaN where nothing has been written.
    value: float


@dataclass(frozen=True, slots=True, eq=False)
class Draw:
    #: The inverse CDF of a random distribution.
    quantile: Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True, slots=True, eq=False)
class Values:
    """A sample of a real tensor for which there is no recipe."""

    sample: torch.Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Applied:
    """An elementwise operator, with recipes in place of its tensors."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False)
class Patched:
    """A storage of `size` elements, of which one view has been written to."""

    rest: Recipe
    part: Recipe
    size: int
    offset: int
    #: The view's strides, each with its length, the longest stride first.
    axes: tuple[tuple[int, int], ...]


Recipe = Constant | Draw | Values | Applied | Patched


def normal(mean: float, std: float, low: float = -math.inf, high: float = math.inf) -> Recipe:
    if not std:
        return Constant(mean)
    a, b = ((1 + math.erf((edge - mean) / std / math.sqrt(2))) / 2 for edge in (low, high))
    return Draw(lambda p: mean + std * torch.special.ndtri(a + (b - a) * p))


def uniform(low: float, high: float) -> Recipe:
    return Draw(lambda p: low + (high - low) * p)


def positions(size: int) -> torch.Tensor:
    """Return SAMPLE indices below `size`, evenly spread but jittered, to favour no column."""
    steps = torch.arange(SAMPLE, device=CPU)
    if size <= SAMPLE:
        return steps * size // SAMPLE
    return ((steps + _probabilities(-1)) * (size / SAMPLE)).long().clamp(max=size - 1)


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a real tensor's elements in their order, or SAMPLE of them."""
    size = tensor.numel()
    flat = tensor.flatten()
    return (flat if size <= SAMPLE else flat[positions(size)]).to(CPU, copy=True)


@lru_cache(maxsize=16)
def _probabilities(draw: int) -> torch.Tensor:
    """Return SAMPLE evenly spaced probabilities, shuffled differently for each `draw`."""
    order = torch.randperm(SAMPLE, generator=torch.Generator().manual_seed(draw + 1), device=CPU)
    return (order.double() + 0.5) / SAMPLE


class Sampling:
    """Turns one recipe into SAMPLE values, without using the global random generator."""

    def __init__(self) -> None:
        self._done: dict[int, torch.Tensor] = {}
        self._draws = 0
        #: The real samples that went into it.
        self.given: list[torch.Tensor] = []

    def __call__(self, recipe: Any) -> Any:
        if not isinstance(recipe, Recipe):
            return recipe
        if id(recipe) not in self._done:
            self._done[id(recipe)] = self._sample(recipe)
        return self._done[id(recipe)]

    def _sample(self, recipe: Recipe) -> Any:
        match recipe:
            case Constant(value):
                return torch.full((SAMPLE,), value, dtype=torch.float64, device=CPU)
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
                left = positions(recipe.size) - recipe.offset
                inside = left >= 0
                for stride, length in recipe.axes:
                    inside &= left // stride < length
                    left = left % stride
                return torch.where(inside & (left == 0), self(recipe.part), self(recipe.rest))
