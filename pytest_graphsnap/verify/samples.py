"""Makes the values of a trial. They depend only on the leaves and the trial's seed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Generator, Tensor

from .answer import Case
from .leaves import IGNORED_LABEL, Leaf, Role
from .trials import PADDED, WHOLE_ROW, Trial

#: Activations do not get further than this, unless the code itself watches for it.
PLAUSIBLE = 1e15


def values_for(leaves: Sequence[Leaf], trial: Trial) -> list[Tensor]:
    """Return a tensor for each leaf.

    Floats come as float64, and hold only what their own dtype can, unless a number is named.
    """
    generator = Generator().manual_seed(trial.seed)
    make = {Role.MASK: _mask, Role.INTEGER: _integers, Role.FIXED: lambda *_: torch.empty(0)}
    plain = replace(trial, case=Case.ORDINARY)
    chosen = (at != trial.but_for and trial.only in (None, at) for at in range(len(leaves)))
    values = [
        make.get(leaf.role, _floats)(leaf, trial if is_chosen else plain, generator)
        for leaf, is_chosen in zip(leaves, chosen)
    ]
    return [-value if at == trial.negated else value for at, value in enumerate(values)]


def _floats(leaf: Leaf, trial: Trial, generator: Generator) -> Tensor:
    shape, dtype = _shape(leaf), getattr(torch, leaf.type.dtype)
    values = torch.randn(shape, generator=generator, dtype=torch.float32).double()
    if leaf.role is Role.WEIGHT and len(shape) > 1:
        values /= math.sqrt(max(shape[-1], 1))
    chosen = (leaf.role is Role.WEIGHT) == trial.of_weights
    # Whole numbers and halves go into weights and activations at once. All zeros go into one kind.
    if chosen or (trial.case is Case.ZEROS and trial.magnitude):
        values = _rescaled(values, trial, generator)
    if trial.positive:
        values = values.abs() if trial.magnitude else values.abs().div(2).tanh()
    if leaf.role is Role.PROBABILITY:
        values = torch.where(values.abs() <= 1, values.abs(), 1 - 1 / values.abs())
    values = values.clamp(-1e300, 1e300).to(dtype).double()
    if trial.magnitude <= PLAUSIBLE:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    if chosen or trial.case is Case.MASKED_OUT:
        values = _with_special_values(values, leaf, trial, generator)
    if trial.case is Case.STRIDED and len(shape) > 1:
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    return values


def _rescaled(values: Tensor, trial: Trial, generator: Generator) -> Tensor:
    shape, size = tuple(values.shape), trial.magnitude
    if trial.case in (Case.SMALL, Case.LARGE):
        return values * size
    if trial.case is Case.OFFSET:
        return values + size
    if trial.case is Case.MIXED:
        powers = _draw(-6, 4, (*shape[:-1], 1) if shape else (), generator)
        return values * torch.pow(10.0, powers.double())
    if trial.case is Case.ZEROS:  # Halves are where rounding ties.
        return _draw(-int(size**2), int(size**2) + 1, shape, generator).double() / max(size, 1)
    if trial.case is Case.SORTED:
        return values.sort(descending=bool(trial.turn)).values
    return values


def _with_special_values(values: Tensor, leaf: Leaf, trial: Trial, generator: Generator) -> Tensor:
    if trial.case is Case.NAMED:
        near = [trial.magnitude * factor for factor in (1, -1, 1 + 1e-6, 1 - 1e-6, 1.1, 0.9)]
        values = _sprinkled(values, near, trial, generator)
        if leaf.role is Role.PROBABILITY:
            return values.clamp(0, 1)
        return values.abs() if trial.positive else values
    if trial.case is Case.NOT_FINITE:
        values = _sprinkled(values, [math.nan, math.inf, -math.inf], trial, generator)
        whole_row = trial.turn == WHOLE_ROW
    elif trial.case is Case.MASKED_OUT and leaf.masked_out:
        values = _sprinkled(values, [-math.inf], trial, generator)
        whole_row = trial.turn > 0
    else:
        return values
    if whole_row and values.dim():  # As where a row's mask is empty.
        values[-1:] = -math.inf
    return values


def _integers(leaf: Leaf, trial: Trial, generator: Generator) -> Tensor:
    shape, case, size = _shape(leaf), trial.case, int(min(abs(trial.magnitude), 2**40))
    values = _draw(0, leaf.below or trial.bound, shape, generator)
    named = int(math.copysign(size, trial.magnitude))
    special = IGNORED_LABEL if case is Case.IGNORED_LABELS else named
    if case is Case.OTHER_INTEGERS and size == 0 and shape:  # Positions.
        values = (torch.arange(shape[-1]) % (leaf.below or trial.bound)).expand(shape).clone()
    elif case is Case.OTHER_INTEGERS:
        values = _draw(0, max(size, 1), shape, generator)
    elif case is Case.NEGATIVE:
        values = _sprinkled(values, [-size, -size - 1], trial, generator)
    elif trial.share:
        values[torch.rand(shape, generator=generator) < trial.share] = special
    elif case is Case.NAMED:
        values = _sprinkled(values, [special, special - 1, special + 1], trial, generator)
    return (values % leaf.below if leaf.below else values).to(getattr(torch, leaf.type.dtype))


def _mask(leaf: Leaf, trial: Trial, generator: Generator) -> Tensor:
    """Return a mask of the trial's kind: by default padded on the right, with a full first row.

    A row is the last axis that is longer than 1.
    """
    case = trial.case if trial.case in (*PADDED, Case.EMPTY_MASK) else trial.mask
    if trial.case is Case.MASKED_OUT and trial.turn == 2:
        case = Case.EMPTY_ROW
    *outer, length = [size for size in _shape(leaf) if size != 1] or [1]
    rows = math.prod(outer)
    lengths = _draw(1, max(length, 2), (rows, 1), generator)
    if rows > 1:
        lengths[0] = length
    values = torch.arange(length) < lengths
    if case in (Case.FULL_MASK, Case.EMPTY_MASK):
        values[:] = case is Case.FULL_MASK
    elif case is Case.LEFT_PADDING:
        values = values.flip(-1)
    elif case is Case.HOLES:
        values = _draw(0, 2, (rows, length), generator) > 0
        values[:, :1] |= ~values.any(-1, keepdim=True)
    elif case is Case.EMPTY_ROW:
        values[-1:] = False
    dtype = torch.float64 if leaf.type.floating else getattr(torch, leaf.type.dtype)
    values = values.reshape(_shape(leaf)).to(dtype)
    if trial.case is Case.NAMED and trial.magnitude in leaf.special:
        chosen = torch.rand(values.shape, generator=generator) < (trial.share or 0.5)
        return torch.where(chosen, torch.tensor(int(trial.magnitude)).to(dtype), values)
    return values


def _shape(leaf: Leaf) -> tuple[int, ...]:
    return tuple(size or 0 for size in leaf.type.shape)


def _draw(low: int, high: int, shape: tuple[int, ...], generator: Generator) -> Tensor:
    return torch.randint(low, high, shape, generator=generator)


def _sprinkled(
    values: Tensor, numbers: Sequence[float], trial: Trial, generator: Generator
) -> Tensor:
    """Put the numbers in place of half the elements, each at least once if there is room."""
    order = torch.randperm(values.numel(), generator=generator).reshape(values.shape)
    slots = (order + trial.turn) % (2 * len(numbers))
    chosen = torch.tensor(numbers, dtype=values.dtype)[slots % len(numbers)]
    return torch.where(slots < len(numbers), chosen, values)
