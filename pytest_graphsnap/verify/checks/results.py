"""Checks of what the two sides return."""

from __future__ import annotations

from torch import Tensor

from ..agreement import same_form
from ..answer import Aspect, Case, Different
from ..relation import Experiment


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
        excused = undefined(experiment, result)
        amount = experiment.distance(lambda side, at=at: side.results[at], excused)  # type: ignore[misc]
        if amount is not None:
            return experiment.witness(Aspect.VALUES, amount)
    return None


def undefined(experiment: Experiment, result: Tensor) -> Tensor | None:
    """Return the elements of a reference's result for which any value will do, if there are any.

    Those are its NaNs, as for a row without tokens. NaN for ordinary values, or for NaN, is part of
    what the reference does.
    """
    usual = experiment.trial.case in (Case.ORDINARY, Case.NOT_FINITE)
    if usual or not experiment.relation.nan_is_undefined:
        return None
    return nans if (nans := result.isnan()).any() else None
