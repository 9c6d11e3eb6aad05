"""Runs a reference and another callable on the same trials, and says where they first disagree."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor

from ...capture.conditions.other_inputs import Inputs
from ...capture.pytorch import frames
from ...capture.request import Request
from ...errors import CaptureError
from ...graph.conditions import Condition
from ...graph.plan import Plan
from ...verify.live.closeness import Closeness, comparable, factor_between, rounding
from ...verify.live.disagreement import Cause, Compared, Key, Unequal, Values
from ...verify.live.imitated_rounding import noisy_runs, rounded_apart
from ...verify.live.locate import Pool, locate, operands_of, pool_tolerance
from ...verify.live.reference_trials import ReferenceTrials, weight_gain
from ...verify.live.returned import is_cache, paired
from ...verify.live.subject import CallRaised, Result, Setup, Subject, first_line_of
from ...verify.live.trace import Trace, Tracer
from ...verify.live.variations import variations
from ...verify.live.widening import HALVES
from . import misplaced
from .mismatch import Mismatch, PortAnswer
from .weight_map import ByConverter, ByName, Converter, Setups

__tracebackhide__ = True
#: On ordinary values, no rounding in float64 explains a difference of this share.
_PLAIN = 1e-2
#: By what share values differ after many steps in float32.
_FLOAT32_STEPS = 1e-5
#: Each side's tensor, if it has one.
_Pairs = dict[Key, tuple[Tensor | None, Tensor | None]]


@dataclass(frozen=True)
class _Trial:
    values: Values
    wide: bool
    condition: Condition | None = None
    #: The inputs and modes of the condition.
    base: Setup | None = None
    #: Whether only the inputs that were given with `requires_grad` have it.
    as_given: bool = False


class Equivalence:
    """Compares two callables. `tolerance` is as for `ReferenceTrials`."""

    def __init__(
        self,
        reference: Any,
        other: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        convert: Converter | None = None,
        backward: bool = False,
        tolerance: Mapping[str, float] | None = None,
    ) -> None:
        given = Inputs(Request(reference, inputs, kwargs))
        self._backward, self._rtol = backward, (tolerance or {}).get("rtol")
        self._sides = Subject(reference, given, "the reference"), Subject(other, given, "the other")
        self._given = Setup(self._sides[0].given, grad=backward or None)
        ours, theirs = (side.rehearse(self._fitted(side, self._given)) for side in self._sides)
        self._pairing = paired(ours.returned, theirs.returned)
        self._trials = ReferenceTrials(self._sides[0], tolerance)
        self._map: ByConverter | ByName
        if convert:
            self._map = ByConverter(*self._sides, convert)
        else:
            self._map = ByName(*self._sides, self._trials.lossy)
        # A lossy port runs in float64 only to locate a fault.
        self._widened = self._sides[0].widened | (HALVES if self._trials.lossy else set())
        self._passed = 0
        self._inputs_learn = backward and self._has_input_gradients()

    def _has_input_gradients(self) -> bool:
        """Return whether the reference can be differentiated by its float inputs."""
        inputs = self._trials.inputs(Values.OWN, self._given.inputs, False, Generator(), learn=True)
        seeds = {path: 0 for path in self._pairing.pairs if not is_cache(path)}
        with suppress(CallRaised):  # As where it calls `.numpy()` on one.
            setup = Setup(inputs, grad=True, backward=seeds)
            return any(t.requires_grad for t in inputs) and bool(self._sides[0].run(setup))
        return False

    def answer(self, plan: Plan | None = None, needs_gradients: bool = True) -> PortAnswer:
        mismatch = next(filter(None, map(self._attempt, self._all_trials(plan))), None)
        if mismatch is None:
            self._trials.require_results("Have both sides return what they compute.")
            if self._backward and needs_gradients:
                self._trials.require_gradients("a trainable weight or a float input")
        return PortAnswer(mismatch, self._passed, self._trials.not_wide, self._pairing.left_out)

    # Trials.

    def _all_trials(self, plan: Plan | None) -> Iterator[_Trial]:
        for values in self._trials:
            yield from self._both_ways(_Trial(values, self._trials.wide))
        for condition, base in variations(self._sides, plan) if plan else ():
            yield from self._both_ways(_Trial(Values.RANDOM, self._trials.wide, condition, base))
        # Code may take another path for its own dtype, or its own weights.
        yield _Trial(Values.OWN, wide=False)

    def _both_ways(self, trial: _Trial) -> Iterator[_Trial]:
        """Yield a trial, and an ordinary one again without gradients for its inputs.

        Those would hide a reentrant checkpoint, which trains nothing if its input needs none.
        """
        yield trial
        if self._inputs_learn and trial.values is Values.RANDOM:
            yield replace(trial, wide=self._trials.wide, as_given=True)

    def _setups(self, trial: _Trial) -> Setups:
        values, base = trial.values, trial.base or self._given
        generator = Generator().manual_seed(values.value)
        learn = self._inputs_learn and not trial.as_given
        inputs = self._trials.inputs(values, base.inputs, trial.wide, generator, learn)
        grad = self._given.grad if base.grad is None else base.grad
        widened = self._widened if trial.wide else ()
        base = replace(base, inputs=inputs, widened=widened, seed=values.value, grad=grad)
        drawing = None if values is Values.OWN else generator
        setups = self._map.setups(base, drawing, weight_gain(values))
        pairs = [pair for pair in self._pairing.pairs.items() if not is_cache(pair[0])]
        seeds = [{pair[side]: at for at, pair in enumerate(pairs)} for side in (0, 1)]
        ours, theirs = (
            replace(self._fitted(side, setup), backward=chosen if self._backward else {})
            for side, setup, chosen in zip(self._sides, setups, seeds)
        )
        return Setups(ours, theirs)

    def _fitted(self, side: Subject, setup: Setup) -> Setup:
        """Give a copy of the reference in another dtype its inputs in that dtype."""
        ours, own = ({w.dtype for w in each.weights.values()} for each in (self._sides[0], side))
        if setup.widened or len(own) != 1 or own == ours:
            return setup
        (dtype,) = own
        with torch.enable_grad():  # The copy of an input that requires grad has to require it too.
            inputs = [t.to(dtype) if t.dtype in ours else t for t in setup.inputs]
        return replace(setup, inputs=inputs)

    def _attempt(self, trial: _Trial) -> Mismatch | None:
        """Return None if the sides agree, and also if the reference refuses the trial's values.

        If the first trial in float64 raises, that is noted, and the rest run in the own dtypes.
        """
        is_first = trial == _Trial(Values.RANDOM, wide=True)
        ours = None
        try:
            setups = self._setups(trial)
            ours = self._sides[0].run(setups.reference)
            theirs = self._sides[1].run(setups.other)
        except (CallRaised, CaptureError) as error:
            said, line = first_line_of(error.__cause__), _line_of(error.__cause__)
            if is_first and error.__cause__:
                self._trials.not_wide = said
                return None
            if isinstance(error, CaptureError):
                raise
            return replace(self._mismatch(trial), raised=said, raised_at=line) if ours else None
        pairs = self._pairs(setups, ours, theirs)
        if unequal := self._unequal(trial, setups, pairs, ours.rounded or theirs.rounded):
            mismatch = replace(self._mismatch(trial, *unequal), drew=ours.drew or theirs.drew)
            del pairs, ours, theirs
            return self._located(trial, setups, mismatch)
        self._passed += self._trials.note_pass(_expected(pairs))
        return None

    # Comparing.

    def _pairs(self, setups: Setups, ours: Result, theirs: Result) -> _Pairs:
        """Return all that is compared. A cache's elements are sorted, since layouts may differ."""
        found: _Pairs = {}
        for path, counterpart in paired(ours.returned, theirs.returned).pairs.items():
            a, b = ours.returned[path], theirs.returned[counterpart]
            if is_cache(path) and not all(map(is_cache, ours.returned)):
                if a.numel() != b.numel():
                    continue
                a, b = (comparable(tensor).flatten().sort().values for tensor in (a, b))
            found[Compared.RESULT, path] = a, b
        for name in theirs.overwritten:  # Only the other's writes could surprise a caller.
            found[Compared.RESULT, name] = ours.inputs[name], theirs.inputs[name]
        if ours.gradients or theirs.gradients:
            for name, one, other in self._map.gradients(setups, ours, theirs):
                found[Compared.GRADIENT, name] = one, other
        for name in ours.input_gradients | theirs.input_gradients:
            both = ours.input_gradients.get(name), theirs.input_gradients.get(name)
            found[Compared.GRADIENT, name] = both
        for name, one, other in self._map.updates(setups, ours, theirs):
            found[Compared.UPDATE, name] = one, other
        return {key: pair for key, pair in found.items() if pair[0] is not pair[1]}

    def _unequal(
        self, trial: _Trial, setups: Setups, pairs: _Pairs, rounded: bool
    ) -> list[Unequal]:
        """Return the pairs that differ by more than reruns with imitated rounding move them."""
        closeness = self._trials.closeness(trial.wide, rounded)
        floors = closeness.floors(_expected(pairs))
        compared = {key: _compare(key, pairs[key], closeness, floors[key[0]]) for key in pairs}
        found = {key: unequal for key, unequal in compared.items() if unequal}
        is_plain = not trial.wide or any(one.amount >= _PLAIN for one in found.values())
        if not found or self._trials.lossy or (is_plain and not self._passed):
            return list(found.values())
        runs = noisy_runs(self._sides, setups, self._rounded_apart)
        noisy = [self._pairs(setups, *both) for both in runs]
        # In its own dtype, how much the other side rounds is among what is compared.
        sides = (0, 1) if trial.wide else (0,)
        slack = {key: floors[key[0]] + _moved(key, pairs, noisy, sides) for key in found}
        return [found[key] for key in found if _compare(key, pairs[key], closeness, slack[key])]

    @cached_property
    def _rounded_apart(self) -> list[Tensor]:
        return rounded_apart(self._sides, self._map.unpaired)

    # Explaining.

    def _mismatch(self, trial: _Trial, *unequal: Unequal) -> Mismatch:
        ours, theirs = (side.tensors for side in self._sides)
        buffers = [
            name
            for name in ours.keys() & theirs.keys() - self._sides[0].weights.keys()
            if isinstance(self._map, ByName) and id(theirs[name]) in self._sides[1].read
            if ours[name].shape == theirs[name].shape
            if not torch.equal(*(comparable(side[name]).double() for side in (ours, theirs)))
        ]
        return Mismatch(
            trial.values,
            trial.wide,
            unequal,
            condition=trial.condition,
            passed_before=self._passed > 0,
            unpaired=tuple(dict.fromkeys(self._map.unpaired)),
            buffers=tuple(sorted(buffers)),
            narrower=self._narrower(),
            tolerance=self._rtol,
        )

    def _narrower(self) -> str:
        """Return a dtype of the other's weights that is narrower than all of the reference's."""
        least = min((dtype.itemsize for dtype in self._sides[0].dtypes), default=0)
        found = [str(d) for d in self._sides[1].dtypes if d.itemsize < least]
        return "" if self._trials.lossy else min(found, default="")

    def _located(self, trial: _Trial, setups: Setups, mismatch: Mismatch) -> Mismatch:
        """Rerun both sides with tracing, and add where each leaves the other's values.

        With `tolerance=`, that run is in float64, with half precision widened too.
        """
        if mismatch.narrower and not trial.wide:
            return mismatch
        try:
            if self._trials.lossy:
                setups = self._setups(trial := replace(trial, wide=True))
            ours, theirs = (side.run(setup, Tracer()) for side, setup in zip(self._sides, setups))
        except (CallRaised, CaptureError):
            return mismatch
        if self._trials.lossy:
            pairs = self._pairs(setups, ours, theirs)
            close = Closeness(_FLOAT32_STEPS, of_largest=True)
            if not any(_compare(*item, close, 1e-12) for item in pairs.items()):
                return replace(mismatch, only_rounding=True)
        return self._with_places(mismatch, trial, setups, ours, theirs)

    def _with_places(
        self, mismatch: Mismatch, trial: _Trial, setups: Setups, ours: Result, theirs: Result
    ) -> Mismatch:
        """Add the first operations at which two traced runs diverge, and misplaced weights."""
        assert ours.trace and theirs.trace
        worst = mismatch.unequal[0]
        rounded = bool(self._rounded_apart) or ours.rounded or theirs.rounded
        tolerance = pool_tolerance(rounded, worst.amount) if trial.wide else _FLOAT32_STEPS
        wrong = [one.name for one in mismatch.unequal if one.what is Compared.RESULT]
        paths = paired(ours.returned, theirs.returned).pairs
        ends = _ends(ours.trace, worst.what, wrong)
        reference = locate(ours.trace, Pool([theirs.trace], tolerance), ends)
        pool = Pool([ours.trace], tolerance)
        awaited = operands_of(ours.trace, reference, tolerance) if reference else None
        ends = _ends(theirs.trace, worst.what, [paths.get(path, path) for path in wrong])
        other = locate(theirs.trace, pool, ends, awaited=awaited)
        if worst.what is not Compared.RESULT:  # There the ends are not only the wrong ones.
            reference, other = (p if p and p.new_values else None for p in (reference, other))
        mismatch = replace(mismatch, reference=reference, other=other)
        if isinstance(self._map, ByConverter) and reference and other and other.new_values:
            return misplaced.search(self._map, setups, theirs.trace, pool, mismatch)
        return mismatch


