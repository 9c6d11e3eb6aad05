"""Runs a computation, and collects all that its caller could see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .answer import Reason, Refused
from .computation import Computation, Run, Settings
from .leaves import Leaf, Role


@dataclass
class Observation:
    """What one computation did in one trial."""

    run: Run
    results: list[Tensor]
    #: By the index of a leaf: its value afterwards if it is `held`, and its gradient if it learns.
    written: dict[int, Tensor]
    gradients: dict[int, Tensor]
    #: The weights that get no gradient, which is not the same as one of zeros.
    unreached: set[int]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.results, *self.written.values(), *self.gradients.values()]


def observe(
    computation: Computation, leaves: Sequence[Leaf], values: Sequence[Tensor], settings: Settings
) -> Observation:
    """Run a computation and, if `settings` asks for gradients, its backward pass."""
    learning = {
        at: values[at].detach().requires_grad_()
        for at, leaf in enumerate(leaves)
        if settings.gradients and leaf.learns
    }
    run = computation([learning.get(at, value) for at, value in enumerate(values)], settings)
    results = as_tensors(run.results)
    written = {at: run.values[at] for at, leaf in enumerate(leaves) if leaf.held}
    # What is written to a buffer carries its gradient into the next call.
    found = dict(zip(learning, gradients_of([*results, *written.values()], [*learning.values()])))
    gradients = {at: torch.zeros_like(values[at]) if g is None else g for at, g in found.items()}
    if any(tensor.layout is not torch.strided for tensor in (*results, *gradients.values())):
        raise Refused(Reason.NOT_PURE, "sparse")
    return Observation(
        run,
        [result.detach() for result in results],
        {at: value.detach() for at, value in written.items()},
        gradients,
        {at for at, g in found.items() if g is None and leaves[at].role is Role.WEIGHT},
    )


def as_tensors(results: Sequence[Any]) -> list[Tensor]:
    """Flatten nested results into real tensors."""
    found: list[Tensor] = []
    for result in results:
        if isinstance(result, list | tuple):
            found += as_tensors(result)
        elif result is not None:
            found.append(torch.as_tensor(result))
    return [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in found]


def gradients_of(results: list[Tensor], learning: list[Tensor]) -> Sequence[Tensor | None]:
    """Differentiate a fixed random combination of the results."""
    generator = torch.Generator().manual_seed(1)
    floats = [result for result in results if learning and result.is_floating_point()]
    seeds = [torch.randn(t.shape, generator=generator, dtype=torch.float32).to(t) for t in floats]
    pairs = [(result, seed) for result, seed in zip(floats, seeds) if result.requires_grad]
    if not pairs:
        return [None] * len(learning)
    outputs, weights = zip(*pairs)
    try:
        return torch.autograd.grad(outputs, learning, weights, allow_unused=True)
    except (RuntimeError, NotImplementedError):  # Such a computation has no gradient to offer.
        return [torch.full_like(leaf, torch.nan) for leaf in learning]
