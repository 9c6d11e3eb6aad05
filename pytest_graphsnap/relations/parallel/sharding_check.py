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
from ...verify.computation import off_by
from ...verify.live.closeness import BELOW_FLOAT32, Closeness, largest, rounding
from ...verify.live.locate import Pool, locate
from ...verify.live.places import Place
from ...verify.live.random_values import (
    has_structure,
    is_plain,
    random_weight,
    redrawn,
    stand_ins,
)
from ...verify.live.returned import is_cache
from ...verify.live.subject import Raised, Result, Setup, Subject
from ...verify.live.trace import Step, Trace, Tracer, fingerprint
from ...verify.live.widening import is_narrow, was_rounded, wide_dtype
from ..port.equivalence import GAINS
from ..port.mismatch import Compared, Values
from .joined_trace import joined
from .launch import run_ranks
from .rank_findings import (
    Breakdown,
    Broken,
    Cause,
    Conflict,
    RankAnswer,
    RankError,
    RankMismatch,
    Wrong,
)
from .rank_run import Job, RankResult
from .shards import Comparison, Origins, Piece, flat, unrounded

__tracebackhide__ = True
_TRIALS = (Values.RANDOM, Values.SMALL, Values.LARGE)
_HALVES = {torch.bfloat16, torch.float16}
_NOISY_RUNS = 2
#: One of the reference's tensors: what it is, and its name.
_Key = tuple[Compared, str]


@dataclass(frozen=True)
class _Runs:
    """The reference's run of one trial, the ranks', and what there is to compare."""

    setup: Setup
    reference: Result
    ranks: list[RankResult]
    comparisons: dict[_Key, Comparison]


