"""Checks of what the two sides leave behind."""

from __future__ import annotations

from ..answer import Aspect, Different
from ..relation import Experiment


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
