"""Finds the constants that a program drew without a seed, and declares them in place of values."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from ...graph.digest import Digest
from ..tape.tape import Tape

_UNSEEDED = (
    "{} looks randomly drawn, so its values are unsteady and not compared; call torch.manual_seed"
)
_FEWEST, _MOST_LOOKED_AT = 8, 256


def leave_out_drawn(tape: Tape) -> None:
    state = tape.holdings.state
    for tensor, paths in tape.holdings.held.values():
        read = tape.digested.intersection(paths)
        for path in sorted(read) if read and looks_drawn(tensor) else ():
            state[path] = replace(state[path], digest=Digest("scratch"))
            tape.add("escape", (_UNSEEDED.format(path),), {})
    tape.outside.declare(looks_drawn, _UNSEEDED.format("a tensor from outside the model"))


def looks_drawn(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's values look like independent random draws.

    Of such draws, two in three are a peak or a dip between their neighbours.
    A table that code computes is smooth, repeats itself, or alternates along some axis.
    """
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not plain or tensor.numel() < _FEWEST or tensor.is_complex() or tensor.is_quantized:
        return False
    values = tensor.detach()[(slice(_MOST_LOOKED_AT),) * tensor.dim()].cpu().double()
    views = [values.flatten(), *(values.movedim(axis, -1) for axis in range(values.dim()))]
    for row in (view[..., ::stride] for view in views for stride in (1, 2)):
        steps = row.diff().sign()
        turns = steps[..., 1:] * steps[..., :-1] < 0
        if count := turns.numel():
            # Four standard deviations of that share, and room for ties.
            allowed = 4 * math.sqrt(8 / 45 / count) + 0.05
            if abs(float(turns.double().mean()) - 2 / 3) > allowed:
                return False
    flat = values.flatten()
    monotonic = bool((flat.diff() >= 0).all() or (flat.diff() <= 0).all())
    return not monotonic and flat.unique().numel() > min(flat.numel() / 2, 100)
