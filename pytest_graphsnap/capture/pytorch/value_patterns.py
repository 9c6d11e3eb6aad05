"""Tells a table that code computes from values that were drawn or learned, by looking at them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

#: Fewer values than this cannot show that they are random: real numbers, and repeating ones.
_FEWEST_DISTINCT, _FEWEST_REPEATING = 5, 64
#: Real numbers count as repeating if less than this share of them is distinct.
_DISTINCT_SHARE = 0.75
#: So many values are enough to tell numbers that someone typed from drawn ones.
_TYPED_SAMPLE = 64
#: Fewer labels than this often look like a pattern by chance.
_FEWEST_INTEGERS = 4
#: Draws go on rising or falling at this many places in a row less than once in 5,000 times.
_FEWEST_STRAIGHT = 8
#: Only a corner of a large tensor is looked at, with about this many elements.
_MOST_ELEMENTS = 2**16
#: A float32 draw has at most this many digits once in 30,000 times.
_TYPED_DIGITS = 3
#: Of independent draws, this share is a peak or a dip, with this variance for each.
_TURNS, _TURN_VARIANCE = 2 / 3, 8 / 45
#: A statistic shows order if it is this many standard deviations from what draws would give.
_DEVIATIONS = 4.5
#: Learned values are not quite independent, so a large sample gets this much room.
_TURN_MARGIN, _LEAST_CORRELATION = 0.05, 0.25


def looks_drawn(tensor: torch.Tensor) -> bool:
    """Return whether a dense tensor's values are noise. In doubt, they are not.

    A computed table is smooth along some axis, repeats itself, or holds round numbers.
    """
    sample = _sample(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
    flat = sample.flatten()
    if len(flat) < _FEWEST_DISTINCT or not flat.isfinite().all():
        return False
    distinct, ranks = flat.unique(return_inverse=True)
    real = tensor.is_floating_point() or tensor.is_complex()
    has_many_digits = tensor.itemsize > 2  # In half precision, a draw looks typed too.
    if not real or len(distinct) < _DISTINCT_SHARE * len(flat):
        if len(flat) < _FEWEST_REPEATING or len(distinct) == 1:
            return False
    elif has_many_digits and _have_few_digits(distinct[:_TYPED_SAMPLE].tolist()):
        return False
    return not (any(map(_is_smooth, _rows(sample))) or _repeats(ranks.double()))


def is_regular(flat: torch.Tensor, shape: torch.Size) -> bool:
    """Return whether values that do not look drawn are a mask, or steps of one size or ratio.

    Too few to be told from noise may be labels, unless their arrangement shows a rule too.
    """
    flat = flat.double()
    if len(flat) < _FEWEST_REPEATING and not _is_arranged(flat, shape):
        return False
    distinct = flat.unique()
    rows = distinct.diff(), distinct.log().diff()
    return len(distinct) <= 2 or any(row.allclose(row[0], rtol=1e-3, atol=0) for row in rows)


def is_plain_pattern(values: Any) -> bool:
    """Return whether nested sequences hold a pattern that code builds, and data all but never has.

    That is one number from 0 to 1 throughout, `arange(n)`, a `linspace`, or a mask such as `triu`.
    """
    try:
        tensor = torch.tensor(values).squeeze()
    except (TypeError, ValueError, RuntimeError):  # It holds a symbol, such as infinity.
        return False
    real, flat = tensor.is_floating_point(), tensor.flatten()
    if len(flat) < (2 if real else _FEWEST_INTEGERS):
        return False
    if tensor.dim() == 2 and len(flat.unique()) == 2:
        return _has_filled_diagonals(tensor) and min(tensor.shape) > 2
    steps = flat.double().diff()
    if not steps.any():
        return 0 <= flat[0].item() <= 1
    even = len(flat) >= _FEWEST_INTEGERS and steps.allclose(steps[0], rtol=1e-3, atol=0)
    return even and (real or flat[0].item() == 0) and tensor.dim() == 1


def _is_arranged(flat: torch.Tensor, shape: torch.Size) -> bool:
    """Return whether values are sorted, or repeat, or fill each diagonal as a causal mask's do."""
    if (flat[1:] >= flat[:-1]).all() or (flat[1:] <= flat[:-1]).all():
        return True
    if any(torch.equal(flat[period:], flat[:-period]) for period in range(2, len(flat) // 2 + 1)):
        return True
    is_table = len(shape) > 1 and min(shape[-2:]) > 1 and shape.numel() == len(flat)
    return is_table and _has_filled_diagonals(flat.view(shape))


def _has_filled_diagonals(table: torch.Tensor) -> bool:
    """Return whether each diagonal of the last two axes holds one number."""
    return torch.equal(table[..., 1:, 1:], table[..., :-1, :-1])


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().squeeze()
    while tensor.numel() > _MOST_ELEMENTS:
        longest = tensor.shape.index(max(tensor.shape))
        tensor = tensor.narrow(longest, 0, tensor.shape[longest] // 2)
    return tensor.cpu().double()


def _have_few_digits(values: list[float]) -> bool:
    short = sum(math.isclose(v, float(f"{v:.{_TYPED_DIGITS}g}"), rel_tol=1e-7) for v in values)
    return short >= len(values) / 4


def _rows(sample: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield views whose last axis is each axis in turn, whole and with every other element."""
    for view in (sample.flatten(), *(sample.movedim(axis, -1) for axis in range(sample.dim()))):
        yield view
        if view.shape[-1] >= 4 * _FEWEST_DISTINCT or view.dim() > 1:
            yield view[..., ::2]


def _is_smooth(rows: torch.Tensor) -> bool:
    """Return whether rows turn from rising to falling, or back, less often than draws do."""
    steps = rows.diff().sign()
    pairs = steps[..., 1:] * steps[..., :-1]
    turns, count = int((pairs < 0).sum()), int(pairs.count_nonzero())
    if not count:
        return False
    # The test at the end needs many values. A few are smooth if they never turn at all: several
    # rows that each go one way, or else one row, which may be shorter.
    if not turns and count >= _FEWEST_STRAIGHT and rows.dim() > 1:
        return True
    if not turns and rows.dim() == 1 and count >= _FEWEST_DISTINCT - 2:
        return not (steps.max() > 0 > steps.min())
    return turns / count < _TURNS - _DEVIATIONS * math.sqrt(_TURN_VARIANCE / count) - _TURN_MARGIN


def _repeats(row: torch.Tensor) -> bool:
    """Return whether a row is correlated with itself, shifted by any number of places."""
    spectrum = torch.fft.rfft(row - row.mean(), 2 * len(row))
    products = torch.fft.irfft(spectrum.abs().square())[: len(row)]
    limit = max(_DEVIATIONS / math.sqrt(len(row)), _LEAST_CORRELATION)
    return bool(products[1:].abs().max() > limit * products[0])
