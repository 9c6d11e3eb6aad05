"""Checks that two sides are the same in exact arithmetic: their results, effects and gradients."""

from __future__ import annotations

from torch import Tensor

from ..agreement import largest, same_form
from ..answer import Aspect, Case, Different
from ..relation import Experiment
from ..trials import NOT_FINITE


def same_shapes(experiment: Experiment) -> Different | None:
    same = same_form(experiment.reference.tensors, experiment.other.tensors)
    return None if same else experiment.witness(Aspect.SHAPES)


def same_strides(experiment: Experiment) -> Different | None:
    """Check that the results lie in memory alike. Only few operations can tell."""
    left, right = (
        [[step for step, size in zip(t.stride(), t.shape) if size > 1] for t in side.results]
        for side in (experiment.reference, experiment.other)
    )
    return None if left == right else Different(Aspect.STRIDES)


def same_results(experiment: Experiment) -> Different | None:
    for at, result in enumerate(experiment.reference.results):
        excused = _undefined(experiment, result)
        amount = experiment.distance(lambda side, at=at: side.results[at], excused)  # type: ignore[misc]
        if amount is not None:
            return experiment.witness(Aspect.VALUES, amount)
    return None


def same_writes(experiment: Experiment) -> Different | None:
    """Check the leaves that outlive the call."""
    for at in experiment.reference.written:
        amount = experiment.distance(lambda side, at=at: side.written[at], None)  # type: ignore[misc]
        if amount is not None:
            return experiment.witness(Aspect.WRITES, amount, at)
    return None


def same_draws(experiment: Experiment) -> Different | None:
    """Check that both sides advance torch's generator alike, so that later draws are the same."""
    same = experiment.reference.run.random_state == experiment.other.run.random_state
    return None if same else Different(Aspect.DRAWS)


def same_gradients(experiment: Experiment) -> Different | None:
    """Check the gradient of each leaf that learns.

    Where the reference's is not finite any will do, and on a kink any finite one.
    """
    reference, other, trial = experiment.reference, experiment.other, experiment.trial
    if reference.unreached != other.unreached:
        return experiment.witness(Aspect.GRADIENTS, leaf=min(reference.unreached ^ other.unreached))
    if not reference.gradients or trial.case in NOT_FINITE:
        return None
    if any(_undefined(experiment, result) is not None for result in reference.results):
        return None
    # A gradient that is zero in theory is rounding noise, on the scale of results over leaves.
    scale = 1e-3 * largest(reference.results) / (largest(experiment.values) or 1.0)
    for at, gradient in reference.gradients.items():
        excused = ~gradient.isfinite()
        if trial.on_kinks:
            excused |= other.gradients[at].isfinite()
        floor = 100 * experiment.relation.rtol * max(largest([gradient]), scale)
        amount = experiment.distance(lambda side, at=at: side.gradients[at], excused, floor)  # type: ignore[misc]
        if amount is not None:
            return experiment.witness(Aspect.GRADIENTS, amount, at)
    return None


def _undefined(experiment: Experiment, result: Tensor) -> Tensor | None:
    """Return the elements of a reference's result for which any value will do, if there are any.

    Those are its NaNs, as for a row without tokens. NaN for ordinary values, or for NaN, is part of
    what the reference does.
    """
    usual = experiment.trial.case in (Case.ORDINARY, Case.NOT_FINITE)
    if usual or not experiment.relation.nan_is_undefined:
        return None
    return nans if (nans := result.isnan()).any() else None


#: `same_shapes` comes before any check that compares values.
EXACT = (same_shapes, same_results, same_writes, same_draws, same_gradients)
