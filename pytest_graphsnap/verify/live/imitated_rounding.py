"""Moves a run's weights, constants and inputs by as much as rounding may have moved them."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Generator, Tensor

from ..computation import off_by
from .closeness import comparable
from .subject import Setup, Subject
from .widening import is_narrow, was_rounded

#: The noise on float64 values: some steps of that, for the rounding of the operations after them.
_LEAST = 1e-14
#: A larger weight gets none, which saves a copy of the model. The smaller ones give noise enough.
_LARGEST = 2**20


def rounded_apart(sides: Sequence[Subject], kept: Container[str]) -> dict[int, float]:
    """Map the id of each rounded constant that only one of two sides holds to its dtype's epsilon.

    One side may keep a rotary table in float32 that the other computes as it runs. The weights
    named in `kept` get no random values, and so count as constants.
    """
    ours, theirs = (_constants(side, kept) for side in sides)
    return {
        id(tensor): torch.finfo(tensor.dtype).eps
        for own, others in ((ours, theirs), (theirs, ours))
        for checksum, tensors in own.items()
        if checksum not in others
        for tensor in tensors
    }


def _constants(side: Subject, kept: Container[str]) -> dict[float, list[Tensor]]:
    """Return the rounded constants that a side reads, by a checksum that ignores their layout."""
    found: dict[float, list[Tensor]] = {}
    weights = side.weights
    for name, tensor in side.tensors.items():
        is_constant = id(tensor) in side.read and (name in kept or name not in weights)
        if is_constant and is_narrow(tensor.dtype) and was_rounded(tensor):
            checksum = float(comparable(tensor).abs().unique().double().sum())
            found.setdefault(checksum, []).append(tensor)
    return found


def with_noise(side: Subject, setup: Setup, shares: Mapping[int, float], seed: int) -> Setup:
    """Return a setup whose values are off by their `shares`, or else their dtype's epsilon."""
    generator = Generator().manual_seed(seed)
    held = (id(tensor) for tensor in side.tensors.values() if id(tensor) in setup.values)
    values = {key: _noisy(setup.values[key], shares.get(key), generator) for key in held}
    inputs = [_noisy(tensor, None, generator) for tensor in setup.inputs]
    return replace(setup, values=values, inputs=inputs)


def _noisy(tensor: Tensor, share: float | None, generator: Generator) -> Tensor:
    """Whole numbers stay as they are, since a mask has to."""
    if share is None and tensor.numel() > _LARGEST:
        return tensor
    if tensor.is_complex():
        parts = torch.view_as_real(tensor.resolve_conj())
        return torch.view_as_complex(_noisy(parts, share, generator))
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        return tensor
    own, share = tensor.detach(), share or max(torch.finfo(tensor.dtype).eps, _LEAST)
    moved = off_by(own.cpu(), share / 2, generator).to(own.device)
    return torch.where(own == own.round(), own, moved).requires_grad_(tensor.requires_grad)
