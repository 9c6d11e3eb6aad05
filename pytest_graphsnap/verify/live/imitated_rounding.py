"""Moves a run's weights, constants and inputs by as much as rounding may have moved them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Generator, Tensor

from ..computation import off_by
from .closeness import comparable
from .subject import CallRaised, Result, Setup, Subject
from .widening import is_narrow, was_rounded

#: The noise on float64 values: some steps of that, for the rounding of the operations after them.
_LEAST = 1e-14
#: A larger weight gets none, which saves a copy of the model. The smaller ones give noise enough.
_LARGEST = 2**20
_NOISY_RUNS = 2


def noisy_runs(
    sides: Sequence[Subject], setups: Sequence[Setup], tables: Sequence[Tensor]
) -> Iterator[list[Result]]:
    """Yield the sides' results for each of some runs with imitated rounding.

    Each value is off by its dtype's epsilon in the run, and the `tables` by that of their own.
    """
    shares = {id(table): torch.finfo(table.dtype).eps for table in tables}
    for seed in range(_NOISY_RUNS):
        with suppress(CallRaised):
            yield [
                side.run(_with_noise(side, setup, shares, seed))
                for side, setup in zip(sides, setups)
            ]


def is_rounded_table(tensor: Tensor) -> bool:
    return is_narrow(tensor.dtype) and was_rounded(tensor)


def rounded_apart(sides: Sequence[Subject], kept: Container[str]) -> list[Tensor]:
    """Return the rounded constants that only one of two sides holds.

    One side may keep a rotary table in float32 that the other computes as it runs. The weights
    named in `kept` get no random values, and so count as constants.
    """
    ours, theirs = (_constants(side, kept) for side in sides)
    either = ours | theirs
    return [tensor for checksum in ours.keys() ^ theirs.keys() for tensor in either[checksum]]


def _constants(side: Subject, kept: Container[str]) -> dict[float, list[Tensor]]:
    """Return the rounded constants that a side reads, by a checksum that ignores their layout."""
    found: dict[float, list[Tensor]] = {}
    weights = side.weights
    for name, tensor in side.tensors.items():
        is_constant = id(tensor) in side.read and (name in kept or name not in weights)
        if is_constant and is_rounded_table(tensor):
            checksum = float(comparable(tensor).abs().unique().double().sum())
            found.setdefault(checksum, []).append(tensor)
    return found


def _with_noise(side: Subject, setup: Setup, shares: Mapping[int, float], seed: int) -> Setup:
    generator = Generator().manual_seed(seed)
    held = (id(tensor) for tensor in side.tensors.values() if id(tensor) in setup.values)
    values = {key: _noisy(setup.values[key], shares.get(key), generator) for key in held}
    inputs = [_noisy(tensor, None, generator) for tensor in setup.inputs]
    return replace(setup, values=values, inputs=inputs)


def _noisy(tensor: Tensor, share: float | None, generator: Generator) -> Tensor:
    """Return a tensor that is off by `share`. Whole numbers stay, since a mask has to."""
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
