"""Runs a reference here and its sharded copy on ranks, and says where they first disagree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor, nn

from ...capture.conditions.other_inputs import Inputs
from ...capture.request import Request
from ...errors import CaptureError
from ...verify.live.closeness import rounding
from ...verify.live.disagreement import Cause, Compared, Key, Unequal, Values
from ...verify.live.imitated_rounding import is_rounded_table, noisy_runs
from ...verify.live.locate import Pool, locate, pool_tolerance
from ...verify.live.places import Place
from ...verify.live.random_values import copies_by_id, fill_weights, is_plain
from ...verify.live.reference_trials import ReferenceTrials, weight_gain
from ...verify.live.returned import is_cache
from ...verify.live.subject import CallRaised, Result, Setup, Subject
from ...verify.live.trace import Step, Trace, Tracer, fingerprint
from ...verify.live.widening import HALVES
from .joined_trace import joined
from .launch import run_ranks
from .rank_findings import Breakdown, Broken, Conflict, RankAnswer, RankError, RankMismatch
from .rank_run import End, Job, RankResult
from .shards import Origins, Piece, TensorOnRanks, flat, unrounded

__tracebackhide__ = True


@dataclass(frozen=True)
class _Runs:
    """The reference's run of one trial, the ranks', and what there is to compare."""

    setup: Setup
    reference: Result
    ranks: list[RankResult]
    comparisons: dict[Key, TensorOnRanks]

    @property
    def expected(self) -> dict[Key, Tensor]:
        return {key: each.expected for key, each in self.comparisons.items()}


class ShardingCheck:
    """Compares a model with `parallelize(model)` on `world_size` CPU ranks.

    `tolerance` is as for `ReferenceTrials`.
    """

    def __init__(
        self,
        model: Any,
        parallelize: Callable[[Any], Any],
        inputs: Any,
        world_size: int,
        kwargs: Mapping[str, Any] | None = None,
        backward: bool = False,
        tolerance: Mapping[str, float] | None = None,
    ) -> None:
        if not callable(parallelize) or isinstance(parallelize, nn.Module):
            raise CaptureError(
                "`parallelize` must be a function that takes a rank's copy of the model and shards "
                f"it, not a {type(parallelize).__name__}."
            )
        self._parallelize, self._world_size, self._backward = parallelize, world_size, backward
        given = Inputs(Request(model, inputs, kwargs))
        self._subject = subject = Subject(model, given, "the model")
        self._trials = ReferenceTrials(subject, tolerance)
        results = _results(subject.rehearse(Setup(subject.given, grad=backward or None)))
        self._seeds = {path: at for at, path in enumerate(results) if backward}
        if not all(tensor.is_cpu for tensor in (*subject.tensors.values(), *subject.given)):
            raise CaptureError("ranks run on the CPU. Move the model and its inputs there.")
        if special := [name for name, each in subject.weights.items() if not is_plain(each)]:
            raise CaptureError(
                f"the model's {special[0]} is no plain tensor. Pass the model as it is on one "
                "device, and shard it in `parallelize`."
            )

    def answer(self) -> RankAnswer:
        found = next(filter(None, map(self._attempt, self._trials)), None)
        if found is None:
            self._trials.require_results("Have it return what it computes.")
            if self._backward:
                self._trials.require_gradients("a trainable weight")
        return RankAnswer(found, "" if found and found.breakdown else self._trials.not_wide)

    def _attempt(self, values: Values) -> RankMismatch | None:
        """Return None if a trial passes, and also if the reference refuses small or large values.

        If float64 may be what stops the first trial, that is noted, and the rest run without it.
        """
        trials, wide = self._trials, self._trials.wide
        is_first = wide and values is Values.RANDOM
        try:
            runs = self._run(values, self._subject.widened if wide else set())
        except CallRaised as raised:
            error = raised.__cause__
            said = f"{type(error).__name__}: {error}"
            if is_first:
                trials.not_wide = said
            elif values is Values.RANDOM:
                raise CaptureError(f"on random weights, the model raised {said}") from error
            return None
        except Broken as broken:
            if is_first and (obstacle := _obstacle(broken.breakdown)):
                trials.not_wide = obstacle
                return None
            return RankMismatch(values, wide, breakdown=broken.breakdown)
        if not (wrong := self._wrong(runs)):
            trials.note_pass(runs.expected)
            return None
        least = min((dtype.itemsize for dtype in self._subject.dtypes), default=4)
        narrow = [str(d) for rank in runs.ranks for d in rank.narrow if d.itemsize < least]
        narrower = "" if trials.lossy else min(narrow, default="")
        drew = runs.reference.drew or max(rank.drew for rank in runs.ranks)
        found = RankMismatch(values, wide, wrong, drew=drew, narrower=narrower)
        with suppress(Broken, CallRaised):
            return self._located(found)
        return found

    # Running.

    def _setup(self, values: Values, widened: set[torch.dtype]) -> Setup:
        """Return a trial's weights and inputs. Narrow ones are the wide ones, rounded."""
        subject, generator = self._subject, Generator().manual_seed(values.value)
        held = copies_by_id(subject.tensors.values(), bool(widened))
        fill_weights(held, subject.weights.values(), generator, weight_gain(values))
        inputs = self._trials.inputs(values, subject.given, bool(widened), generator, learn=False)
        grad = self._backward or None
        return Setup(inputs, held, widened, values.value, grad=grad, backward=self._seeds)

    def _run(
        self, values: Values, widened: set[torch.dtype], traced: Compared | None = None
    ) -> _Runs:
        """Run the reference and the ranks, and pair what they give.

        If the weights are not in float64, the ranks are started again on weights that are, only to
        learn which elements each rank holds. `traced` is what the runs are traced for.
        """
        setup = self._setup(values, widened)
        if traced is Compared.RESULT:  # A right gradient would make a wrong tensor look healed.
            setup = replace(setup, backward={})
        reference = self._subject.run(setup, Tracer() if traced else None)
        ranks = self._on_ranks(setup, reference, traced=bool(traced))
        comparisons = list(_of_results(reference, ranks))
        held = [each for rank in ranks for each in rank.held]
        trained = any(end.values is not None for each in held for end in each.ends.values())
        if trained or reference.gradients or reference.updated:
            exact, exact_ranks = setup, ranks
            if not widened or any(each.values.dtype in HALVES for each in held):
                exact = self._setup(values, self._subject.widened | HALVES)
                exact_ranks = self._on_ranks(exact, reference, only_weights=True)
            weights = {name: exact.values[id(w)] for name, w in self._subject.weights.items()}
            comparisons += _of_weights(reference, ranks, weights, exact_ranks)
        return _Runs(setup, reference, ranks, {(c.what, c.name): c for c in comparisons})

    def _on_ranks(self, setup: Setup, reference: Result, **how: bool) -> list[RankResult]:
        subject, model = self._subject, self._subject.call
        given = [t.detach().clone().requires_grad_(t.requires_grad) for t in setup.inputs]
        with subject.set_up(setup):
            request = subject.inputs.call(Request(model), given)
            job = Job(
                model,
                self._parallelize,
                tuple(request.inputs),
                request.kwargs or {},
                {name: t for name, t in zip(subject.input_labels, given) if t.requires_grad},
                {path: tensor.to("meta") for path, tensor in reference.returned.items()},
                replace(setup, inputs=(), values={}, grad=torch.is_grad_enabled()),
                **how,
            )
            return run_ranks(job, self._world_size)

    # Comparing.

    def _wrong(self, runs: _Runs) -> tuple[Unequal, ...]:
        """Return the tensors that differ by more than rounding explains."""
        if misshapen := tuple(_misshapen(runs.reference, runs.ranks)):
            return misshapen
        wide = bool(runs.setup.widened)
        rounded = runs.reference.rounded or any(rank.rounded for rank in runs.ranks)
        closeness = self._trials.closeness(wide, rounded)
        floors = closeness.floors(runs.expected)
        suspects = [c for c in runs.comparisons.values() if c.wrong(closeness, floors[c.what])]
        noisy = []
        if suspects and (wide or not self._trials.lossy):
            reruns = noisy_runs([self._subject], [runs.setup], self._tables())
            noisy = [_expected(result) for (result,) in reruns]
        found = []
        for each in suspects:
            again = [run[key] for run in noisy if (key := (each.what, each.name)) in run]
            found.append(each.wrong(closeness, floors[each.what] + rounding(each.expected, again)))
        return tuple(filter(None, found))

    def _tables(self) -> list[Tensor]:
        """Return the rounded constants, such as a rotary table that ranks may compute anew."""
        tensors, weights = self._subject.tensors, self._subject.weights
        return [t for name, t in tensors.items() if name not in weights and is_rounded_table(t)]

    # Explaining.

    def _located(self, found: RankMismatch) -> RankMismatch:
        """Run again in float64 with tracing, and add each side's first operation that differs."""
        first, lossy = found.unequal[0], self._trials.lossy or bool(found.narrower)
        if first.in_form:
            return found
        widened = self._subject.widened | (HALVES if lossy else set())
        runs = self._run(found.values, widened, first.what)
        if not (wrong := [each for each in self._wrong(runs) if each.what is first.what]):
            return replace(found, only_rounding=lossy and not self._wrong(runs))
        return self._with_places(found, runs, wrong)

    def _with_places(self, found: RankMismatch, runs: _Runs, wrong: list[Unequal]) -> RankMismatch:
        """Add the first operations at which the `runs` diverge on the way to `wrong` tensors."""
        first, ours = found.unequal[0], runs.reference.trace
        assert ours is not None
        theirs, positions = joined([rank.trace for rank in runs.ranks if rank.trace])
        ends = [positions[step] for step in _last_steps(runs, wrong) if step in positions]
        tolerance = pool_tolerance(bool(self._tables()) or runs.reference.rounded, wrong[0].amount)
        given = _given([*runs.setup.values.values(), *runs.setup.inputs], ours.level)
        parting = locate(theirs, Pool([ours, given], tolerance), ends)
        if first.what is not Compared.RESULT:
            # A rank's own loss is not the reference's, and is not why a reduction is missing.
            unreduced = first.cause in (Cause.PARTIAL_SUM, Cause.NOT_AVERAGED)
            tells = parting and parting.new_values and (parting.first.backward or not unreduced)
            return replace(found, other=parting if tells else None)
        ends = [at for each in wrong for at in ours.results.get(each.name, ())]
        in_reference = locate(ours, Pool([theirs], tolerance), ends)
        if in_reference and not in_reference.new_values:  # The ranks compute all that it does.
            in_reference = None
        return replace(found, other=parting, reference=in_reference)


