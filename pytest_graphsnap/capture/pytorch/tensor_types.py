"""The type of a tensor, or of any result, as a graph holds it."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

import torch

from ...graph.types import TensorType, Type
from .private import PLAIN_TENSORS


def tensor_type(tensor: torch.Tensor) -> TensorType:
    return type_from(*type_parts(tensor))


@lru_cache(maxsize=4096)
def type_from(dtype: torch.dtype, shape: tuple[int | None, ...], layout: str) -> TensorType:
    return TensorType(str(dtype).removeprefix("torch."), tuple(shape), layout)


def type_parts(tensor: torch.Tensor) -> tuple[torch.dtype, tuple[int | None, ...], str]:
    """Return the dtype, the shape and the layout. A size that is not a plain integer is None."""
    if tensor.is_nested:
        return tensor.dtype, (tensor.size(0), *[None] * (tensor.dim() - 1)), "nested"
    layout = "" if tensor.layout is torch.strided else str(tensor.layout).removeprefix("torch.")
    if type(tensor) in PLAIN_TENSORS:
        return tensor.dtype, tensor.shape, layout
    if hasattr(tensor, "placements"):
        layout = _sharding(tensor)
    shape = tuple(size if type(size) is int else None for size in tensor.shape)
    return tensor.dtype, shape, layout


def _sharding(tensor: Any) -> str:
    mesh, parts = tensor.device_mesh, []
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    for placement, name, size in zip(tensor.placements, names, mesh.shape):
        detail = getattr(placement, "dim", getattr(placement, "reduce_op", ""))
        axis = re.sub(r"\W", "_", name) + "=" if name else ""
        parts.append(f"{type(placement).__name__.lstrip('_')}({detail}) on {axis}{size}")
    return ", ".join(parts)


def result_type(value: Any) -> Type:
    if isinstance(value, torch.Tensor):
        return tensor_type(value)
    if isinstance(value, (list, tuple)):
        return tuple([result_type(item) for item in value])
    if value is None:
        return None
    return type(value).__name__ if type(value) in (int, float, bool, complex) else "any"
