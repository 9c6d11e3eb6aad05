"""A parameter's initial distribution, and statistical tests of whether two of them differ.

Each test gives a score in standard deviations of a normal variable, so that one limit serves all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from statistics import NormalDist, fmean

#: The chance that another seed fails a snapshot. It is divided among all the statistical tests.
FALSE_ALARMS = 1e-4
#: The most elements of one tensor that are looked at.
SAMPLE = 2**15
#: Four tests of each parameter and one of its stack, each with two tails.
_TAILS = 10
#: Relative differences below this are ignored. It covers rounding, in tensors and in the file.
_SLACK = 0.01

#: The least and the greatest among the parameters that share a row of the file.
Range = tuple[float, float]


class Form(StrEnum):
    CONSTANT = "constant"
    RANDOM = "random"
    #: One number, which may have been typed or drawn.
    SINGLE = "single"
    #: It holds NaN or infinity, or nothing was ever written to it.
    UNSET = "unset"
    UNKNOWN = "unknown"


class Trait(Enum):
    FORM = auto()
    MEAN = auto()
    SPREAD = auto()
    SHAPE = auto()
    ZEROS = auto()


@dataclass(frozen=True, slots=True)
class Start:
    """Statistics of a parameter's initial values. The moments leave out zeros, such as padding."""

    form: Form
    mean: Range = (0.0, 0.0)
    std: Range = (0.0, 0.0)
    kurtosis: Range = (0.0, 0.0)
    #: The share of the elements that are zero.
    zeros: Range = (0.0, 0.0)
    #: How many independent values the figures rest on, zeros included. 0 for a plain constant.
    n: int = 0
    #: In a row for several layers: the root mean square of their deviations.
    pooled: float | None = None

    @property
    def draws(self) -> float:
        """How many of the `n` values are not zero, but at least 2."""
        return max(self.n * (1 - self.zeros[1]), 2.0)

    @property
    def typical_std(self) -> float:
        return self.std[0] if self.pooled is None else self.pooled


def rounded(value: float, digits: int = 4) -> float:
    return float(f"{value:.{digits}g}") + 0.0


def limit_for(parameters: int) -> float:
    """Return the score beyond which a test fails, given the number of random parameters."""
    return -NormalDist().inv_cdf(FALSE_ALARMS / (_TAILS * max(parameters, 1)))


def merged(starts: Sequence[Start]) -> Start:
    """Return one row for several random parameters of one size."""
    if len(set(starts)) == 1:
        return starts[0]
    columns = zip(*((one.mean, one.std, one.kurtosis, one.zeros) for one in starts))
    mean, std, kurtosis, zeros = ((min(c)[0], max(high for _, high in c)) for c in columns)
    pooled = rounded(_root_mean_square(starts))
    return Start(Form.RANDOM, mean, std, kurtosis, zeros, starts[0].n, pooled)


def difference(a: Start, b: Start, limit: float) -> Trait | None:
    """Return the first trait in which two starts differ by more than chance allows."""
    if Form.SINGLE in (a.form, b.form):
        return _single_difference(*((a, b) if a.form is Form.SINGLE else (b, a)), limit)
    if a.form is not b.form:
        return Trait.FORM
    if a.form is Form.CONSTANT:
        if not math.isclose(a.mean[0], b.mean[0], rel_tol=2e-5):
            return Trait.MEAN
    elif a.form is Form.RANDOM:
        for trait, score in ((Trait.SPREAD, _spread), (Trait.MEAN, _mean), (Trait.SHAPE, _shape)):
            if score(a, b) > limit:
                return trait
    return Trait.ZEROS if _zeros(a, b) > limit else None


def stacks_differ(old: Sequence[Start], new: Sequence[Start], limit: float) -> bool:
    """Whether the spread of many layers has changed, although no one of them would show it."""
    return _spread(_as_one(old), _as_one(new)) > limit


def _root_mean_square(starts: Sequence[Start]) -> float:
    return math.hypot(*(one.typical_std for one in starts)) / math.sqrt(len(starts))


