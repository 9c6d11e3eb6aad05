"""Takes one question through its trials, and says what they add up to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..graph import ops
from ..graph.facts import facts
from ..verify.answer import Answer, Aspect, Case, Different, Reason, Same, Unknown
from . import accuracy, agreement, blind_spots
from .agreement import same_form
from .budget import Budget, Refused
from .interpreter import Interpreter, Raised, Run, Settings
from .outcomes import NOT_FINITE, Outcome, Sides
from .precision import precision_change, rounding_change
from .question import Program, Question, Role
from .steps import token_tests
from .trials import Trial, integer_bounds, trials_for, values_for

_RETRIES = 6
_FOR_MASKS = (Case.FULL_MASK, Case.LEFT_PADDING, Case.HOLES, Case.EMPTY_ROW)
_NOT_FOR_ACCURACY = (*NOT_FINITE, Case.NAMED, Case.STRIDED, Case.TRAINING)


class _Impossible(Exception):
    """The model could not meet these values here."""


class Examination:
    def __init__(self, question: Question, interpreter: Interpreter, budget: Budget) -> None:
        self._question, self._interpreter, self._budget = question, interpreter, budget
        self._sides = Sides(question, interpreter)
        self._watchers = [blind_spots.Comparisons(program) for program in question.sides]
        self._precision = precision_change(question)
        self._only_measure = False
        self._passed: list[Trial] = []
        self._flops = (0, 0)
        self._saw_numbers = False
        #: How each comparison with a token has come out, by its place among the values.
        self._token_tests: dict[int, set[bool]] = {
            len(question.leaves) + at: set() for at in token_tests(question)
        }
        self._refusal = ""
        #: For a question about checks: how each side's came out, by trial.
        self._ways: list[tuple[Trial, list[object], list[object]]] = []
        #: What fails although the values agree. Values that differ are the better witness.
        self._lesser: Different | None = None

    def answer(self, only_measure: bool) -> Answer:
        question, self._only_measure = self._question, only_measure
        wanted = trials_for(question)
        if only_measure:
            wanted = [trial for trial in wanted if trial == wanted[0] or trial.case in _FOR_MASKS]
        elif any(facts(n.op).dropout and not ops.draws(n) for n in question.nodes()):
            wanted.append(Trial(Case.TRAINING))
        base = Trial(Case.ORDINARY)
        for number, trial in enumerate(wanted):
            trial = replace(trial, mask=base.mask, bound=base.bound, seed=100 * number)
            for attempt in self._first_attempts() if not number else self._attempts(trial):
                try:
                    found = self._try(attempt)
                except _Impossible:
                    continue
                if found:
                    return found
                base = attempt if not number else base
                break
            if not self._passed:
                return Unknown(Reason.CANNOT_RUN, self._refusal)
            if number == 1:  # By now, the search for a first trial counts for little.
                self._budget.foresee(len(wanted) / 4)
        if only_measure:
            return Same(len(self._passed))
        if question.about_checks and (found := _other_way(self._ways)):
            return found
        return self._conclusion(len(wanted))

    def _conclusion(self, wanted: int) -> Answer:
        question = self._question
        if not self._saw_numbers or 3 * len(self._passed) < wanted:
            return Unknown(Reason.CANNOT_RUN, self._refusal)
        if (number := blind_spots.idle_number(question, self._matters)) is not None:
            return Unknown(Reason.BLIND, f"{number:g}" if type(number) is float else str(number))
        if blind_spots.unexplored_threshold(*self._watchers) or blind_spots.other_tables(question):
            return Unknown(Reason.BLIND)
        if any(len(outcomes) < 2 for outcomes in self._token_tests.values()):
            return Unknown(Reason.BLIND)
        if node := blind_spots.idle_axis(question) or blind_spots.lost_guard(*self._watchers):
            return Unknown(Reason.BLIND, node.op)
        if self._lesser:
            return self._lesser
        given = self._values(self._passed[0])
        if aspect := self._precision or rounding_change(question, self._interpreter, given):
            return Different(aspect)
        return Same(len(self._passed), flops=self._flops)

    def _first_attempts(self) -> Iterator[Trial]:
        """Look for integers that are in range, and a mask that takes the recorded way."""
        roles = {leaf.role for leaf in self._question.leaves}
        bounds = list(integer_bounds(self._question)) if Role.INTEGER in roles else [2]
        masks = (Case.ORDINARY, *_FOR_MASKS) if Role.MASK in roles else (Case.ORDINARY,)
        for seed in range(_RETRIES if any(p.guards for p in self._question.sides) else 1):
            for mask in masks:
                yield from (Trial(Case.ORDINARY, mask=mask, bound=b, seed=seed) for b in bounds)

    def _attempts(self, trial: Trial) -> Iterator[Trial]:
        retries = _RETRIES // 2 if any(p.guards for p in self._question.sides) else 1
        return (replace(trial, seed=trial.seed + again) for again in range(retries))

    def _values(self, trial: Trial) -> list[torch.Tensor]:
        self._budget.spend(5 * sum(leaf.type.numel for leaf in self._question.leaves))
        return values_for(self._question, trial)

    def _try(self, trial: Trial) -> Different | None:
        question, given = self._question, self._values(trial)
        moderate = trial.magnitude <= 1e3 or trial.case is Case.NAMED
        settings = Settings(
            gradients=moderate
            and not (self._only_measure or self._lesser or question.about_checks),
            training=trial.case is Case.TRAINING,
        )
        try:
            old = self._sides.run(
                question.old, given, replace(settings, observer=self._watchers[0])
            )
        except Raised as raised:
            self._refusal = raised.op
            raise _Impossible from None
        if not self._passed and not _as_annotated(question, question.old, old.run):
            raise Refused(Reason.CANNOT_RUN)
        try:
            new = self._sides.run(
                question.new, given, replace(settings, observer=self._watchers[1])
            )
        except Raised as raised:
            if not self._interpreter.is_possible(question.old, old.run):
                raise _Impossible from None
            if not self._passed:  # As the model ran it, the fault may be with the trial.
                self._refusal = raised.op
                raise _Impossible from None
            return Different(Aspect.RAISES, trial.case, trial.magnitude)
        if question.about_checks:
            self._ways.append((trial, *([t.tolist() for t in o.results] for o in (old, new))))  # type: ignore[arg-type]
        elif found := self._compare(trial, given, settings, old, new):
            sides = zip(question.sides, (old.run, new.run))
            if not all(self._interpreter.is_possible(program, run) for program, run in sides):
                raise _Impossible
            if found.aspect not in (Aspect.GRADIENTS, Aspect.OVERFLOW, Aspect.CANCELLATION):
                return found
            self._lesser = self._lesser or found
        if old.run.random_state != new.run.random_state:
            return Different(Aspect.DRAWS)
        self._flops = self._flops if self._passed else (old.run.flops, new.run.flops)
        self._passed.append(trial)
        for at, outcomes in self._token_tests.items():
            result = torch.as_tensor(old.run.values[at])
            outcomes.update((bool(result.any()), bool(result.all())))
        has_nan = any(bool(t.isnan().any()) for t in old.results if t.is_floating_point())
        self._saw_numbers = self._saw_numbers or not has_nan
        if has_nan and not trial.positive and trial.case not in NOT_FINITE:
            return self._try(replace(trial, positive=True))  # NaN agrees with NaN for any reason.
        return None

    def _compare(
        self,
        trial: Trial,
        given: list[torch.Tensor],
        settings: Settings,
        old: Outcome,
        new: Outcome,
    ) -> Different | None:
        # Until one trial has passed, a plain difference is taken at its word.
        found = self._sides.disagreement(trial, given, settings, old, new, bool(self._passed))
        if found or self._only_measure or self._lesser or trial.case in _NOT_FOR_ACCURACY:
            return found
        # Where the dtypes differ, that is reported anyway. Is the rest as accurate without it?
        dtype = torch.float32 if self._precision else None
        worse = accuracy.less_accurate(self._question, self._interpreter, given, old.results, dtype)
        return Different(worse, trial.case, trial.magnitude) if worse else None

    def _matters(self, nudged: Program) -> bool:
        """Whether a side with another number in it gives another result in some trial."""
        original = next(p for p in self._question.sides if _is_nudged(p, nudged))
        for trial in self._passed:
            given = self._values(trial)
            try:
                settings = Settings(gradients=self._lesser is not None and not trial.on_kinks)
                a, b = (self._sides.run(p, given, settings) for p in (original, nudged))
            except Raised:
                return True
            before, after = ([*o.results, *o.written, *o.gradients] for o in (a, b))
            if not same_form(before, after) or not all(
                agreement.agree(x, y, self._sides.rtol) for x, y in zip(before, after)
            ):
                return True
        return False


def _is_nudged(original: Program, nudged: Program) -> bool:
    return original.results is nudged.results


def _as_annotated(question: Question, program: Program, run: Run) -> bool:
    """Whether each result has as many axes as the file says. If not, it is another program."""
    return all(
        value.dim() == len(node.shape)
        for node, value in zip(program.nodes, run.values[question.start :])
        if node.shape is not None and isinstance(value, torch.Tensor)
    )


def _other_way(ways: list[tuple[Trial, list[object], list[object]]]) -> Different | None:
    """Each old check needs a new one that goes as it does, unless it never goes another way."""
    if all(all(old) == all(new) and _are_flags(*old, *new) for _, old, new in ways):
        return None
    before, after = (list(zip(*(way[side] for way in ways))) for side in (1, 2))
    for column in before:
        if column not in after and not all(way is True for way in column):
            nearest = after[0] if after else [True] * len(ways)
            trial = next(way[0] for way, a, b in zip(ways, column, nearest) if a != b)
            return Different(Aspect.BRANCH, trial.case, trial.magnitude)
    return None


def _are_flags(*values: object) -> bool:
    return all(type(value) is bool for value in values)
