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
from .rank_findings import Broken, Cause, RankAnswer, RankError, RankMismatch, Wrong
from .rank_run import Job, RankResult
from .shards import Comparison, Origins, Piece, flat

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


class Spread:
    """`tolerance` has the keys "rtol" and "atol", or is None if the ranks have to be exact."""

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
        subject.rehearse(Setup(given, grad=backward or None))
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
        wide, not_wide = self._tolerance is None, ""
        found = self._attempt(Values.RANDOM, wide)
        if wide and found and isinstance(error := found.breakdown, RankError):
            wide, not_wide = False, error.error
            found = self._attempt(Values.RANDOM, wide)
        for values in _TRIALS[1:] if self._tolerance is None else ():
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
        try:
            runs = self._run(values, self._widened if wide else set())
        except Broken as broken:
            return RankMismatch(values, wide, broken.breakdown)
        except Raised as raised:
            if values is not Values.RANDOM:  # These values are not for the reference.
                return None
            text = f"{type(raised.__cause__).__name__}: {raised.__cause__}"
            if wide:
                return RankMismatch(values, wide, RankError((), text, ()))
            raise CaptureError(f"on random weights, the model raised {text}") from raised.__cause__
        if wrong := self._wrong(runs):
            least = min((dtype.itemsize for dtype in self._dtypes), default=4)
            narrow = [str(d) for rank in runs.ranks for d in rank.narrow if d.itemsize < least]
            drew = max(each.drew for each in (runs.reference, *runs.ranks))  # type: ignore[attr-defined]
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
        return Setup(inputs, held, widened, values.value, grad=self._backward or None)

    def _run(self, values: Values, widened: set[torch.dtype], traced: bool = False) -> _Runs:
        setup = self._setup(values, widened)
        if self._backward:
            paths = [path for path in self._subject.run(setup).returned if not is_cache(path)]
            setup = replace(setup, backward={path: at for at, path in enumerate(paths)})
        reference = self._subject.run(setup, Tracer() if traced else None)
        ranks = self._on_ranks(setup, reference, traced=traced)
        comparisons = list(_of_results(reference, ranks))
        held = [each for rank in ranks for each in rank.held]
        left = any(each.gradient is not None or each.update is not None for each in held)
        if left or reference.gradients or reference.updated:
            named, laid_out = setup, ranks
            if not widened or any(each.values.dtype in _HALVES for each in held):
                # Narrow values do not say where they came from, so the ranks shard wide ones too.
                named = self._setup(values, self._widened | _HALVES)
                laid_out = self._on_ranks(named, reference, only_weights=True)
            weights = {name: named.values[id(w)] for name, w in self._subject.weights.items()}
            comparisons += _of_weights(reference, ranks, weights, laid_out)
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
        """Add where the runs part, which takes float64 even for ranks that are meant to round."""
        first, lossy = found.wrong[0], self._tolerance is not None
        if first.cause in (Cause.OTHER_SHAPE, Cause.MISSING, Cause.EXTRA, Cause.NOT_HELD):
            return found
        runs = self._run(found.values, self._widened | (_HALVES if lossy else set()), traced=True)
        if not (wrong := [each for each in self._wrong(runs) if each.what is first.what]):
            return replace(found, only_rounding=lossy and not self._wrong(runs))
        ours = runs.reference.trace
        assert ours is not None
        theirs, positions = joined([rank.trace for rank in runs.ranks if rank.trace])
        ends = [
            positions[piece.rank, at]
            for each in wrong
            for piece in runs.comparisons[each.what, each.name].pieces
            for at in piece.steps
            if piece.rank in each.ranks and (piece.rank, at) in positions
        ]
        finest = 1e-6 if self._tables() or runs.reference.rounded else BELOW_FLOAT32
        tolerance = min(finest, (wrong[0].amount or 1.0) / 300)
        given = _given([*runs.setup.values.values(), *runs.setup.inputs], ours.level)
        parting = locate(theirs, Pool([ours, given], tolerance), ends)
        if first.what is not Compared.RESULT:
            return replace(found, ranks=parting if parting and parting.new_values else None)
        ends = [at for each in wrong for at in ours.results.get(each.name, ())]
        return replace(
            found, ranks=parting, reference=locate(ours, Pool([theirs], tolerance), ends)
        )


def _given(tensors: Sequence[Tensor], level: int) -> Trace:
    """Return a trace that has these tensors' values. Ranks copy and gather their weights."""
    nowhere = Place("", "", "", ())
    return Trace([Step(nowhere, (), (), fingerprint(tensor, level)) for tensor in tensors], level)


def _results(reference: Result) -> dict[str, Tensor]:
    """Return those to compare. Each rank may keep its own part of a cache."""
    kept = {path: tensor for path, tensor in reference.returned.items() if not is_cache(path)}
    return kept or reference.returned


def _expected(reference: Result) -> dict[_Key, Tensor]:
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
    laid_out: list[RankResult],
) -> Iterator[Comparison]:
    """Yield those of gradients and updates. `laid_out` has the ranks' parts of `weights`."""
    origins, expected = Origins(weights), _expected(reference)
    pieces: dict[_Key, list[Piece]] = defaultdict(list)
    for rank, (result, layout) in enumerate(zip(ranks, laid_out)):
        for held, named in zip(result.held, layout.held):
            if held.values.numel() != named.values.numel():
                raise CaptureError(
                    "`parallelize` makes other weights in float64 than in the model's own dtype, "
                    "so they cannot be found by value. Have it do the same for both."
                )
            ends = {
                Compared.GRADIENT: (held.gradient, held.gradient_steps),
                Compared.UPDATE: (held.update, held.update_steps),
            }
            for name, places, index in origins.of(named.values):
                for what, (tensor, steps) in ends.items():
                    values = None if tensor is None else flat(tensor)[places]
                    pieces[what, name].append(Piece(rank, index, values, steps, held.used))
    for what in (Compared.GRADIENT, Compared.UPDATE):
        for name, weight in weights.items():
            key = what, name
            if key in expected or any(piece.values is not None for piece in pieces[key]):
                wanted = expected.get(key, torch.zeros_like(flat(weight)))
                yield Comparison(what, name, wanted, pieces[key], origins.ambiguous(name))
