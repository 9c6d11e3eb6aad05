"""The rule of agreement (agreement.py), with the slack that live code needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import agreement
from .disagreement import Compared, Key
from .random_values import MASKED

#: In float64, by what share of a typical element two float32 models may differ: what float32 itself
#: cannot hold, such as the digits that `0.79788456` lacks.
BELOW_FLOAT32 = 3e-8
#: The same for code that runs in its own dtype, by the size of that.
_OWN = {8: agreement.RTOL / 100, 4: 1e-4, 2: 5e-2}


@dataclass(frozen=True)
class Closeness:
    """How far apart two tensors may be."""

    share: float
    #: Whether the share is of the largest element, and not of each or a typical one.
    of_largest: bool = False
    floor: float = 0.0

    @staticmethod
    def of(dtypes: Iterable[torch.dtype], wide: bool, rounded: bool = False) -> Closeness:
        """Return the default for code that has these dtypes.

        It is run in float64 if `wide`, but for some steps if `rounded`.
        """
        if wide and rounded:
            return Closeness(_OWN[4] / 10, of_largest=True)
        size = min((d.to_real().itemsize for d in dtypes if d.itemsize > 1), default=4)
        if size == 8:
            return Closeness(_OWN[8])
        return Closeness(BELOW_FLOAT32) if wide else Closeness(_OWN[size], of_largest=True)

    def gap(self, a: Tensor, b: Tensor, slack: float = 0.0) -> float | None:
        """Return how far apart two tensors of one shape are, or None if they agree."""
        a, b = comparable(a), comparable(b)
        if a.is_floating_point() or b.is_floating_point():
            a, b = (t.double().clamp(min=-agreement.MASKING) for t in (a, b))
        else:
            a, b = a.long(), b.long()
        if torch.equal(a, b):
            return None
        allowed = slack + self.floor + self.share * self._size(a, b) if a.is_floating_point() else 0
        return None if agreement.agree(a, b, self.share, allowed) else agreement.distance(a, b)

    def floors(self, expected: Mapping[Key, Tensor]) -> dict[Compared, float]:
        """Return the least slack for each kind of tensor.

        A gradient that is zero in theory is rounding noise, on the scale of the others.
        """
        found = dict.fromkeys(Compared, 0.0)
        for (what, _), tensor in expected.items():
            if what is not Compared.RESULT:
                found[what] = max(found[what], 1e-2 * self.share * largest_finite(tensor))
        return found

    def _size(self, a: Tensor, b: Tensor) -> Tensor | float:
        """Return what the share is of, besides each element's own size, which `agree` adds."""
        if self.of_largest:
            return (largest_finite(a) - a.abs()).clamp_(min=0)
        stride = a.numel() // 2**16 | 1
        a, b = a.reshape(-1)[::stride], b.reshape(-1)[::stride]
        sizes = a[(a != b) & _is_ordinary(a)].abs()
        return float(sizes.median()) if len(sizes) else 0.0


def comparable(tensor: Tensor) -> Tensor:
    """Return a tensor's values as a dense tensor of real numbers on the CPU."""
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.cat([part.reshape(-1) for part in tensor.unbind()])
    tensor = (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).cpu()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _is_ordinary(values: Tensor) -> Tensor:
    """Return which elements are finite, and no mask's fill."""
    return (values > MASKED) & (values < agreement.MASKING)


def largest_finite(tensor: Tensor) -> float:
    """Return the largest size of an element that is finite and no mask's."""
    values = comparable(tensor).double()
    return float(values.where(_is_ordinary(values), 0.0).abs().max()) if values.numel() else 0.0


def rounding(clean: Tensor, noisy: Iterable[Tensor]) -> float:
    """Return ten times the most that an element moves in some runs with imitated rounding."""
    moves = agreement.slack_from(comparable(clean), [comparable(tensor) for tensor in noisy])
    counted = moves[_is_ordinary(comparable(clean).double())]
    return float(counted.max()) / 3 if counted.numel() else 0.0


def factor_between(a: Tensor, b: Tensor) -> float | None:
    """Return the number that `b` is `a` times, if there is one and it is not about 1."""
    a, b = (comparable(tensor).double().flatten() for tensor in (a, b))
    if len(a) < 2 or not (square := float(a @ a)):
        return None
    factor = float(a @ b) / square
    fits = float((b - factor * a).abs().max()) <= 1e-6 * float(b.abs().max())
    return factor if fits and abs(factor - 1) > 1e-3 else None