def _last_steps(runs: _Runs, wrong: list[Unequal]) -> Iterator[tuple[int, int]]:
    """Yield the rank and the step of its trace that gave each piece of the `wrong` tensors."""
    for each in wrong:
        for piece in runs.comparisons[each.what, each.name].pieces:
            if piece.rank in each.ranks:
                yield from ((piece.rank, at) for at in piece.steps)


def _obstacle(breakdown: Breakdown) -> str:
    """Return what went wrong, if float64 may be to blame for it."""
    if isinstance(breakdown, Conflict) and len({call.dtype for call in breakdown.calls}) > 1:
        return f"the ranks give {breakdown.calls[0].kind} tensors of different dtypes"
    return breakdown.error if isinstance(breakdown, RankError) else ""


def _given(tensors: Sequence[Tensor], level: int) -> Trace:
    """Return a trace that has these tensors' values. Ranks copy and gather their weights."""
    nowhere = Place("", "", "", ())
    return Trace([Step(nowhere, (), (), fingerprint(tensor, level)) for tensor in tensors], level)


def _results(reference: Result) -> dict[str, Tensor]:
    """Return those to compare. Each rank may keep its own part of a cache."""
    kept = {path: tensor for path, tensor in reference.returned.items() if not is_cache(path)}
    return kept or reference.returned


