"""The settings of an optimizer's group or of a scheduler, as plain values."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from ...graph.step import Setting
from ..tape.traced_numbers import plain

#: These choose a kernel, and not what it computes.
KERNELS = ("foreach", "fused", "capturable")
_NO_SETTINGS = frozenset({*KERNELS, "params", "param_names", "initial_lr", "step"})


def group_settings(group: Mapping[str, Any]) -> dict[str, Setting]:
    keys = sorted(group.keys() - _NO_SETTINGS, key=str)
    return {str(key): setting(group[key]) for key in keys}


def setting(value: Any) -> Setting:
    value = plain(value)
    if value is None or type(value) in (bool, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, torch.Tensor):
        known = value.numel() == 1 and not value.is_meta
        return setting(value.item()) if known else "a tensor"
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(f"{float(value):.12g}") if math.isfinite(value) else str(float(value))
    if isinstance(value, Mapping):
        return tuple((str(key), setting(value[key])) for key in sorted(value, key=str))
    if isinstance(value, list | tuple):
        return tuple(map(setting, value))
    if isinstance(value, torch.dtype):
        return str(value)
    return str(getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__))