class ShardingCheck:
    """Compares a model with `parallelize(model)` on `world_size` CPU ranks.

    `tolerance` has the keys "rtol" and "atol", or is None if the ranks have to be exact.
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
        self._parallelize, self._world_size = parallelize, world_size
        self._backward, self._tolerance = backward, tolerance
        self._inputs = Inputs(Request(model, inputs, kwargs))
        self._subject = subject = Subject(model, self._inputs, "the model")
        given = [each.tensor for each in self._inputs.tensors]
        results = _results(subject.rehearse(Setup(given, grad=backward or None)))
        self._seeds = {path: at for at, path in enumerate(results) if backward}
        if not all(tensor.is_cpu for tensor in (*subject.tensors.values(), *given)):
            raise CaptureError("ranks run on the CPU. Move the model and its inputs there.")
        if special := [name for name, each in subject.weights.items() if not is_plain(each)]:
            raise CaptureError(
                f"the model's {special[0]} is no plain tensor. Pass the model as it is on one "
                "device, and shard it in `parallelize`."
            )
        floats = [t for t in (*subject.weights.values(), *given) if t.is_floating_point()]
        self._dtypes = {tensor.dtype for tensor in floats}
        self._widened = {torch.float32, torch.complex64, *filter(is_narrow, self._dtypes)}
        self._seen: set[Compared] = set()

    def answer(self) -> RankAnswer:
        found, wide, not_wide = None, self._tolerance is None, ""
        if wide:
            try:
                found = self._attempt(Values.RANDOM, wide)
                not_wide = _obstacle(found.breakdown) if found else ""
            except Raised as raised:
                not_wide = _error_text(raised)
        if not wide or not_wide:
            try:
                found = self._attempt(Values.RANDOM, wide := False)
            except Raised as raised:
                said = f"on random weights, the model raised {_error_text(raised)}"
                raise CaptureError(said) from raised.__cause__
        for values in _TRIALS[1:] if self._tolerance is None else ():
            with suppress(Raised):  # These values are not for the reference.
                found = found or self._attempt(values, wide)
        if not found and not self._seen:
            raise CaptureError(
                "nothing was compared: the model returns no finite number, and leaves no gradient "
                "or weight. Have it return what it computes."
            )
        if not found and self._backward and Compared.GRADIENT not in self._seen:
            raise CaptureError(
                "`backward=True` found no gradient to compare: no result of the model depends on "
                "a trainable weight. Drop it, or unfreeze the model."
            )
        return RankAnswer(found, "" if found and found.breakdown else not_wide)

    def _attempt(self, values: Values, wide: bool) -> RankMismatch | None:
        """Return None if one trial passes. Raises `Raised` if the reference does not run."""
        try:
            runs = self._run(values, self._widened if wide else set())
        except Broken as broken:
            return RankMismatch(values, wide, broken.breakdown)
        if wrong := self._wrong(runs):
            least = min((dtype.itemsize for dtype in self._dtypes), default=4)
            narrow = [str(d) for rank in runs.ranks for d in rank.narrow if d.itemsize < least]
            drew = runs.reference.drew or max(rank.drew for rank in runs.ranks)
            found = RankMismatch(values, wide, wrong=wrong, drew=drew)
            if narrow and self._tolerance is None:
                found = replace(found, narrower=min(narrow))
            with suppress(Broken, Raised):
                return self._located(found)
            return found
        compared = runs.comparisons.values()
        self._seen |= {each.what for each in compared if each.expected.isfinite().any()}
        return None

    # Running.

    def _setup(self, values: Values, widened: set[torch.dtype]) -> Setup:
        """Return a trial's weights and inputs. Narrow ones are the wide ones, rounded."""
        subject, generator = self._subject, Generator().manual_seed(values.value)
        of_weights, of_inputs = GAINS.get(values, (1.0, 0.0))
        held = stand_ins(subject.tensors.values(), bool(widened))
        for weight in subject.weights.values():
            held[id(weight)].copy_(random_weight(weight, generator, of_weights))
        inputs = []
        for at, given in enumerate(self._inputs.tensors):
            tensor, rows = given.tensor.detach(), subject.rows.get(at, 0)
            tensor = tensor.to(wide_dtype(tensor.dtype) if widened else tensor.dtype)
            free = (rows or tensor.is_floating_point()) and not has_structure(given, tensor)
            tensor = redrawn(tensor, generator, rows, of_inputs) if of_inputs and free else tensor
            inputs.append(tensor.requires_grad_(given.tensor.requires_grad))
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
        trained = any(each.gradient is not None or each.update is not None for each in held)
        if trained or reference.gradients or reference.updated:
            exact, exact_ranks = setup, ranks
            if not widened or any(each.values.dtype in _HALVES for each in held):
                exact = self._setup(values, self._widened | _HALVES)
                exact_ranks = self._on_ranks(exact, reference, only_weights=True)
            weights = {name: exact.values[id(w)] for name, w in self._subject.weights.items()}
            comparisons += _of_weights(reference, ranks, weights, exact_ranks)
        return _Runs(setup, reference, ranks, {(c.what, c.name): c for c in comparisons})

    def _on_ranks(self, setup: Setup, reference: Result, **how: bool) -> list[RankResult]:
        model = self._subject.call
        given = [t.detach().clone().requires_grad_(t.requires_grad) for t in setup.inputs]
        with self._subject.set_up(setup):
            request = self._inputs.call(Request(model), given)
            job = Job(
                model,
                self._parallelize,
                tuple(request.inputs),
                request.kwargs or {},
                {each.name: t for each, t in zip(self._inputs.tensors, given) if t.requires_grad},
                {path: tensor.to("meta") for path, tensor in reference.returned.items()},
                setup.widened,
                setup.seed,
                torch.is_grad_enabled(),
                setup.backward,
                **how,
            )
            return run_ranks(job, self._world_size)

    # Comparing.

    def _wrong(self, runs: _Runs) -> tuple[Wrong, ...]:
        """Return the tensors that differ by more than rounding explains."""
        if misshapen := tuple(_misshapen(runs.reference, runs.ranks)):
            return misshapen
        wide = bool(runs.setup.widened)
        rounded = runs.reference.rounded or any(rank.rounded for rank in runs.ranks)
        closeness = Closeness.of(self._dtypes, wide, rounded)
        if lossy := not wide and self._tolerance:
            closeness = Closeness(lossy.get("rtol", 0.0), True, lossy.get("atol", 0.0))
        # A gradient that is zero in theory is rounding noise, on the scale of the others.
        floors = dict.fromkeys(Compared, 0.0)
        for (what, _), each in runs.comparisons.items():
            if what is not Compared.RESULT:
                floors[what] = max(floors[what], 1e-2 * closeness.share * largest(each.expected))
        suspects = [c for c in runs.comparisons.values() if c.wrong(closeness, floors[c.what])]
        noisy = list(self._noisy(runs.setup)) if suspects and not lossy else []
        found = []
        for each in suspects:
            again = [run[key] for run in noisy if (key := (each.what, each.name)) in run]
            found.append(each.wrong(closeness, floors[each.what] + rounding(each.expected, again)))
        return tuple(filter(None, found))

    def _noisy(self, setup: Setup) -> Iterator[dict[_Key, Tensor]]:
        """Yield what the reference gives on values that are off by as much as rounding makes them.

        A rotary table that it keeps in float32 is one that ranks may compute anew in float64.
        """
        generator = Generator().manual_seed(0)

        def off(tensor: Tensor, dtype: torch.dtype) -> Tensor:
            if not tensor.is_floating_point() or tensor.itemsize < 2:
                return tensor
            noisy = off_by(tensor.detach(), max(torch.finfo(dtype).eps, 1e-14) / 2, generator)
            noisy = torch.where(tensor == tensor.round(), tensor.detach(), noisy)
            return noisy.requires_grad_(tensor.requires_grad)

        tables = self._tables()
        for _ in range(_NOISY_RUNS):
            values = {key: off(t, tables.get(key, t.dtype)) for key, t in setup.values.items()}
            inputs = [off(tensor, tensor.dtype) for tensor in setup.inputs]
            with suppress(Raised):
                yield _expected(self._subject.run(replace(setup, values=values, inputs=inputs)))

    def _tables(self) -> dict[int, torch.dtype]:
        """Return the dtype of each fixed tensor whose values were rounded, by its id."""
        weights = self._subject.weights
        fixed = [t for name, t in self._subject.tensors.items() if name not in weights]
        return {id(t): t.dtype for t in fixed if is_narrow(t.dtype) and was_rounded(t)}

    # Explaining.

    def _located(self, found: RankMismatch) -> RankMismatch:
        """Run again in float64 with tracing, and add each side's first operation that differs."""
        first, lossy = found.wrong[0], self._tolerance is not None or bool(found.narrower)
        if first.cause in (Cause.OTHER_SHAPE, Cause.MISSING, Cause.EXTRA, Cause.NOT_HELD):
            return found
        runs = self._run(found.values, self._widened | (_HALVES if lossy else set()), first.what)
        if not (wrong := [each for each in self._wrong(runs) if each.what is first.what]):
            return replace(found, only_rounding=lossy and not self._wrong(runs))
        return self._with_places(found, runs, wrong)

    def _with_places(self, found: RankMismatch, runs: _Runs, wrong: list[Wrong]) -> RankMismatch:
        """Add the first operations at which the `runs` diverge on the way to `wrong` tensors."""
        first, ours = found.wrong[0], runs.reference.trace
        assert ours is not None
        theirs, positions = joined([rank.trace for rank in runs.ranks if rank.trace])
        ends = [positions[step] for step in _last_steps(runs, wrong) if step in positions]
        finest = 1e-6 if self._tables() or runs.reference.rounded else BELOW_FLOAT32
        tolerance = min(finest, (wrong[0].amount or 1.0) / 300)
        given = _given([*runs.setup.values.values(), *runs.setup.inputs], ours.level)
        parting = locate(theirs, Pool([ours, given], tolerance), ends)
        if first.what is not Compared.RESULT:
            # A rank's own loss is not the reference's, and is not why a reduction is missing.
            unreduced = first.cause in (Cause.PARTIAL_SUM, Cause.NOT_AVERAGED)
            tells = parting and parting.new_values and (parting.first.backward or not unreduced)
            return replace(found, on_ranks=parting if tells else None)
        ends = [at for each in wrong for at in ours.results.get(each.name, ())]
        in_reference = locate(ours, Pool([theirs], tolerance), ends)
        if in_reference and not in_reference.new_values:  # The ranks compute all that it does.
            in_reference = None
        return replace(found, on_ranks=parting, in_reference=in_reference)


