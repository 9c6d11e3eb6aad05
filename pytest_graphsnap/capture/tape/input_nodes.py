"""The nodes with which a graph begins."""

from __future__ import annotations

from typing import Any

import torch

from ...graph.node import Node
from ...graph.tags import Flag, Tags
from ...graph.values import Ref, Value
from ..model.given_data import GivenData
from ..model.interface import Interface, path_text
from ..pytorch import private
from ..pytorch.tensor_types import result_type, tensor_type
from .tape import Tape

_WHOLE_NUMBERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def add_inputs(tape: Tape, interface: Interface, local: bool = False) -> None:
    """Add the input nodes. With `local`, a DTensor stands for its shard."""
    inputs, tape.given = interface.tensors(), GivenData(interface, tape.holdings)
    for steps, tensor in inputs:
        tags = input_tags(steps, tensor)
        node = Node("input", steps, {}, result_type(tensor), tags=tags, uid=len(tape.nodes))
        tape.nodes.append(node)
    for index, (_, tensor) in enumerate(inputs):
        if isinstance(tensor, torch.Generator):
            tape.generators.given(tensor, Ref(index))
        elif tape.known(tensor) is None:
            tape.bind(tensor, Ref(index))
            if local and (shard := private.local_part(tensor)) is not tensor:
                tape.bind(shard, tape.add("Tensor.to_local", (Ref(index),), {}, tensor_type(shard)))


def input_tags(steps: tuple[Value, ...], value: Any) -> Tags:
    """Return the tags that say which values an input is meant to hold."""
    return (Flag.MASK,) if is_mask(steps, value) or _is_float_mask(value) else ()


def _is_float_mask(value: Any) -> bool:
    """Return whether a float tensor holds both zeros and ones, and nothing else."""
    if not (_is_dense(value) and value.is_floating_point() and value.itemsize > 1) or value.is_meta:
        return False
    extremes = [float(bound) for bound in value.detach().aminmax()]
    return extremes == [0, 1] and bool(((value == 0) | (value == 1)).all())


def _is_dense(value: Any) -> bool:
    plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    return plain and value.numel() > 0


def is_mask(steps: tuple[Value, ...], value: Any) -> bool:
    """Return whether an integer input is a mask. Token ids in a test are often 0 and 1 too."""
    if not _is_dense(value) or value.dtype not in _WHOLE_NUMBERS:
        return False
    named = "mask" in path_text(str(steps[0]), steps[1:]).lower()
    if value.is_meta:
        return named
    bounds = {int(bound) for bound in value.aminmax()}
    return bounds <= {0, 1} and (named or (len(bounds) == 2 and value.dim() > 1))
