"""The tensors that a graph's inputs and state stand for."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from ..pytorch.private import PLAIN_TENSORS
from .holdings import Holdings
from .interface import Interface, split_inputs


def live_tensors(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None) -> dict[Hashable, Any]:
    """Return the inputs by the arguments of their nodes, and the model's tensors by their paths.

    Only plain, dense tensors that have values are included.
    """
    interface = Interface(model, *split_inputs(inputs, kwargs))
    found: dict[Hashable, Any] = dict(interface.tensors())
    for tensor, paths in Holdings(model, interface.values).held.values():
        found.update(dict.fromkeys(paths, tensor))
    return {key: tensor.detach() for key, tensor in found.items() if _has_values(tensor)}


def _has_values(tensor: Any) -> bool:
    dense = type(tensor) in PLAIN_TENSORS and tensor.layout is torch.strided
    return dense and not (tensor.is_meta or tensor.is_nested)
