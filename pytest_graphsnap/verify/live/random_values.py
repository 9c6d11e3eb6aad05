"""Copies of a model's tensors, random weights, and inputs like the given ones."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping

import torch
from torch import Generator, Tensor

from ...capture.conditions.other_inputs import InputTensor
from ...capture.pytorch import private
from .widening import wide_dtype

#: Integers under such names have an order or a sum that the model relies on.
_STRUCTURE = re.compile(r"pos|len|offset|size|shape|grid|count|ptr", re.IGNORECASE)
#: From here down, a float input is an additive mask.
MASKED = -9e3


def copies_by_id(tensors: Iterable[Tensor], wide: bool) -> dict[int, Tensor]:
    """Return a copy of each plain tensor by its id, in float64 if `wide`.

    Copies share memory as their originals do, so a view of a weight follows the weight.
    """
    storages: dict[tuple[int | None, torch.dtype], Tensor] = {}
    found = {}
    for tensor in filter(is_plain, tensors):
        key = (private.storage_id(tensor), tensor.dtype)
        if key not in storages:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            storages[key] = whole.to(wide_dtype(whole.dtype) if wide else whole.dtype, copy=True)
        view = storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        found[id(tensor)] = view
    return found


def is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return type(tensor) in private.PLAIN_TENSORS and dense and not tensor.is_inference()


def fill_weights(
    copies: Mapping[int, Tensor],
    weights: Iterable[Tensor],
    generator: Generator | None,
    gain: float = 1.0,
) -> None:
    """Give each weight's copy random values, or without a generator the weight's own."""
    for weight in (weight for weight in weights if id(weight) in copies):
        new = weight.detach() if generator is None else _random_weight(weight, generator, gain)
        copies[id(weight)].copy_(new)


def _random_weight(own: Tensor, generator: Generator, gain: float) -> Tensor:
    """Return float64 values for a weight. `gain` scales a matrix, and may shrink a bias.

    A matrix keeps the size of its operand. A vector stays near its own values, which may have a
    meaning, but has no zeros and ones. A weight that has one sign, as a variance has, keeps it.
    """
    if own.is_complex():
        parts = [_random_weight(part, generator, gain) for part in (own.real, own.imag)]
        return torch.complex(*parts)
    own, draw = own.detach(), _uniform(own, generator)
    own = own.float() if own.itemsize == 1 else own  # float8 has few kernels.
    if not own.numel():
        return draw
    least, most = map(float, own.aminmax())
    sign = 1 if least >= 0 and most > 0 else -1 if most < 0 else 0
    if sum(size > 1 for size in own.shape) > 1:
        draw *= gain * math.sqrt(3 * len(own) / own.numel())
        return draw.abs_().mul_(sign) if sign and least != most else draw
    if sign:
        return own.double() * (1 + 0.4 * draw) + sign * 0.1 * _uniform(own, generator).abs()
    return (own.double() + 0.3 * draw) * min(gain, 1.0)


def _uniform(like: Tensor, generator: Generator) -> Tensor:
    draw = torch.empty(like.shape, dtype=torch.float64, device="cpu")
    return draw.uniform_(-1, 1, generator=generator).to(like.device)


def has_structure(given: InputTensor, tensor: Tensor) -> bool:
    """Return whether an input is a mask, positions or lengths, which other values would break."""
    if given.is_mask or not tensor.numel():
        return True
    if tensor.is_floating_point():
        zeros_and_ones = bool(((tensor == 0) | (tensor == 1)).all()) and bool(tensor.any())
        return float(tensor.min()) <= MASKED or (zeros_and_ones and not bool(tensor.all()))
    return tensor.is_complex() or bool(_STRUCTURE.search(given.name))


def redrawn(tensor: Tensor, generator: Generator, rows: int = 0, gain: float = 1.0) -> Tensor:
    """Return other values from the range that an input seems to have.

    Each integer becomes another, but for negative ones such as ignored labels. `rows` is the size
    of the embedding that they index, if that is known. `gain` scales floats of both signs.
    """
    tensor = tensor.detach()
    if not tensor.is_floating_point():
        return _other_integers(tensor.long(), generator, rows).to(tensor.dtype)
    least, most = map(float, tensor.nan_to_num(0.0, 0.0, 0.0).aminmax())
    draw = _uniform(tensor, generator)
    if least == most and tensor.numel() > 1:  # A placeholder, such as `torch.ones`.
        return (draw * gain * math.sqrt(3) if tensor.dim() > 1 else (draw + 3) / 4).to(tensor)
    if least < 0 < most:
        return (draw * gain * max(most, -least)).to(tensor)
    low, high = (least, most) if least < most else sorted((least / 2, least or 1.0))
    values = low + (draw + 1) / 2 * (high - low)
    if tensor.dim() and bool(((tensor.sum(-1) - 1).abs() < 1e-4).all()):  # Probabilities.
        values /= values.sum(-1, keepdim=True)
    return values.to(tensor)


def _other_integers(tensor: Tensor, generator: Generator, rows: int) -> Tensor:
    usual = tensor[tensor >= 0]
    least, most = map(int, usual.aminmax()) if usual.numel() else (0, 0)
    if least == most:
        least, most = 0, max(most, rows - 1)
    if least == most:
        return tensor
    count = most - least + 1
    shift = torch.randint(1, count, tensor.shape, generator=generator, device="cpu")
    moved = least + (tensor - least + shift.to(tensor.device)) % count
    return torch.where(tensor >= 0, moved, tensor)
