"""Checks that the two sides give the same gradients."""

from __future__ import annotations

from ..agreement import largest
from ..answer import Aspect, Different
from ..relation import Experiment
from ..trials import NOT_FINITE
from .results import undefined


def same_gradients(experiment: Experiment) -> Different | None:
    """Where the reference's gradient is not finite any will do, and on a kink any finite one."""
    reference, other, trial = experiment.reference, experiment.other, experiment.trial
    if reference.unreached != other.unreached:
        return experiment.witness(Aspect.GRADIENTS, leaf=min(reference.unreached ^ other.unreached))
    if not reference.gradients or trial.case in NOT_FINITE:
        return None
    if any(undefined(experiment, result) is not None for result in reference.results):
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
