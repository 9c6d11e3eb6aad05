"""Checks that a side which is equal in exact arithmetic is as accurate in the model's own dtype."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..agreement import distance, error, same_form
from ..answer import Aspect, Case, Different
from ..computation import Raised
from ..observation import as_tensors
from ..relation import Experiment
from ..trials import NOT_FINITE, PADDED

#: How many times the reference's error the other side may have.
_WORSE = 16
#: On the values of an ordinary batch, an error of this share is part of what a model does.
_FAR, _EVERYDAY = 1e-3, (Case.ORDINARY, Case.EMPTY_MASK, *PADDED)
#: These trials have values that the model's dtype cannot hold, or add nothing here.
_SKIPPED = (*NOT_FINITE, Case.NAMED, Case.STRIDED, Case.TRAINING)


def as_accurate(experiment: Experiment, dtype: torch.dtype | None = None) -> Different | None:
    """Run both sides in `dtype`, or else in their own, and hold them against the exact results."""
    if experiment.quick or experiment.trial.case in _SKIPPED:
        return None
    relation, exact = experiment.relation, experiment.reference.results
    values = [
        value.to(dtype or getattr(torch, leaf.type.dtype)) if value.is_floating_point() else value
        for value, leaf in zip(experiment.values, relation.leaves)
    ]
    settings = replace(experiment.settings, dtype=dtype, gradients=False)
    try:
        reference, other = (as_tensors(side(values, settings).results) for side in relation.sides)
    except Raised:
        return None  # The CPU lacks some kernels in some dtypes.
    if not (same_form(reference, exact) and same_form(other, exact)):
        return None  # A size depends on values, and rounding has changed one.
    for at, (a, b) in enumerate(zip(reference, other)):
        if aspect := _loss_of_accuracy(experiment, at, a, b):
            return experiment.witness(aspect)
        if experiment.trial.case in _EVERYDAY and _relied_on_rounding(a, b, exact[at]):
            return experiment.witness(Aspect.VALUES, distance(a, b))
    return None


def _relied_on_rounding(a: Tensor, b: Tensor, exact: Tensor) -> bool:
    """Return whether only the reference's result `a` is far from the exact one.

    In float32, `scores - 1e9` forgets the scores. A side that keeps them gives other results.
    """
    if not exact.is_floating_point():
        return False
    return error(a, exact) > max(_FAR, _WORSE * max(error(b, exact), torch.finfo(a.dtype).eps))


def _loss_of_accuracy(experiment: Experiment, at: int, a: Tensor, b: Tensor) -> Aspect | None:
    """Say in what way `b` is a worse approximation of the result `at` than `a` is."""
    exact = experiment.reference.results[at]
    if not exact.is_floating_point():
        # Integers that come from floats may flip with any rounding.
        if torch.equal(a, b) or any(value.is_floating_point() for value in experiment.values):
            return None
        return Aspect.HIGHER_PRECISION if torch.equal(b, exact) else Aspect.CANCELLATION
    if (a.double().isfinite() & ~b.double().isfinite()).any():
        return Aspect.OVERFLOW
    limits, mine = torch.finfo(b.dtype), error(b, exact)
    if mine <= _WORSE * max(error(a, exact), limits.eps):
        return None
    if exact.abs().max() < limits.tiny / limits.eps:  # Near underflow, few digits are left anyway.
        return None
    # The reference may only have been lucky, on values where any rounding shows.
    for seed in range(3):
        settings = replace(experiment.settings, gradients=False, noise=limits.eps, noise_seed=seed)
        with suppress(Raised):  # Noise may move a value out of its domain, as a label past 1.
            noisy = as_tensors(experiment.relation.reference(experiment.values, settings).results)
            if noisy[at].shape != exact.shape or mine <= _WORSE * error(noisy[at], exact):
                return None
    return Aspect.CANCELLATION
