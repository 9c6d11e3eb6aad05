"""Keeps real what a constructor builds on the device of a weight, such as a mask."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..model import walk
from ..pytorch import private
from ..pytorch.functions import Kind, identify

#: What a weight gives as its device. It is told from any other meta device by identity.
_OF_A_WEIGHT = torch.device("meta")
_META, _CPU = torch.device("meta"), torch.device("cpu")
#: Anything larger that is made after a weight's own shape is taken for a weight.
_MOST_ELEMENTS = 2**20


class RealBesideWeights(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = identify(func), kwargs or {}
        given = (*args, *kwargs.values())
        on_meta = bool(args) and isinstance(args[0], torch.Tensor) and args[0].is_meta
        if function.kind is Kind.DEVICE:
            return _OF_A_WEIGHT if on_meta and function.name == "device" else func(*args)
        follows = any(value is _OF_A_WEIGHT for value in given)
        if func is private.parse_to:
            device, *rest = func(*args, **kwargs)
            return (_OF_A_WEIGHT if follows else device, *rest)
        like = function.kind is Kind.CAST and any(t.is_meta for t in walk.leaves(given[1:]))
        if (follows or like) and not on_meta and not isinstance(given[0], nn.Parameter):
            args, kwargs = walk.map_leaves((args, kwargs), _on_cpu if like else _cpu_for_device)
        elif on_meta and function.facts.shape_only and (follows or "device" not in kwargs):
            result = func(*args, **kwargs)
            if not isinstance(result, torch.Tensor) or result.numel() > _MOST_ELEMENTS:
                return result
            kwargs = {**kwargs, "device": _CPU}
        elif function.kind is Kind.OPERATION and not function.attribute:
            return _on_any_device(func, args, kwargs)
        return func(*args, **kwargs)


def _cpu_for_device(value: Any) -> Any:
    return _CPU if value is _OF_A_WEIGHT else value


def _on_cpu(value: Any) -> Any:
    meta = isinstance(value, torch.Tensor) and value.is_meta
    return torch.empty(0, dtype=value.dtype, device=_CPU) if meta else _cpu_for_device(value)


def _on_any_device(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What is computed from a weight and a real tensor has no values either."""
    try:
        return func(*args, **kwargs)
    except RuntimeError:
        if len({tensor.is_meta for tensor in walk.leaves([args, list(kwargs.values())])}) < 2:
            raise
    args, kwargs = walk.map_leaves(
        (args, kwargs), lambda value: value.to(_META) if isinstance(value, torch.Tensor) else value
    )
    return func(*args, **kwargs)
