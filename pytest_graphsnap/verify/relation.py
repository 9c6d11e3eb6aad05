"""A question of the form: do these two computations agree?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from . import agreement
from .answer import Aspect, Case, Different, Unknown
from .computation import Computation, Raised, Run, Settings
from .leaves import Leaf, Role
from .observation import Observation, observe
from .samples import values_for
from .trials import Hints, Trial

_NOISY_RUNS = 2
#: On ordinary values, no rounding explains a difference of this share.
_PLAIN = 1e-3

#: Looks at one trial, and returns a witness if the sides disagree in what it checks.
Check: TypeAlias = Callable[["Experiment"], Different | None]
#: Runs once all trials agree, and returns a reason if that is not enough to pass.
FinalCheck: TypeAlias = Callable[["Relation", "Tried"], Different | Unknown | None]


@dataclass(frozen=True)
class Relation:
    """Two computations over the same leaves, and what has to hold between them.

    A map from one side's inputs or weights to the other's is part of that side's computation.
    """

    leaves: tuple[Leaf, ...]
    reference: Computation
    other: Computation
    checks: tuple[Check, ...]
    final_checks: tuple[FinalCheck, ...] = ()
    hints: Hints = field(default_factory=Hints)
    #: By what share two results may differ.
    rtol: float = agreement.RTOL
    #: Whether `other` may give anything where `reference` gives NaN for unusual values.
    nan_is_undefined: bool = False
    #: The real values of some leaves, by their indices, for `Case.GIVEN` and `Role.FIXED`.
    given: tuple[tuple[int, Tensor], ...] = ()
    #: Whether a trial in which the sides disagree is a witness. It is given the runs that finished.
    admits: Callable[[Trial, Sequence[Run]], bool] = lambda trial, runs: True

    @property
    def sides(self) -> tuple[Computation, Computation]:
        return self.reference, self.other

    def values(self, trial: Trial) -> list[Tensor]:
        values = values_for(self.leaves, trial)
        for at, value in self.given:
            if trial.case is Case.GIVEN or self.leaves[at].role is Role.FIXED:
                values[at] = value.to("cpu", torch.float64 if value.is_floating_point() else None)
        return values


@dataclass(frozen=True)
class Tried:
    """The trials that ran."""

    passed: list[Trial]
    #: Those in which the sides disagree, and which the relation does not admit.
    ruled_out: list[Trial]


@dataclass(frozen=True)
class Experiment:
    """One trial, run on both sides."""

    relation: Relation
    trial: Trial
    values: list[Tensor]
    settings: Settings
    reference: Observation
    other: Observation
    #: Whether only values are of interest, so that a costly check may do nothing.
    quick: bool
    #: Whether no trial has passed yet. A large difference is then taken at its word.
    first: bool

    def witness(self, aspect: Aspect, amount: float = 0.0, leaf: int | None = None) -> Different:
        trial, subject = self.trial, "" if leaf is None else self.relation.leaves[leaf].name
        return Different(
            aspect, trial.case, trial.magnitude, amount, trial.of_weights, subject=subject
        )

    def distance(
        self, pick: Callable[[Observation], Tensor], excused: Tensor | None, floor: float = 0.0
    ) -> float | None:
        """Return how far apart a tensor is on the two sides, or None if they agree.

        This is the rule of agreement. Each element has to be equal to `rtol`, or within `floor`,
        or within the slack: how far it moves when either side is run again with noise of the size
        of rounding. `excused` masks the elements that are not compared.
        """
        a, got, rtol = pick(self.reference), pick(self.other), self.relation.rtol
        b = got if excused is None else torch.where(excused, a, got)
        if agreement.agree(a, b, rtol, floor):
            return None
        amount = agreement.distance(a, b)
        if self.first and amount >= _PLAIN and self.trial.case is not Case.GIVEN:
            return amount
        slack = agreement.slack_from(a, [pick(run) for run in self._noisy[0]])
        slack += agreement.slack_from(got, [pick(run) for run in self._noisy[1]])
        if self.trial.case is Case.ZEROS and not self.relation.hints.picks:
            # These values are exact, so noise that flips a `floor` or a comparison excuses nothing.
            slack = slack.clamp(max=1e-6 if a.is_floating_point() else 0.0)
        return None if agreement.agree(a, b, rtol, slack + floor) else amount

    @cached_property
    def _noisy(self) -> list[list[Observation]]:
        relation, found = self.relation, list[list[Observation]]()
        noise = max(relation.rtol / 1e4, 4e-16)
        for side in relation.sides:
            found.append([])
            for seed in range(_NOISY_RUNS):
                settings = replace(self.settings, noise=noise, noise_seed=seed)
                with suppress(Raised):
                    found[-1].append(observe(side, relation.leaves, self.values, settings))
        return found