def _expected(reference: Result) -> dict[Key, Tensor]:
    """Return all of the reference's tensors that are compared, flat."""
    gradients = reference.gradients | reference.input_gradients
    kinds = zip(Compared, (_results(reference), gradients, reference.updates))
    return {(what, name): flat(t) for what, tensors in kinds for name, t in tensors.items()}


def _misshapen(reference: Result, ranks: list[RankResult]) -> Iterator[Unequal]:
    for path, expected in _results(reference).items():
        results = (rank.whole.get((Compared.RESULT, path), End()).values for rank in ranks)
        shapes = [None if result is None else result.shape for result in results]
        odd = [shape for shape in shapes if shape != expected.shape]
        alike = tuple(at for at, shape in enumerate(shapes) if odd and shape == odd[0])
        if odd and odd[0] is None:
            yield Unequal(Compared.RESULT, path, Cause.MISSING, ranks=alike)
        elif odd:
            both = (tuple(expected.shape), tuple(odd[0] or ()))
            yield Unequal(Compared.RESULT, path, Cause.OTHER_SHAPE, ranks=alike, shapes=both)


def _of_results(reference: Result, ranks: list[RankResult]) -> Iterator[TensorOnRanks]:
    """Yield the comparisons of what each rank has to have whole: results, and inputs' gradients."""
    wanted = {Compared.RESULT: _results(reference), Compared.GRADIENT: reference.input_gradients}
    for what, tensors in wanted.items():
        for name, tensor in tensors.items():
            index, pieces = torch.arange(len(flat(tensor))), []
            for rank, result in enumerate(ranks):
                values, steps = result.whole.get((what, name), End())
                pieces.append(Piece(rank, index, None if values is None else flat(values), steps))
            yield TensorOnRanks(what, name, flat(tensor), pieces)


def _of_weights(
    reference: Result,
    ranks: list[RankResult],
    weights: Mapping[str, Tensor],
    exact_ranks: list[RankResult],
) -> Iterator[TensorOnRanks]:
    """Yield a comparison for each weight's gradient and update.

    A rank's elements are identified by their values in `exact_ranks`, which sharded `weights`.
    """
    origins, expected = Origins(weights), _expected(reference)
    pieces: dict[Key, list[Piece]] = defaultdict(list)
    for rank, (result, layout) in enumerate(zip(ranks, exact_ranks)):
        exact = [each.values for each in layout.held]
        for held in result.held:
            values = held.values if layout is result else unrounded(held.values, exact)
            for name, in_held, in_weight in origins.of(values):
                for what, (tensor, steps) in held.ends.items():
                    part = None if tensor is None else flat(tensor)[in_held]
                    pieces[what, name].append(Piece(rank, in_weight, part, steps, held.used))
    for what in (Compared.GRADIENT, Compared.UPDATE):
        for name, weight in weights.items():
            key = what, name
            if key in expected or any(piece.values is not None for piece in pieces[key]):
                wanted = expected.get(key, torch.zeros_like(flat(weight)))
                yield TensorOnRanks(what, name, wanted, pieces[key], origins.ambiguous(name))
