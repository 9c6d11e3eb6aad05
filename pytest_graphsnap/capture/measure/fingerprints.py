"""Fingerprints of module outputs and gradients, for `numerics=`."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from ...errors import CaptureError
from ...graph.digest import Digest
from ...graph.snapshot import Sample
from ..listener import Listener, ModuleCall
from ..model import walk
from ..model.interface import path_text
from ..pytorch import private
from ..pytorch.digests import checksum, flattened, sketch
from ..pytorch.tensor_types import tensor_type

#: Magnitudes above which values may be an additive mask, such as -1e4, -1e9 or a dtype's least.
_MASK_SIZES = (2.0**12, 2.0**24, 2.0**48, 2.0**96)


def on_meta() -> CaptureError:
    return CaptureError(
        "`numerics=` needs real values, and this model or its inputs have tensors on the meta "
        "device. Drop `numerics=` here, and use it on a small configuration with real weights."
    )


class Sampler(Listener):
    """Takes a fingerprint of each module's output and of each gradient."""

    def __init__(self, exact: bool) -> None:
        self.samples: list[Sample] = []
        self._exact = exact
        self._calls: Counter[str] = Counter()

    def follows(self, path: str, caller: str) -> bool:
        return True

    def left(self, call: ModuleCall, output: Any) -> None:
        self._output(call.path, output)

    def returned(self, output: Any) -> None:
        self._output("", output)

    def gradient(self, name: str, value: torch.Tensor) -> None:
        self._add("gradient", name, "", value)

    def _output(self, path: str, value: Any) -> None:
        self._calls[path] += 1
        for steps, tensor in walk.tensors(value):
            # A cache that every layer hands on would be sampled once for each of them.
            if not path or len(steps) < 3:
                self._add("output", path, path_text("", steps), tensor, self._calls[path])

    def _add(self, role: str, path: str, part: str, tensor: torch.Tensor, call: int = 1) -> None:
        if private.current_transform() is not None:
            return
        if private.local_part(tensor).is_meta:
            raise on_meta()
        if hasattr(tensor, "wait"):
            tensor = tensor.wait()
        rounded = not self._exact and (tensor.is_floating_point() or tensor.is_complex())
        with torch.autocast(tensor.device.type, enabled=False):
            digest = sketch(tensor) if rounded else checksum(tensor)
            rest = _without_mask(tensor, digest) if rounded and role == "output" else None
            self.samples.append(Sample(role, path, part, tensor_type(tensor), digest, call))
            if rest is not None:
                self.samples.append(replace(self.samples[-1], role="unmasked", digest=sketch(rest)))


def _without_mask(tensor: torch.Tensor, digest: Digest) -> torch.Tensor | None:
    """Return the tensor with a mask's huge values zeroed, or None if it seems to have none."""
    if digest.scale * math.sqrt(tensor.numel()) < _MASK_SIZES[0]:
        return None
    flat = flattened(tensor).double().nan_to_num(0.0, 0.0, 0.0)
    sizes = flat.abs()
    for least in _MASK_SIZES:
        large = sizes >= least
        if large.any() and 0 < sizes.masked_fill(large, 0).max() < least / 4:
            return flat.masked_fill(large, 0)
    return None
