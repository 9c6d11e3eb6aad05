"""The settings of an optimizer's group or of a scheduler, as plain values."""

from __future__ import annotations

import enum
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ...graph.placeholders import DATA
from ...graph.step import Setting
from ..model.vocabulary import is_spelled_with, words_of
from ..tape.traced_numbers import plain

#: These choose a kernel, and not what it computes.
KERNELS = ("foreach", "fused", "capturable")
_NO_SETTINGS = frozenset({*KERNELS, "params", "param_names", "initial_lr", "step"})


def group_settings(optimizer: Any, group: Mapping[str, Any]) -> dict[str, Setting]:
    """Return a group's settings, with those that a custom optimizer keeps as attributes."""
    named = plain_attributes(optimizer).items()
    attributes = {f"self.{name}": value for name, value in named if not name.startswith("_")}
    found = {key: group[key] for key in group.keys() - _NO_SETTINGS} | attributes
    found |= repeats(group["params"])
    return {str(key): setting_of(optimizer, found[key]) for key in sorted(found, key=str)}


def setting_of(owner: Any, value: Any) -> Setting:
    """As `setting`, without the strings that its owner's code does not define, such as a path."""
    if isinstance(value, Mapping):
        value = [(str(key), value[key]) for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        return tuple(setting_of(owner, item) for item in value)
    if isinstance(value, str | os.PathLike):
        defined = type(value) is str and is_spelled_with(value, words_of(owner))
        return setting(value) if defined else DATA
    return setting(value)


def plain_attributes(optimizer: Any) -> dict[str, Any]:
    own = [kind for kind in type(optimizer).__mro__ if not kind.__module__.startswith("torch.")]
    named = (pair for owner in (*reversed(own), optimizer) for pair in vars(owner).items())
    return {name: value for name, value in named if type(value) in (bool, int, float, str)}


def repeats(parameters: Sequence[torch.Tensor]) -> dict[str, int]:
    """Return the number of parameters listed twice, as a setting: each is then updated twice."""
    count = len(parameters) - len(set(map(id, parameters)))
    return {"repeated parameters": count} if count else {}


def setting(value: Any) -> Setting:
    """Return a value as plain data. Any other object is given by its name or its type's."""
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
    if isinstance(value, enum.Enum):
        return value.name
    return str(getattr(value, "__name__", type(value).__name__))
