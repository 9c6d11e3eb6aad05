"""Replacements for calls that fail on the meta device, or behave differently there."""

from __future__ import annotations

import random
from typing import Any

import torch

from ..meta_device import CPU, META
from ..model import walk
from ..pytorch import private

__tracebackhide__ = True


def is_plain_cast(args: Any, kwargs: dict[str, Any]) -> bool:
    return len(args) == 2 and type(args[1]) is torch.dtype and not kwargs


def cast(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Change the dtype as asked, and stay on the meta device."""
    source = args[0]
    if name == "to" and is_plain_cast(args, kwargs):
        return func(*args)
    if name in ("cpu", "cuda", "xpu", "pin_memory"):
        return source

    def probe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty(0, dtype=value.dtype, device=CPU)
        return CPU if isinstance(value, torch.device) else value

    extra = {key: kwargs[key] for key in ("memory_format", "copy") if key in kwargs}
    rest = {key: value for key, value in kwargs.items() if key != "memory_format"}
    probed_args, probed_kwargs = walk.map_leaves((args, rest), probe)
    result = func(*probed_args, **probed_kwargs)
    return source.to(result.dtype, **extra) if isinstance(result, torch.Tensor) else result


def grouped_mm(*args: Any, **kwargs: Any) -> torch.Tensor:
    """Return a result of the right shape. torch's meta kernel wants aligned bfloat16 operands."""
    a, b, *rest = (*args, *(kwargs[k] for k in ("input", "mat_a", "mat2", "mat_b") if k in kwargs))
    offsets = rest[0] if rest else kwargs.get("offs")
    groups = [len(a) if a.dim() == 3 else len(offsets)] if a.dim() == b.dim() else []  # type: ignore[arg-type]
    dtype = kwargs.get("out_dtype") or a.dtype
    return (a.sum() + b.sum()).to(dtype).expand(*groups, a.shape[-2], b.shape[-1]).contiguous()  # type: ignore[no-any-return]


def under_autocast(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a call on fake CPU tensors, since autocast does not apply to meta ones."""

    def twin(value: Any, device: torch.device) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        empty = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
        return empty.requires_grad_(value.requires_grad)

    with private.fake_mode():
        args, kwargs = walk.map_leaves((args, kwargs), lambda value: twin(value, CPU))
        result = func(*args, **kwargs)
    return walk.map_leaves(result, lambda value: twin(value, META))


def communicate(collective: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a collective on meta tensors. torch 2.9 cannot, so there empty CPU tensors are sent."""
    state = random.getstate()  # Later releases' kernels draw an id from Python's generator.
    try:
        return collective(*args, **kwargs)
    except NotImplementedError:
        given = [tensor for tensor in walk.leaves(args) if tensor.is_meta]
    finally:
        random.setstate(state)
    empty = {id(tensor): torch.empty(0, dtype=tensor.dtype, device=CPU) for tensor in given}
    back = {id(empty[id(tensor)]): tensor for tensor in given}
    result = collective(*walk.map_leaves(args, lambda value: empty.get(id(value), value)), **kwargs)
    return walk.map_leaves(result, lambda value: back.get(id(value), value))
