"""Checks that the branches of two programs go the same ways."""

from __future__ import annotations

from ...verify.answer import Aspect, Different
from ...verify.computation import Settings
from ...verify.observation import as_tensors
from ...verify.relation import Relation, Tried


def same_branches(relation: Relation, tried: Tried) -> Different | None:
    """Return a witness if an old check that can fail has no new one that goes as it does.

    There is none if in each trial all checks hold on both sides, or on neither.
    """
    trials = tried.passed
    old, new = (
        [
            [way.tolist() for way in as_tensors(side(relation.values(t), Settings.of(t)).results)]
            for t in trials
        ]
        for side in relation.sides
    )
    only_flags = all(isinstance(way, bool) for ways in (*old, *new) for way in ways)
    if only_flags and list(map(all, old)) == list(map(all, new)):
        return None
    candidates = list(zip(*new))
    for ways in zip(*old):
        if ways not in candidates and not all(way is True for way in ways):
            nearest = candidates[0] if candidates else [True] * len(trials)
            trial = next(trial for trial, a, b in zip(trials, ways, nearest) if a != b)
            return Different(Aspect.BRANCH, trial.case, trial.magnitude, 0, trial.of_weights)
    return None
