"""The test's inputs at other sizes, in another dtype, or with another mask."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..model import walk
from ..model.interface import Interface, path_text, split_inputs
from ..request import Request
from ..tape.input_nodes import is_mask

#: An input with more elements than this is made without values.
_LARGEST = 2**26


class Axis(NamedTuple):
    #: Its tensor's position among the inputs.
    tensor: int
    dim: int


@dataclass(frozen=True)
class InputTensor:
    name: str
    tensor: torch.Tensor
    is_mask: bool


class Inputs:
    """The plain tensors among a call's arguments, and calls with others in their place."""

    def __init__(self, request: Request) -> None:
        self._given = split_inputs(request.inputs, request.kwargs)
        self.interface = Interface(request.model, *self._given)
        self.tensors: list[InputTensor] = []
        #: The names of the tensors that are left as they are.
        self.special: list[str] = []
        for steps, tensor in self.interface.tensors():
            name = path_text(str(steps[0]), steps[1:])
            plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
            if not plain or tensor.is_nested or tensor.is_quantized:
                if isinstance(tensor, torch.Tensor):  # A generator is listed too.
                    self.special.append(name)
            elif not any(tensor is given.tensor for given in self.tensors):
                mask = tensor.dtype is torch.bool or is_mask(steps, tensor)
                self.tensors.append(InputTensor(name, tensor, mask or "mask" in name.lower()))
        masks = {at: self.tensors[at].tensor for at in self.masks()}
        self._padded = {at for at, rows in masks.items() if rows.dim() == 2 and is_padded(rows)}
        own = {id(given.tensor) for given in self.tensors}

        def holds_none(value: Any) -> bool:
            inside = () if isinstance(value, nn.Module) else walk.tensors(value)
            return not any(id(tensor) in own for _, tensor in inside)

        #: What a copy of the inputs shares with them.
        self._shared = {id(value): value for _, value in walk.matching(self._given, holds_none)}

    def size(self, axis: Axis) -> int:
        return self.tensors[axis.tensor].tensor.shape[axis.dim]

    def on_cpu(self) -> bool:
        return all(given.tensor.is_cpu or given.tensor.is_meta for given in self.tensors)

    def resized(self, sizes: Mapping[Axis, int], floats: bool = True) -> list[torch.Tensor]:
        """Return each tensor at these sizes. Without `floats`, those of floats have no values."""
        found = []
        for position, given in enumerate(self.tensors):
            tensor = given.tensor.detach()
            shape = [sizes.get(Axis(position, dim), n) for dim, n in enumerate(tensor.shape)]
            large = math.prod(shape) > max(_LARGEST, 8 * tensor.numel())
            if tensor.is_meta or large or (tensor.is_floating_point() and not floats):
                tensor = tensor.new_empty(shape, device="meta")
            for dim, size in enumerate(shape):
                tensor = stretched(tensor, dim, size)
            if position in self._padded and not tensor.is_meta:  # Whichever row had the padding.
                if tensor.shape[-1] == 1:
                    tensor = unpadded(given.tensor)[:1, :1].expand(shape).clone()
                elif not is_padded(tensor):
                    tensor = padded(unpadded(given.tensor)[:1, :1].expand(shape))
            found.append(self._as_lengths(given, tensor, sizes))
        return found

    def _as_lengths(self, given: InputTensor, new: torch.Tensor, sizes: Mapping[Axis, int]) -> Any:
        """Scale a vector with "len" in its name along with the axis whose lengths it holds."""
        counts = new.dim() == 1 and new.dtype in (torch.int32, torch.int64) and not new.is_meta
        if counts and "len" in given.name.lower() and new.numel():
            longest = int(given.tensor.max())
            for axis, size in sizes.items():
                if axis.dim and longest <= (was := self.size(axis)):
                    return -(-new * size // was)
        return new

    def call(self, request: Request, tensors: list[torch.Tensor]) -> Request:
        """Return the request with these in place of the test's tensors."""
        memo = dict(self._shared)
        for given, tensor in zip(self.tensors, tensors):
            learns = given.tensor.requires_grad and not tensor.requires_grad
            memo[id(given.tensor)] = tensor.detach().requires_grad_() if learns else tensor
        args, kwargs = copy.deepcopy(self._given, memo)
        return replace(request, inputs=args, kwargs=kwargs)

    def masks(self) -> list[int]:
        """Return the positions of the masks that can be padded: those of zeros and ones."""
        return [
            position
            for position, given in enumerate(self.tensors)
            if given.is_mask and given.tensor.dim() > 1 and given.tensor.numel() > 1
            if not given.tensor.is_meta and bool(((given.tensor == 0) | (given.tensor == 1)).all())
        ]


def stretched(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """Repeat or skip slices, and keep the first and the last, so that padding stays padding."""
    was = tensor.shape[dim]
    if was == size:
        return tensor
    index = (torch.arange(size) * (was - 1) * 2 + size - 1) // max(2 * (size - 1), 1)
    if tensor.dim() == 1:  # `index_select` takes a matrix of uint16, but no vector.
        result = tensor[:, None].index_select(0, index)[:, 0].clone()
    else:
        result = tensor.index_select(dim, index)
    counting = tensor.dtype in (torch.int32, torch.int64) and dim == tensor.dim() - 1 and was > 2
    if counting and not tensor.select(dim, 0).any() and bool((tensor.diff(dim=dim) == 1).all()):
        result[...] = torch.arange(size)  # Positions go on counting.
    return result


def is_padded(mask: torch.Tensor) -> bool:
    return bool(mask.any()) and not bool(mask.all())


def unpadded(mask: torch.Tensor) -> torch.Tensor:
    """Return a mask that keeps every position.

    A boolean mask may mean either, as `key_padding_mask` shows. Its commoner value keeps.
    """
    keeps = mask.dtype is not torch.bool or 2 * int(mask.sum()) >= mask.numel()
    return torch.full_like(mask, keeps)


def padded(mask: torch.Tensor) -> torch.Tensor:
    """Return a mask that had no padding, with its very last position masked."""
    result = mask.clone(memory_format=torch.contiguous_format)
    result[-1, ..., -1] = not mask[-1].all()
    return result


def with_empty_row(mask: torch.Tensor) -> torch.Tensor:
    """Return a mask that keeps nothing of its last row, and all of the others."""
    result = unpadded(mask).contiguous()
    result[-1] = not result[-1].all()
    return result