def _compare(
    key: Key, pair: tuple[Tensor | None, Tensor | None], closeness: Closeness, slack: float
) -> Unequal | None:
    """Return how a pair differs, if it does.

    A gradient or an update that one side lacks counts as zeros. Where the reference has NaN, any
    value will do.
    """
    present = next(tensor for tensor in pair if tensor is not None)
    a, b = (torch.zeros_like(present) if tensor is None else tensor for tensor in pair)
    x, y = comparable(a), comparable(b)
    if x.shape != y.shape:
        return Unequal(*key, Cause.OTHER_SHAPE, shapes=(tuple(x.shape), tuple(y.shape)))
    if key[0] is Compared.UPDATE and a.is_floating_point():
        slack += 4 * torch.finfo(a.dtype).eps  # It is the difference of two weights.
    if x.is_floating_point() and bool((undefined := x.isnan()).any()):
        x, y = x[~undefined], y[~undefined]
    if (amount := closeness.gap(x, y, slack)) is None:
        return None
    if pair[0] is None or pair[1] is None:
        return Unequal(*key, Cause.EXTRA if pair[0] is None else Cause.MISSING, amount)
    if (factor := factor_between(x, y)) is not None:
        return Unequal(*key, Cause.SCALED, amount, factor)
    return Unequal(*key, Cause.OTHER_VALUES, amount)


def _moved(key: Key, clean: _Pairs, noisy: list[_Pairs], sides: Sequence[int]) -> float:
    """Return how far imitated rounding moves a pair's tensors on these sides, in all."""
    total = 0.0
    for side in sides:
        if (tensor := clean[key][side]) is not None:
            again = (run[key][side] for run in noisy if key in run)
            total += rounding(tensor, [each for each in again if each is not None])
    return total


def _expected(pairs: _Pairs) -> dict[Key, Tensor]:
    return {key: ours for key, (ours, _) in pairs.items() if ours is not None}


def _ends(trace: Trace, what: Compared, results: list[str]) -> list[int]:
    if what is Compared.RESULT:
        return [step for path in results for step in trace.results.get(path, ())]
    ends = trace.gradients if what is Compared.GRADIENT else trace.updated
    return [step for steps in ends.values() for step in steps]


def _line_of(error: BaseException | None) -> tuple[str, int] | None:
    lines = traceback.extract_tb(error and error.__traceback__)  # type: ignore[arg-type]
    own = [(line.filename, line.lineno or 0) for line in lines if frames.is_users(line.filename)]
    return own[-1] if own else None