def _last_steps(runs: _Runs, wrong: list[Wrong]) -> Iterator[tuple[int, int]]:
    """Yield the rank and the step of its trace that gave each piece of the `wrong` tensors."""
    for each in wrong:
        for piece in runs.comparisons[each.what, each.name].pieces:
            if piece.rank in each.ranks:
                yield from ((piece.rank, at) for at in piece.steps)


def _error_text(raised: Raised) -> str:
    return f"{type(raised.__cause__).__name__}: {raised.__cause__}"


def _obstacle(breakdown: Breakdown | None) -> str:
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


def _expected(reference: Result) -> dict[_Key, Tensor]:
    """Return all of the reference's tensors that are compared, flat."""
    gradients = {f"the input {name}": g for name, g in reference.input_gradients.items()}
    updates = {name: after - before for name, (before, after) in reference.updated.items()}
    kinds = zip(Compared, (_results(reference), reference.gradients | gradients, updates))
    return {(what, name): flat(t) for what, tensors in kinds for name, t in tensors.items()}


def _misshapen(reference: Result, ranks: list[RankResult]) -> Iterator[Wrong]:
    for path, expected in _results(reference).items():
        shapes = [rank.returned[path][0].shape if path in rank.returned else None for rank in ranks]
        odd = [shape for shape in shapes if shape != expected.shape]
        alike = tuple(at for at, shape in enumerate(shapes) if odd and shape == odd[0])
        if odd and odd[0] is None:
            yield Wrong(Compared.RESULT, path, Cause.MISSING, alike)
        elif odd:
            both = (tuple(expected.shape), tuple(odd[0] or ()))
            yield Wrong(Compared.RESULT, path, Cause.OTHER_SHAPE, alike, shapes=both)


