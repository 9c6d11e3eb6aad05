"""The distribution that each parameter starts from, for `init=`."""

from __future__ import annotations

import contextlib
import math

import torch

from ...errors import CaptureError
from ...graph.paths import last_part, parent_of
from ...graph.starts import SAMPLE, Form, Start, rounded
from ..model.holdings import Holdings
from ..pytorch import private
from ..weightless.distributions import Sampling, sample_of
from ..weightless.initialisers import before_sharding, recipe_of

#: This many distinct values in rising or falling order count as computed, and not as random.
_IN_ORDER = 12
#: Values that agree in this many bits count as a constant, and not as equal by chance.
_SURE_BITS = 20


def starts_of(holdings: Holdings) -> dict[str, Start]:
    found: dict[str, Start] = {}
    owners = {path: module for module, paths in holdings.modules.values() for path in paths}
    for tensor, paths in holdings.held.values():
        names = [p for p in paths if p in holdings.state and holdings.state[p].kind == "param"]
        if names and not torch.nn.parameter.is_lazy(tensor) and tensor.numel():
            if (owner := owners.get(parent_of(names[0]))) is not None:
                tensor = before_sharding(owner, last_part(names[0]), tensor)
            found |= dict.fromkeys(names, start_of(tensor))
    if found and all(start.form is Form.UNKNOWN for start in found.values()):
        raise CaptureError(
            "`init=` cannot tell how any of this model's parameters start: they have no plain "
            "values, and their initialisers were not seen. Build and initialise the model "
            'inside `with weightless():`, not under `torch.device("meta")`, or use a small '
            "configuration with real weights."
        )
    return found


def start_of(parameter: torch.Tensor) -> Start:
    tensor = private.local_part(parameter).detach()
    if private.packed_parts(tensor) or tensor.layout is not torch.strided or not tensor.numel():
        return Start(Form.UNKNOWN)
    if not tensor.is_meta:
        sample = sample_of(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        return _statistics(sample, _independent(sample))
    if (recipe := recipe_of(parameter)) is not None:
        sampling = Sampling()
        with contextlib.suppress(RuntimeError):  # An operator may refuse the sample's dtype.
            sample = sampling(recipe).to(tensor.dtype)
            return _statistics(sample, min(map(_independent, sampling.given), default=SAMPLE))
    return Start(Form.UNKNOWN)


def _independent(sample: torch.Tensor) -> int:
    """Return how many independent values a sample holds. A tiled one counts only its tile.

    Values that are in order were computed, so they have no sampling error and count as SAMPLE.
    """
    values = sample.double()
    values = values[values != 0]
    distinct = len(values.unique())
    if distinct == 1:
        bits = -math.log2(torch.finfo(sample.dtype).eps) if sample.is_floating_point() else 1
        return len(sample) if len(sample) > 8 or (len(sample) - 1) * bits >= _SURE_BITS else 1
    steps = values.unique_consecutive()[:distinct].diff()
    if distinct >= _IN_ORDER and ((steps > 0).all() or (steps < 0).all()):
        return SAMPLE
    tiled = sample.element_size() >= 4 and 4 < distinct <= len(values) / 2
    return len(sample) * distinct // len(values) if tiled else len(sample)


def _statistics(sample: torch.Tensor, n: int) -> Start:
    """Return the share of zeros and the moments of the rest, for `n` independent values."""
    values = sample.double()
    if not (values.abs() < 1e50).all():
        return Start(Form.UNSET)
    values = values[values.abs() > 1e-50]
    if not len(values):
        return Start(Form.CONSTANT)
    zeros = _point(1 - len(values) / len(sample), 5)
    if values.min() == values.max():
        form = Form.SINGLE if n == 1 else Form.CONSTANT
        return Start(form, _point(values[0], 6), zeros=zeros, n=n if zeros[0] else 0)
    mean, std = values.mean(), values.std()
    centred = (values - mean) / std
    kurtosis = centred.pow(4).mean() / centred.square().mean().square()
    # Further digits of the mean would be noise.
    digits = 3 - math.floor(math.log10(std))
    middle = _point(round(float(mean), digits), 6)
    std = std.clamp(min=1e-50)
    return Start(Form.RANDOM, middle, _point(std, 4), _point(kurtosis, 3), zeros, max(n, 2))


def _point(value: torch.Tensor | float, digits: int) -> tuple[float, float]:
    """Return a rounded number as a range with equal ends."""
    return (rounded(float(value), digits),) * 2
