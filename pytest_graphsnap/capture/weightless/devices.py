"""Puts on the CPU what a constructor builds on a meta weight's device, such as a mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..meta_device import CPU, META
from ..model import walk
from ..pytorch import private
from ..pytorch.functions import Function, Kind, identify

#: What `weight.device` returns. `is` tells it from a meta device that the code itself names.
_OF_A_WEIGHT = torch.device("meta")
#: A larger result of `weight.new_zeros` or the like counts as a weight, and stays on meta.
MOST_REAL_ELEMENTS = 2**20


class RealBesideWeights(TorchFunctionMode):
    """Sends tensors that are made on, or moved to, a meta weight's device to the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = identify(func)
        if function.kind is not Kind.DEVICE:
            return self._call(function, func, args, kwargs or {})
        asks_a_weight = function.name == "device" and any(map(_is_meta, args[:1]))
        return _OF_A_WEIGHT if asks_a_weight else func(*args)

    def _call(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = (*args, *kwargs.values())
        on_meta = bool(args) and _is_meta(args[0])
        follows = any(value is _OF_A_WEIGHT for value in given)
        if func is private.parse_to:
            device, *rest = func(*args, **kwargs)
            return (_OF_A_WEIGHT if follows else device, *rest)
        if on_meta and function.facts.shape_only and (follows or "device" not in kwargs):
            return _made_like_a_weight(func, args, kwargs)
        like = function.kind is Kind.CAST and any(map(_is_meta, walk.leaves(given[1:])))
        if (follows or like) and not on_meta and not isinstance(given[0], nn.Parameter):
            args, kwargs = walk.map_leaves((args, kwargs), _on_cpu if like else _cpu_for_device)
        elif function.kind is Kind.OPERATION and not function.attribute:
            return _on_any_device(func, args, kwargs)
        return func(*args, **kwargs)


def _made_like_a_weight(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a factory such as `weight.new_ones(n)` on the CPU, unless its result is large."""
    result = func(*args, **kwargs)
    if not isinstance(result, torch.Tensor) or result.numel() > MOST_REAL_ELEMENTS:
        return result
    return func(*args, **{**kwargs, "device": CPU})


def _cpu_for_device(value: Any) -> Any:
    return CPU if value is _OF_A_WEIGHT else value


def _on_cpu(value: Any) -> Any:
    if _is_meta(value):
        return torch.empty(0, dtype=value.dtype, device=CPU)
    return _cpu_for_device(value)


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _on_any_device(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make the call. If it fails on a mix of meta and real tensors, retry with all on meta."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        if len({tensor.is_meta for tensor in walk.leaves([args, list(kwargs.values())])}) < 2:
            raise
    args, kwargs = walk.map_leaves(
        (args, kwargs), lambda value: value.to(META) if isinstance(value, torch.Tensor) else value
    )
    return func(*args, **kwargs)
