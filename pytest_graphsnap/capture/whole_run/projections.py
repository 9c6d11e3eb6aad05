"""Reduces a tensor to a `Fingerprint`."""

from __future__ import annotations

import math
import random
from functools import cache

import torch

from ...graph.run_trace import Fingerprint

#: Of a larger tensor, about this many elements at even distances are looked at.
_MOST_ELEMENTS = 2**20
#: A prime, so that the random vectors do not repeat with a tensor's rows.
_BLOCK = 1_031


@cache
def _random_vectors() -> torch.Tensor:
    """Return three columns of unit variance. They are not drawn by torch, whose draws we steer."""
    generator = random.Random(0)
    rows = [[generator.gauss() for _ in range(3)] for _ in range(_BLOCK)]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def has_values(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is dense, and holds its own elements."""
    plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return plain and not special and tensor.layout is torch.strided and tensor.numel() > 0


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """Return a tensor's norm, and its products with three fixed random vectors.

    The elements count in their logical order, whatever the shape, strides, dtype and device.
    """
    flat = tensor.detach()
    flat = (torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat).reshape(-1)
    size = len(flat)
    if size > _MOST_ELEMENTS:
        stride = -(-size // _MOST_ELEMENTS)
        while math.gcd(stride, size) != 1:  # Or the same columns would be seen in every row.
            stride += 1
        flat = flat[::stride]
    flat, not_finite = flat.cpu().double(), 0
    norm = math.sqrt(float(flat.dot(flat)))
    if not math.isfinite(norm):
        not_finite = len(flat) - int(flat.isfinite().sum())
        flat = flat.nan_to_num(0.5, 1.0, -1.0).clamp(-1e100, 1e100)
        norm = math.sqrt(float(flat.dot(flat)))
    vectors = _random_vectors()
    blocks, rest = divmod(len(flat), _BLOCK)
    products = flat[:rest] @ vectors[:rest]
    if blocks:
        of_blocks = flat[rest:].reshape(blocks, _BLOCK) @ vectors
        products += (of_blocks * vectors[-blocks:]).sum(0)
    return Fingerprint(size, not_finite, norm, *products.tolist())
