"""Tells one kind of call from another, quickly and whatever the sizes and the values."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ...graph.node import Source
from ..model import walk
from ..pytorch import frames, private

_MOST_ITEMS, _MOST_DEPTH = 16, 3
#: The private attributes that every module has, such as its tables of hooks.
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}


class CallKind(NamedTuple):
    training: bool
    gradients: bool
    autocast: bool
    arguments: Hashable

    @property
    def label(self) -> str:
        return "train" if self.training else "eval"


class ModelCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kind: CallKind

    def sizes(self) -> Hashable:
        with private.no_torch_function():
            given = (*self.args, *self.kwargs.values())
            return tuple([v.shape for v in given if type(v) is torch.Tensor and not v.is_nested])


def call_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ModelCall:
    """Return a call with its kind. A cache counts as empty or filled, so a generation has two."""
    autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")))
    with private.no_torch_function():
        arguments = (*map(_form, args), *[(name, _form(value)) for name, value in kwargs.items()])
    kind = CallKind(module.training, torch.is_grad_enabled(), autocast, arguments)
    return ModelCall(module, args, kwargs, kind)


def call_site() -> tuple[Source, ...]:
    """Return the lines that are running, the outermost first. A helper's line alone says little."""
    found = ((frame.f_code.co_filename, frame.f_lineno) for frame in frames.model_frames())
    return tuple(line for line in found if frames.is_users(line[0]))


def _form(value: Any, depth: int = 0) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim()
    kind = type(value)
    if kind is bool or (kind is str and not depth and value.isidentifier()):
        return value
    if kind in walk.ATOMS or depth == _MOST_DEPTH:
        return kind
    if isinstance(value, list | tuple):
        return frozenset(_form(item, depth + 1) for item in value[:_MOST_ITEMS])
    if isinstance(value, Mapping):
        return frozenset((key, _form(item, depth + 1)) for key, item in value.items())
    return kind, any(tensor.numel() for _, tensor in walk.tensors(value))


def identity_of(module: nn.Module) -> Hashable | None:
    """Return what stands for a module that is only its settings, and may be made for each call."""
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    if tensors or next(module.children(), None) is not None:
        return None
    settings = {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
    plain = all(type(value) in walk.ATOMS for value in settings.values())
    return (type(module), *settings.items()) if plain else None
