"""Answers a question by running both of its sides on hostile trials, in float64."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..capture.pytorch import private
from ..graph import ops
from ..graph.facts import facts
from ..graph.types import tensors_in
from . import accuracy, agreement, blind_spots
from . import budget as limits
from .agreement import as_tensors, same_form
from .answer import Answer, Aspect, Case, Different, Reason, Same, Unknown
from .axes import shrunk
from .budget import Budget, Refused
from .interpreter import Interpreter, Raised, Run, Settings
from .question import Program, Question, Role
from .sizing import Sizer
from .steps import breaks_ties, token_tests
from .trials import Trial, integer_bounds, trials_for, values_for

#: A question whose tensors hold more elements than this is shortened where it can be.
_SMALL = 100_000
_NOISY_RUNS = 2
#: On ordinary values, no rounding explains a difference of this share.
_PLAIN = 1e-3
_RETRIES = 6
_FOR_MASKS = (Case.FULL_MASK, Case.LEFT_PADDING, Case.HOLES, Case.EMPTY_ROW)


class Evaluator:
    """Answers the questions of one comparison, within one budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._sizer = budget, Sizer()

    def answer(self, question: Question, only_measure: bool = False) -> Answer:
        """With `only_measure`, say how far the values are apart on ordinary ones, and no more."""
        self._budget.next_question()
        small = question if _elements(question) <= _SMALL else shrunk(question, 5)
        try:
            with _undisturbed():
                found = self._examine(small, only_measure)
                if small.key == question.key or not isinstance(found, Same):
                    return found
                # What holds at two lengths is no accident of one.
                again = self._examine(shrunk(question, 3), True)
                return replace(found, shrunk=True) if isinstance(again, Same) else again
        except Refused as refusal:
            return refusal.answer

    def _examine(self, question: Question, only_measure: bool) -> Answer:
        if sum(leaf.type.numel for leaf in question.leaves) > limits.ELEMENTS // 2:
            raise Refused(Reason.TOO_LARGE)
        interpreter = Interpreter(question, self._budget, self._sizer)
        return _Examination(question, interpreter, self._budget).answer(only_measure)


