"""When two fingerprints count as the same, in runs whose rounding errors grow from step to step."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..graph.run_trace import Fingerprint

#: Below this, a difference is that of computing the fingerprint.
EXACT = 1e-12
#: What one flipped ReLU or maximum can do to a gradient. Past it, runs cannot be compared.
JUMP = 0.05
#: A difference is put down to rounding if it is within this many times the largest so far.
_SLACK = 30
#: What another order of operations can do to a network's result, by its dtype's machine epsilon.
_ROUNDING = ((1e-10, 1e-10), (1e-6, 2e-5), (1e-3, 4e-3), (math.inf, 2e-2))


def gap(a: Fingerprint, b: Fingerprint, least_norm: float = 0.0) -> float:
    """Return an estimate of the norm of two tensors' difference, as a share of their own norm."""
    if a == b:
        return 0.0
    if (a.size, a.not_finite) != (b.size, b.not_finite):
        return math.inf
    if a.size == 1:  # Its random factors may all be small.
        apart = abs(a.norm - b.norm) if a.first * b.first >= 0 else a.norm + b.norm
    else:
        apart = max(abs(a.norm - b.norm), math.dist(a[3:], b[3:]) / math.sqrt(3))
    return apart / (max(a.norm, b.norm, least_norm) or 1.0)


@dataclass
class Drift:
    """How far rounding has moved two runs apart so far."""

    #: The machine epsilon of the narrowest dtype that both runs compute in.
    epsilon: float
    #: Whether any value has differed at all, and the largest gap among outputs and gradients.
    has_begun: bool = False
    largest: float = 0.0

    @property
    def tolerance(self) -> float:
        rounding = next(allowed for epsilon, allowed in _ROUNDING if self.epsilon <= epsilon)
        return max(rounding, min(_SLACK * self.largest, JUMP))

    @property
    def is_too_large(self) -> bool:
        return self.largest > JUMP
