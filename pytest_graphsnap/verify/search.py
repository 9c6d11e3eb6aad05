"""Takes a relation through its trials, in search of a witness that the sides differ."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from .answer import Answer, Aspect, Case, Different, Reason, Refused, Same, Unknown
from .computation import Raised, Settings, isolated
from .leaves import Role
from .observation import observe
from .relation import Experiment, Relation, Tried
from .trials import NOT_FINITE, PADDED, Trial

#: How many seeds a trial is given to get past the computations' own checks.
_SEEDS = 3
#: After a witness of these the search goes on, since results that differ say more.
_LESSER = (Aspect.GRADIENTS, Aspect.OVERFLOW, Aspect.CANCELLATION)
#: These trials are not repeated with positive values.
_KEPT = (*NOT_FINITE, Case.GIVEN)
#: Beyond this magnitude, gradients are mostly rounding error.
_MODERATE = 1e3


def verify(relation: Relation, trials: Sequence[Trial], quick: bool = False) -> Answer:
    """Return `Same` if enough trials ran and every check holds, or else the first witness.

    With `quick`, `Same` only says that no values differed in the trials that ran, even if those
    were few or all NaN. torch's random state and modes are left as they were.
    """
    try:
        with isolated():
            return _Search(relation, quick).answer(trials)
    except Refused as refusal:
        return refusal.answer


class _NotTried(Exception):
    """The reference refuses these values, or the relation does not admit them."""


class _Search:
    def __init__(self, relation: Relation, quick: bool) -> None:
        self._relation, self._quick = relation, quick
        self._tried = Tried([], [])
        self._flops = (0, 0)
        #: NaN agrees with NaN for any reason, so some trial has to give none.
        self._saw_numbers = False
        #: The operation that last refused its values.
        self._refusal = ""
        self._lesser: Different | None = None

    def answer(self, trials: Sequence[Trial]) -> Answer:
        passed = self._tried.passed
        # A plain difference is the usual one, so look for it before any gradient is computed.
        if witness := self._try_any(self._first_attempts(trials[0]), quick=True):
            return witness
        if not passed:
            return Unknown(Reason.CANNOT_RUN, self._refusal)
        if not self._quick:
            self._leave_out_refused_gradients(passed[0])
        seeds = range(_SEEDS if self._relation.hints.guarded else 1)
        for number, trial in enumerate(trials[1:] if self._quick else trials, 1):
            trial = replace(trial, mask=passed[0].mask, bound=passed[0].bound)
            attempts = (replace(trial, seed=100 * number + seed) for seed in seeds)
            if witness := self._try_any(attempts, self._quick or self._lesser is not None):
                return witness
        return Same(len(passed)) if self._quick else self._conclusion(len(trials))

    def _conclusion(self, wanted: int) -> Answer:
        if not self._saw_numbers or 3 * len(self._tried.passed) < wanted:
            return Unknown(Reason.CANNOT_RUN, self._refusal)
        for check in self._relation.final_checks:
            if objection := check(self._relation, self._tried):
                return objection if isinstance(objection, Unknown) else self._lesser or objection
        return self._lesser or Same(len(self._tried.passed), flops=self._flops)

    def _first_attempts(self, trial: Trial) -> Iterator[Trial]:
        """Look for integers that are in range, and a mask that takes the recorded way."""
        relation = self._relation
        roles = {leaf.role for leaf in relation.leaves}
        bounds = relation.hints.bounds if Role.INTEGER in roles else (trial.bound,)
        masks = (Case.ORDINARY, *PADDED) if Role.MASK in roles else (Case.ORDINARY,)
        for seed in range(2 * _SEEDS if relation.hints.guarded else 1):
            for mask in masks:
                yield from (replace(trial, mask=mask, bound=bound, seed=seed) for bound in bounds)

    def _leave_out_refused_gradients(self, trial: Trial) -> None:
        """Stop differentiating by a leaf for which the reference refuses that, as `batch_norm`
        does for its running mean."""
        relation, values = self._relation, self._relation.values(trial)
        leaves = relation.leaves

        def allows(chosen: Sequence[int]) -> bool:
            learning = [replace(leaf, learns=at in chosen) for at, leaf in enumerate(leaves)]
            try:
                observe(relation.reference, learning, values, Settings.of(trial, gradients=True))
            except Raised:
                return False
            return True

        wanted = [at for at, leaf in enumerate(leaves) if leaf.learns]
        if wanted and not allows(wanted):
            kept = (
                replace(leaf, learns=at in wanted and allows([at]))
                for at, leaf in enumerate(leaves)
            )
            self._relation = replace(relation, leaves=tuple(kept))

    def _try_any(self, attempts: Iterable[Trial], quick: bool) -> Different | None:
        """Try the first of the attempts that can be tried."""
        for attempt in attempts:
            try:
                return self._try(attempt, quick)
            except _NotTried:
                continue
        return None

    def _try(self, trial: Trial, quick: bool) -> Different | None:
        """Run one trial. Return a decisive witness, keep a lesser one, or raise `_NotTried`.

        If the reference gives NaN, repeat the trial with positive values.
        """
        experiment = self._experiment(trial, quick)
        if isinstance(experiment, Different):
            return experiment
        runs = (experiment.reference.run, experiment.other.run)
        gives_nan = any(result.isnan().any() for result in experiment.reference.results)
        again = [] if trial.positive or trial.case in _KEPT else [replace(trial, positive=True)]
        for witness in filter(None, (check(experiment) for check in self._relation.checks)):
            if not self._relation.admits(trial, runs):
                self._tried.ruled_out.append(trial)
                raise _NotTried
            if witness.aspect not in _LESSER:
                # A NaN may come from values that cannot occur, such as a negative variance.
                return (self._try_any(again, quick) if gives_nan else None) or witness
            self._lesser = self._lesser or witness
        if experiment.first:
            self._flops = (runs[0].flops, runs[1].flops)
        self._tried.passed.append(trial)
        self._saw_numbers |= not gives_nan
        return self._try_any(again, quick) if gives_nan else None

    def _experiment(self, trial: Trial, quick: bool) -> Experiment | Different:
        """Run both sides. Return a witness if only the other side raises."""
        relation, first = self._relation, not self._tried.passed
        values = relation.values(trial)
        moderate = trial.magnitude <= _MODERATE or trial.case is Case.NAMED
        settings = Settings.of(trial, gradients=moderate and not quick)
        observed = []
        try:
            for side in relation.sides:
                observed.append(observe(side, relation.leaves, values, settings))
        except Raised as raised:
            # Both sides ran when they were recorded, so at first the fault may be the trial's.
            if observed and not first and relation.admits(trial, [observed[0].run]):
                return Different(Aspect.RAISES, trial.case, trial.magnitude, 0, trial.of_weights)
            self._refusal = raised.subject
            raise _NotTried from None
        return Experiment(relation, trial, values, settings, observed[0], observed[1], quick, first)