def _elements(question: Question) -> int:
    types = [leaf.type for leaf in question.leaves]
    return sum(
        t.numel for t in (*types, *(t for n in question.nodes() for t in tensors_in(n.type)))
    )


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep the caller's modes out of the trials, and the trials out of the caller's state."""
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(private.no_torch_function())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@dataclass
class _Outcome:
    """What one side did in one trial."""

    run: Run
    results: list[torch.Tensor]
    #: The leaves that outlive the call, as it left them.
    written: list[torch.Tensor]
    gradients: list[torch.Tensor]
    #: The weights that get no gradient, which is not the same as one of zeros.
    unreached: list[int]


class _Impossible(Exception):
    """The model could not meet these values here."""


class _Examination:
    def __init__(self, question: Question, interpreter: Interpreter, budget: Budget) -> None:
        self._question, self._interpreter, self._budget = question, interpreter, budget
        wide = any(leaf.type.dtype == "float64" for leaf in question.leaves)
        self._rtol = agreement.RTOL_OF_FLOAT64 if wide else agreement.RTOL
        self._watchers = [blind_spots.Comparisons(program) for program in question.sides]
        self._precision = accuracy.precision_change(question)
        self._writes = any(map(ops.written, question.nodes()))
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
        if self._precision:
            return Different(self._precision)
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
            old = self._outcome(question.old, given, replace(settings, observer=self._watchers[0]))
        except Raised as raised:
            self._refusal = raised.op
            raise _Impossible from None
        if not self._passed and not _as_annotated(question, question.old, old.run):
            raise Refused(Reason.CANNOT_RUN)
        try:
            new = self._outcome(question.new, given, replace(settings, observer=self._watchers[1]))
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
        if has_nan and not trial.positive and trial.case not in _NOT_FINITE:
            return self._try(replace(trial, positive=True))  # NaN agrees with NaN for any reason.
        return None

    def _outcome(
        self, program: Program, given: Sequence[torch.Tensor], settings: Settings
    ) -> _Outcome:
        leaves = self._question.leaves
        given = [
            value.detach().requires_grad_() if settings.gradients and leaf.learns else value
            for value, leaf in zip(given, leaves)
        ]
        run = self._interpreter.run(program, given, settings)
        results = as_tensors(run.results)
        written = [value for value, leaf in zip(run.values, leaves) if leaf.held and self._writes]
        learning = [at for at, value in enumerate(given) if value.requires_grad]
        # What is written to a buffer carries its gradient into the next call.
        found = _gradients([*results, *written], [given[at] for at in learning])
        pairs = list(zip(learning, found))
        gradients = [torch.zeros_like(given[at]) if g is None else g for at, g in pairs]
        if any(t.layout is not torch.strided for t in (*results, *gradients)):
            raise Refused(Reason.NOT_PURE, "sparse")
        unreached = [at for at, g in pairs if g is None and leaves[at].role is Role.WEIGHT]
        results, written = ([t.detach() for t in part] for part in (results, written))
        return _Outcome(run, results, written, gradients, unreached)

    def _compare(
        self,
        trial: Trial,
        given: list[torch.Tensor],
        settings: Settings,
        old: _Outcome,
        new: _Outcome,
    ) -> Different | None:
        if not same_form(old.results, new.results) or not same_form(old.written, new.written):
            return Different(Aspect.SHAPES, trial.case, trial.magnitude)
        if self._question.about_strides and _strides(old.results) != _strides(new.results):
            return Different(Aspect.STRIDES)
        noisy: list[list[_Outcome]] = []
        for aspect, field in (
            (Aspect.VALUES, "results"),
            (Aspect.WRITES, "written"),
            (Aspect.GRADIENTS, "gradients"),
        ):
            before, after = getattr(old, field), getattr(new, field)
            for at, (a, b) in enumerate(zip(before, after)):
                floor = 0.0
                if aspect is Aspect.GRADIENTS:
                    if trial.case in _NOT_FINITE:
                        continue
                    # Where the old gradient is no number any will do, and on a kink any number.
                    b = torch.where(~a.isfinite() | (trial.on_kinks & b.isfinite()), a, b)
                if agreement.agree(a, b, self._rtol):
                    continue
                if aspect is Aspect.GRADIENTS:
                    floor = 100 * self._rtol * _gradient_scale(a, given, old)
                    if agreement.agree(a, b, self._rtol, floor):
                        continue
                amount = agreement.distance([a], [b])
                if self._passed or amount < _PLAIN or aspect is Aspect.GRADIENTS:
                    noisy = noisy or [self._noisy(p, given, settings) for p in self._question.sides]
                    slack = sum(
                        agreement.slack_from(clean, [getattr(run, field)[at] for run in runs])
                        for clean, runs in zip((a, after[at]), noisy)
                    )
                    if trial.case is Case.ZEROS and not any(
                        map(breaks_ties, self._question.nodes())
                    ):
                        # These values are exact, so what noise does at a step excuses nothing.
                        slack = torch.as_tensor(slack).clamp(max=1e-6) * a.is_floating_point()
                    if agreement.agree(a, b, self._rtol, slack + floor):
                        continue
                return Different(aspect, trial.case, trial.magnitude, amount)
        if old.unreached != new.unreached:
            return Different(Aspect.GRADIENTS, trial.case, trial.magnitude)
        if self._only_measure or self._lesser or trial.case in _NOT_FOR_ACCURACY:
            return None
        # Where the dtypes differ, that is reported anyway. Is the rest as accurate without it?
        dtype = torch.float32 if self._precision else None
        worse = accuracy.less_accurate(self._question, self._interpreter, given, old.results, dtype)
        return Different(worse, trial.case, trial.magnitude) if worse else None

    def _noisy(
        self, program: Program, given: list[torch.Tensor], settings: Settings
    ) -> list[_Outcome]:
        found = []
        for seed in range(_NOISY_RUNS):
            noise = max(self._rtol / 1e4, 4e-16)
            try:
                found.append(
                    self._outcome(program, given, replace(settings, noise=noise, seed=seed))
                )
            except Raised:
                continue
        return found

    def _matters(self, nudged: Program) -> bool:
        """Whether a side with another number in it gives another result in some trial."""
        original = next(p for p in self._question.sides if _is_nudged(p, nudged))
        for trial in self._passed:
            given = self._values(trial)
            try:
                settings = Settings(gradients=self._lesser is not None and not trial.on_kinks)
                a, b = (self._outcome(p, given, settings) for p in (original, nudged))
            except Raised:
                return True
            before, after = ([*o.results, *o.written, *o.gradients] for o in (a, b))
            if not same_form(before, after) or not all(
                agreement.agree(x, y, self._rtol) for x, y in zip(before, after)
            ):
                return True
        return False


_NOT_FINITE = (Case.NOT_FINITE, Case.MASKED_OUT)
_NOT_FOR_ACCURACY = (*_NOT_FINITE, Case.NAMED, Case.STRIDED, Case.TRAINING)


def _strides(results: list[torch.Tensor]) -> list[list[int]]:
    return [[step for step, size in zip(t.stride(), t.shape) if size > 1] for t in results]


def _is_nudged(original: Program, nudged: Program) -> bool:
    return original.results is nudged.results


def _as_annotated(question: Question, program: Program, run: Run) -> bool:
    """Whether each result has as many axes as the file says. If not, it is another program."""
    return all(
        value.dim() == len(node.shape)
        for node, value in zip(program.nodes, run.values[question.start :])
        if node.shape is not None and isinstance(value, torch.Tensor)
    )


def _gradients(
    results: list[torch.Tensor], learning: list[torch.Tensor]
) -> list[torch.Tensor | None]:
    generator = torch.Generator().manual_seed(1)
    pairs = [
        (
            result,
            torch.randn(result.shape, generator=generator, dtype=torch.float32).to(result.dtype),
        )
        for result in results
        if learning and result.is_floating_point()
    ]
    pairs = [pair for pair in pairs if pair[0].requires_grad]
    if not pairs:
        return [None] * len(learning)
    outputs, seeds = zip(*pairs)
    try:
        return list(torch.autograd.grad(outputs, learning, seeds, allow_unused=True))
    except (RuntimeError, NotImplementedError):  # Such a side has no gradient to offer.
        return [torch.full_like(leaf, torch.nan) for leaf in learning]


def _gradient_scale(gradient: torch.Tensor, given: list[torch.Tensor], old: _Outcome) -> float:
    """A gradient that is zero in theory is rounding noise, on the scale of results over leaves."""

    def largest(tensors: Sequence[torch.Tensor]) -> float:
        sizes = [
            t.abs().nan_to_num(0.0, 0.0) for t in tensors if t.numel() and t.is_floating_point()
        ]
        return max((float(torch.where(s < 1e30, s, 0.0).max()) for s in sizes), default=0.0)

    return max(largest([gradient]), 1e-3 * largest(old.results) / (largest(given) or 1.0))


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
