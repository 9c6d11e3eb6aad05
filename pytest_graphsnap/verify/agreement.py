"""When two tensors count as the same, and how far apart they are if not."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

#: By what share two float64 results may differ: far below what float32 can hold, and for a model
#: that itself computes in float64, far below any epsilon.
RTOL, RTOL_OF_FLOAT64 = 1e-9, 1e-13
#: From here on a number stands for "masked", and any other as large would do.
MASKING = 1e30
#: A difference is put down to rounding if it is within this many times what noise does.
_SLACK = 30


def same_form(a: Iterable[Tensor], b: Iterable[Tensor]) -> bool:
    """Return whether the tensors have the same shapes, and the same ones are floats."""
    left, right = ([(t.shape, t.is_floating_point()) for t in side] for side in (a, b))
    return left == right


def agree(a: Tensor, b: Tensor, rtol: float, slack: Tensor | float = 0.0) -> bool:
    """Compare element by element, so that a mask's -3e38 hides nothing beside it.

    NaN agrees with NaN. Integers have to be equal wherever `slack` is 0.
    """
    if torch.equal(a, b):
        return True
    if not a.is_floating_point():
        return bool(((a == b) | (torch.as_tensor(slack) > 0)).all())
    gap = (a - b).abs()
    close = (gap <= rtol * a.abs() + 1e-200 + slack) & gap.isfinite()
    return bool((close | (a == b) | (a.isnan() & b.isnan())).all())


def all_agree(a: Sequence[Tensor], b: Sequence[Tensor], rtol: float) -> bool:
    return same_form(a, b) and all(agree(x, y, rtol) for x, y in zip(a, b))


def slack_from(clean: Tensor, noisy: Sequence[Tensor]) -> Tensor:
    """Return, for each element, how far rounding alone could move it."""
    moves = [(one.double() - clean.double()).abs() for one in noisy if one.shape == clean.shape]
    found = torch.stack([torch.zeros_like(clean, dtype=torch.float64), *moves])
    return _SLACK * found.nan_to_num(0.0, 0.0).amax(0)


def distance(a: Tensor, b: Tensor) -> float:
    """Return the largest difference as a share of the largest value, masks' values aside."""
    x, y = a.double(), b.double()
    differing = (x != y) & ~(x.isnan() & y.isnan())
    gap = torch.where(differing, (x - y).abs().nan_to_num(math.inf, math.inf), 0.0)
    counted = (differing | (x.abs() < MASKING)) & x.isfinite() & y.isfinite()
    size = float(torch.where(counted, torch.maximum(x.abs(), y.abs()), 0.0).max())
    return float(gap.max()) / (size or 1.0)


def error(got: Tensor, exact: Tensor) -> float:
    """Return the root mean square of the error, as a share of each element or a typical one."""
    got = got.double()
    finite = exact.isfinite() & got.isfinite()
    sizes = exact[finite].abs()
    if not (ordinary := sizes[sizes < MASKING]).numel():
        return 0.0
    scale = sizes + ordinary.mean() + 1e-300
    return float(((got[finite] - exact[finite]) / scale).square().mean().sqrt())


def largest(tensors: Sequence[Tensor]) -> float:
    """Return the largest magnitude among floats, leaving out NaN and masks' values."""
    sizes = [t.detach().abs() for t in tensors if t.numel() and t.is_floating_point()]
    return max((float(torch.where(size < MASKING, size, 0.0).max()) for size in sizes), default=0.0)
