"""What `backward=` differentiates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...errors import CaptureError
from ...graph.values import Make
from ..model import walk

Loss = bool | Callable[[Any], Any]

__tracebackhide__ = True


def loss_of(output: Any, loss: Loss) -> torch.Tensor:
    """Return what to differentiate: the user's loss, the output's own, or the sum of the output."""
    if callable(loss):
        value = loss(output)
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            got = f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
            raise CaptureError(
                f"`backward=` must return one number as a tensor; it gave {got[:80]}."
            )
        parts = [value] if value.requires_grad else []
    else:
        found = [(steps, t) for steps, t in walk.tensors(output) if t.requires_grad]
        own = [t for steps, t in found if steps in (("loss",), (Make("attr", ("loss",)),))]
        found.sort(key=lambda pair: repr(pair[0]))
        parts = [t.real if t.is_complex() else t for t in own or (t for _, t in found)]
    if not parts:
        raise CaptureError(
            "`backward=` has nothing to differentiate: no output requires a gradient. Unfreeze a "
            "parameter, or pass an input that requires one."
        )
    sums = [part.sum() if part.dim() else part for part in parts]
    return sum(sums[1:], sums[0])