def _of_results(reference: Result, ranks: list[RankResult]) -> Iterator[Comparison]:
    """Yield the comparisons of what each rank has to have whole: results, and inputs' gradients."""

    def whole(what: Compared, name: str, expected: Tensor, ends: list[Any]) -> Comparison:
        index = torch.arange(len(flat(expected)))
        pieces = [
            Piece(rank, index, flat(end[0]), end[1]) if end else Piece(rank, index, None)
            for rank, end in enumerate(ends)
        ]
        return Comparison(what, name, flat(expected), pieces)

    for path, tensor in _results(reference).items():
        yield whole(Compared.RESULT, path, tensor, [rank.returned.get(path) for rank in ranks])
    for name, tensor in reference.input_gradients.items():
        ends = [rank.input_gradients.get(name) for rank in ranks]
        yield whole(Compared.GRADIENT, f"the input {name}", tensor, ends)


def _of_weights(
    reference: Result,
    ranks: list[RankResult],
    weights: Mapping[str, Tensor],
    exact_ranks: list[RankResult],
) -> Iterator[Comparison]:
    """Yield a comparison for each weight's gradient and update.

    A rank's elements are identified by their values in `exact_ranks`, which sharded `weights`.
    """
    origins, expected = Origins(weights), _expected(reference)
    pieces: dict[_Key, list[Piece]] = defaultdict(list)
    for rank, (result, layout) in enumerate(zip(ranks, exact_ranks)):
        exact = [each.values for each in layout.held]
        for held in result.held:
            values = held.values if layout is result else unrounded(held.values, exact)
            ends = {
                Compared.GRADIENT: (held.gradient, held.gradient_steps),
                Compared.UPDATE: (held.update, held.update_steps),
            }
            for name, in_held, in_weight in origins.of(values):
                for what, (tensor, steps) in ends.items():
                    part = None if tensor is None else flat(tensor)[in_held]
                    pieces[what, name].append(Piece(rank, in_weight, part, steps, held.used))
    for what in (Compared.GRADIENT, Compared.UPDATE):
        for name, weight in weights.items():
            key = what, name
            if key in expected or any(piece.values is not None for piece in pieces[key]):
                wanted = expected.get(key, torch.zeros_like(flat(weight)))
                yield Comparison(what, name, wanted, pieces[key], origins.ambiguous(name))