def _as_one(starts: Sequence[Start]) -> Start:
    """Pool layers into one sample. If their spreads differ, the widest dominate, so `n` shrinks."""
    std, whole = _root_mean_square(starts), merged(starts)
    layers = max(len(starts) * (std / whole.std[1]) ** 2, 1)
    kurtosis = fmean(fmean(one.kurtosis) for one in starts)
    n = min(int(min(one.n for one in starts) * layers), SAMPLE)
    return replace(whole, std=(std, std), kurtosis=(kurtosis, kurtosis), n=n)


def _single_difference(single: Start, other: Start, limit: float) -> Trait | None:
    if other.form in (Form.UNSET, Form.UNKNOWN):
        return Trait.FORM
    if other.form is Form.RANDOM:  # Under `weightless()`, even one element has a distribution.
        return Trait.MEAN if _gap(single.mean, other.mean) > limit * other.std[1] else None
    a, b = single.mean[0], other.mean[0]
    # No draw is exactly 0 or 1, and two draws are not both short decimals.
    typed = not {a, b}.isdisjoint((0, 1)) or (a, b) == (rounded(a, 3), rounded(b, 3))
    known = other.form is Form.CONSTANT
    return Trait.MEAN if (typed or known) and not math.isclose(a, b, rel_tol=2e-5) else None


def _nearest(a: Range, b: Range) -> tuple[float, float]:
    """Return the point of each range that is nearest to the other."""
    first = min(max(b[0], a[0]), a[1])
    return first, min(max(first, b[0]), b[1])


def _gap(a: Range, b: Range) -> float:
    first, second = _nearest(a, b)
    return abs(first - second)


def _spread(a: Start, b: Start) -> float:
    """Score a change of std by Bartlett's test, with Box's correction for the tails' weight."""
    first, second = _nearest(a.std, b.std)
    if math.isclose(first, second, rel_tol=_SLACK):
        return 0.0
    kurtosis = max(a.kurtosis[1], b.kurtosis[1])
    bounded = kurtosis < 2.2 and min(a.draws, b.draws) >= 48
    chance = math.sqrt(24 / min(a.draws, b.draws))  # The error of a normal sample's kurtosis.
    scale = 2.0 if bounded else 2 / (max(kurtosis - chance, 3) - 1)
    p, q = (a.draws - 1) * scale, (b.draws - 1) * scale
    logs = [2 * (math.log(std) - math.log(max(first, second))) for std in (first, second)]
    both = math.log((p * math.exp(logs[0]) + q * math.exp(logs[1])) / (p + q))
    statistic = p * (both - logs[0]) + q * (both - logs[1])
    return math.sqrt(max(statistic, 0) / (1 + (1 / p + 1 / q - 1 / (p + q)) / 3))


def _mean(a: Start, b: Start) -> float:
    """Score a change of mean by Student's test, less one degree of freedom for small samples."""
    p, q = a.draws, b.draws
    std = math.hypot(a.std[1] * math.sqrt(p - 1), b.std[1] * math.sqrt(q - 1))
    std /= math.sqrt(p + q - 2)
    gap = _gap(a.mean, b.mean) - _SLACK * std - 1e-5 * abs(a.mean[0])
    t = max(gap, 0) / std / math.sqrt(1 / p + 1 / q)
    return math.sqrt((p + q - 3) * math.log1p(t * t / (p + q - 2)))


def _shape(a: Start, b: Start) -> float:
    """Score a change of kurtosis, as from uniform to normal. Its inverse is nearly normal."""
    first, second = _nearest(a.kurtosis, b.kurtosis)
    if min(a.draws, b.draws) < 100:
        return 0.0
    error = 0.6 if max(first, second) < 4 else 1.5
    return abs(1 / first - 1 / second) / error / math.sqrt(1 / a.draws + 1 / b.draws)


def _zeros(a: Start, b: Start) -> float:
    """Score a change in the share of zeros, by the likelihood ratio."""
    first, second = _nearest(a.zeros, b.zeros)
    p, q = a.n or b.n, b.n or a.n
    if not p or math.isclose(first, second, rel_tol=_SLACK):
        return 0.0
    both = (first * p + second * q) / (p + q)
    statistic = sum(
        2 * n * seen * math.log(seen / expected)
        for n, share in ((p, first), (q, second))
        for seen, expected in ((share, both), (1 - share, 1 - both))
        if seen and expected
    )
    return math.sqrt(max(statistic, 0))
