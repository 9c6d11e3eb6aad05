"""When two results count as the same, and how far apart they are if not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

#: By what share two float64 results may differ: far below what float32 can hold, and for a model
#: that itself computes in float64, far below any epsilon.
RTOL, RTOL_OF_FLOAT64 = 1e-9, 1e-13
#: A difference is put down to rounding if it is within this many times what noise does.
_SLACK = 30


def as_tensors(results: Sequence[Any]) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for result in results:
        if isinstance(result, list | tuple):
            found += as_tensors(result)
        elif result is not None:
            found.append(torch.as_tensor(result))
    return [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in found]


def same_form(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> bool:
    forms = ([(t.shape, t.is_floating_point()) for t in side] for side in (a, b))
    return next(forms) == next(forms)


def agree(a: torch.Tensor, b: torch.Tensor, rtol: float, slack: Any = 0.0) -> bool:
    """Element by element, so that a mask's -3e38 hides nothing beside it."""
    if torch.equal(a, b):
        return True
    if not a.is_floating_point():
        return bool(((a == b) | (torch.as_tensor(slack) > 0)).all())
    gap = (a - b).abs()
    close = (gap <= rtol * a.abs() + 1e-200 + slack) & gap.isfinite()
    return bool((close | (a == b) | (a.isnan() & b.isnan())).all())


def slack_from(clean: torch.Tensor, noisy: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return, for each element, how far rounding alone could move it."""
    moves = [(one.double() - clean.double()).abs() for one in noisy if one.shape == clean.shape]
    found = torch.stack([torch.zeros_like(clean, dtype=torch.float64), *moves])
    return _SLACK * found.nan_to_num(0.0, 0.0).amax(0)


def distance(a: Sequence[torch.Tensor], b: Sequence[torch.Tensor]) -> float:
    """Return the largest difference as a share of the largest value, masks' values aside."""
    most = 0.0
    for x, y in ((x.double(), y.double()) for x, y in zip(a, b) if x.numel()):
        differing = (x != y) & ~(x.isnan() & y.isnan())
        gap = torch.where(differing, (x - y).abs().nan_to_num(math.inf, math.inf), 0.0)
        counted = (differing | (x.abs() < 1e30)) & x.isfinite() & y.isfinite()
        size = float(torch.where(counted, torch.maximum(x.abs(), y.abs()), 0.0).max())
        most = max(most, float(gap.max()) / (size or 1.0))
    return most


def error(got: torch.Tensor, exact: torch.Tensor) -> float:
    """Return the root mean square of the error, as a share of each element or a typical one."""
    finite = exact.isfinite() & got.isfinite()
    sizes = exact[finite].abs()
    if not (ordinary := sizes[sizes < 1e30]).numel():
        return 0.0
    scale = sizes + ordinary.mean() + 1e-300
    return float(((got[finite].double() - exact[finite]) / scale).square().mean().sqrt())
