"""Builds models with their parameters on the meta device."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..meta_device import META
from ..tape.buffer_values import may_name_a_table
from .devices import RealBesideWeights
from .initialisers import following_initialisers, share_recipe

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
#: A float tensor of this size can only be a weight, and may not fit the machine even for a moment.
_HUGE_BYTES = 2**29
#: Frozen parameters may be computed tables. So many bytes of them stay real, as buffers do.
_TABLE_BYTES = 2**26


class _HugeOnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            size = kwargs.get("size") or (
                args[0] if args and not isinstance(args[0], int) else args
            )
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            floats = isinstance(size, list | tuple) and getattr(dtype, "is_floating_point", False)
            if floats and math.prod(size) * dtype.itemsize >= _HUGE_BYTES:
                kwargs = {**kwargs, "device": META}
        return func(*args, **kwargs)


def _twin_on_meta(real: nn.Parameter) -> nn.Parameter:
    twin = nn.Parameter(real.detach().to(META), real.requires_grad)
    if issubclass(type(real), nn.Parameter):
        twin.__class__ = type(real)
    twin.__dict__.update(real.__dict__)
    share_recipe(real, twin)
    return twin


@contextmanager
def weightless() -> Iterator[None]:
    moved: dict[int, tuple[weakref.ref[nn.Parameter], nn.Parameter]] = {}
    room = _TABLE_BYTES

    def to_meta(module: nn.Module, name: str, real: nn.Parameter | None) -> nn.Parameter | None:
        nonlocal room
        if real is None or nn.parameter.is_lazy(real) or real.is_meta:
            return None
        if id(real) not in moved or moved[id(real)][0]() is not real:  # Keeps tied weights tied.
            size = real.numel() * real.itemsize
            stays = not real.requires_grad and may_name_a_table(name) and size <= room
            room -= size if stays else 0
            moved[id(real)] = (weakref.ref(real), real if stays else _twin_on_meta(real))
        return moved[id(real)][1]

    handle = nn.modules.module.register_module_parameter_registration_hook(to_meta)  # type: ignore[arg-type]
    try:
        with _HugeOnMeta(), RealBesideWeights(), following_initialisers():
            yield
    finally:
        handle.remove()
