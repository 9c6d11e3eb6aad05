"""Works out the shapes of a call's results by running it on the meta device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from .model import walk

META, CPU = torch.device("meta"), torch.device("cpu")


def run_on_meta(
    function: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any],
    needs_values: Callable[[torch.Tensor], bool] = lambda _: False,
) -> Any:
    """Return a call's result with no values, and without allocating or writing to any memory.

    Each tensor is replaced by a meta one, but for those that the call `needs_values` of, such as a
    count. What the meta kernel raises is passed on: NotImplementedError or RuntimeError where the
    shape depends on values. A call that cannot be sent to the meta device raises ValueError.
    """

    def moved(value: Any) -> Any:
        if isinstance(value, torch.device):
            return META
        real = isinstance(value, torch.Tensor) and not value.is_meta
        return value.to(META) if real and not needs_values(value) else value

    args, named = walk.map_leaves((tuple(args), dict(kwargs)), moved)
    if "device" in named:
        return function(*args, **named | {"device": META})
    if any(tensor.is_meta for tensor in walk.leaves([args, list(named.values())])):
        return function(*args, **named)
    with suppress(TypeError, RuntimeError):  # A factory takes a device.
        return function(*args, **named, device=META)
    if not walk.leaves(args[:1]):
        raise ValueError("nothing in the call says where its result goes")
    first = walk.map_leaves(args[0], lambda value: value.to(META) if walk.leaves(value) else value)
    return function(first, *args[1:], **named)


def result_shapes(
    function: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any],
    needs_values: Callable[[torch.Tensor], bool] = lambda _: False,
) -> list[tuple[int, ...]]:
    """Return the shape of each tensor in a call's result. It raises as `run_on_meta` does."""
    with torch.no_grad():
        result = run_on_meta(function, args, kwargs, needs_values)
    return [tuple(tensor.shape) for tensor in walk.leaves(result)]
