"""Finds a weight that the converter put in the wrong place, by putting it elsewhere.

Each guess exchanges or transposes weights that are read near the place where the runs part, before
they are converted. It is right if one of the other side's first wrong tensors is then explained.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, islice
from typing import Any

import torch
from torch import Tensor

from ...errors import CaptureError
from ...graph.paths import join, last_part, parent_of
from ...verify.live.locate import Pool
from ...verify.live.subject import CallRaised
from ...verify.live.trace import Stopped, Trace, Tracer
from .mismatch import Mismatch, Misplaced
from .weight_map import ByConverter, Setups

_MOST_GUESSES, _MOST_WEIGHTS, _WINDOW = 24, 4, 24


@dataclass(frozen=True)
class _Guess:
    #: Other values for some of the reference's weights.
    changed: dict[str, Tensor]
    #: Values that the guess takes from their place, their name, and the name of what it puts there.
    moves: tuple[tuple[Tensor, str, str], ...]


def search(
    weights: ByConverter, setups: Setups, trace: Trace, pool: Pool, mismatch: Mismatch
) -> Mismatch:
    """Return the mismatch with the weights that are misplaced, if any are found."""
    assert mismatch.reference and mismatch.other
    values = _reference_weights(weights, setups)
    here = [name for name in mismatch.reference.read_here if name in values]
    near = [*here, *(name for name in mismatch.reference.read_earlier if name in values)]
    state = weights.converted(setups.reference)
    # The converted weights that the other side reads at its place.
    keys = (key for key, name in weights.other_keys.items() if name in mismatch.other.read_here)
    read = {key: state[key] for key in keys if key in state}
    wrong = _wrong_steps(trace, mismatch.other.step, pool)
    for guess in islice(_guesses(near, values), _MOST_GUESSES):
        tracer = Tracer(only=wrong)
        with suppress(Stopped, CallRaised, CaptureError):
            setup = weights.loading(
                setups.other, weights.converted(setups.reference, guess.changed)
            )
            weights.other.run(setup, tracer)
        if any(map(pool.explains, tracer.trace.steps)):
            told = (
                Misplaced(_place_of(v, read | state), holds, wanted)
                for v, holds, wanted in guess.moves
            )
            return replace(mismatch, misplaced=tuple(told))
    return replace(mismatch, misplaced=_used_twice(here, values, state, read))


def _reference_weights(weights: ByConverter, setups: Setups) -> dict[str, Tensor]:
    """Return the trial's values of the weights that the converter is given, by name."""
    values, converted = setups.reference.values, set(weights.reference_keys.values())
    held = weights.reference.weights.items()
    return {name: values[id(t)] for name, t in held if id(t) in values and name in converted}


def _wrong_steps(trace: Trace, first: int, pool: Pool) -> list[int]:
    """Return the first wrong step, which may be a partial result, and some that follow from it."""
    following = [first]
    for at, step in enumerate(trace.steps[first : first + _WINDOW], first):
        if not set(following).isdisjoint(step.reads):
            following.append(at)
    return [at for at in following if pool.explains(trace.steps[at]) is False]


def _used_twice(
    here: list[str], values: Mapping[str, Tensor], state: Mapping[str, Any], read: Mapping[str, Any]
) -> tuple[Misplaced, ...]:
    """Find a converter that hands on one weight twice, and drops another.

    The reference reads the dropped one `here`, where the other side has `read` the wrong one.
    """
    for name in (name for name in here if not _place_of(values[name], state)):
        rivals = (other for other, t in values.items() if t.shape == values[name].shape)
        for other in rivals:
            if other not in here and (place := _place_of(values[other], read)):
                return (Misplaced(place, other, name),)
    return ()


def _guesses(near: list[str], values: Mapping[str, Tensor]) -> Iterator[_Guess]:
    """Yield the likeliest first. A bias goes with its weight."""
    main = [name for name in near if _weight_of(name, values) == name][:_MOST_WEIGHTS]
    tried: set[frozenset[str]] = set()
    for name in main:
        weight, bias = values[name], _bias_of(name, values)
        block = parent_of(parent_of(name))
        for other, rival in values.items():
            close = other in near or parent_of(parent_of(other)) == block
            fits = (
                other != name and rival.shape == weight.shape and _weight_of(other, values) == other
            )
            if close and fits and (pair := frozenset((name, other))) not in tried:
                tried.add(pair)
                changed = {name: rival, other: weight}
                moves = ((rival, other, name), (weight, name, other))
                if bias and (theirs := _bias_of(other, values)):
                    yield _Guess({**changed, bias: values[theirs], theirs: values[bias]}, moves)
                yield _Guess(changed, moves)
        if weight.dim() == 2 and weight.shape[0] == weight.shape[1]:
            yield _Guess({name: weight.T.contiguous()}, ((weight, name, "its transpose"),))
        yield from _exchanged_parts(name, bias, values)


def _exchanged_parts(name: str, bias: str, values: Mapping[str, Tensor]) -> Iterator[_Guess]:
    """Yield guesses for a matrix that may be two or three fused ones."""
    weight = values[name]
    dim = int(weight.dim() == 2 and weight.shape[1] > weight.shape[0])
    for count in (3, 2) if weight.dim() == 2 else ():
        size, rest = divmod(weight.shape[dim], count)
        for a, b in () if rest or size < weight.shape[1 - dim] else combinations(range(count), 2):
            order = [{a: b, b: a}.get(at, at) for at in range(count)]
            parts = weight.chunk(count, dim)
            changed = {name: torch.cat([parts[at] for at in order], dim)}
            if bias and len(values[bias]) == weight.shape[dim]:
                changed[bias] = torch.cat([values[bias].chunk(count)[at] for at in order])
            texts = [f"{name}[{':, ' * dim}{at * size}:{(at + 1) * size}]" for at in (a, b)]
            yield _Guess(changed, ((parts[b], texts[1], texts[0]), (parts[a], texts[0], texts[1])))


def _bias_of(name: str, values: Mapping[str, Tensor]) -> str:
    bias = join(parent_of(name), last_part(name).replace("weight", "bias"))
    return bias if bias != name and bias in values else ""


def _weight_of(name: str, values: Mapping[str, Tensor]) -> str:
    weight = join(parent_of(name), last_part(name).replace("bias", "weight"))
    return weight if weight in values else name


def _place_of(values: Tensor, state: Mapping[str, Any]) -> str:
    """Return where a state holds these values, such as "qkv.weight[32:48]", or "" if nowhere."""
    one = values.reshape(-1)[values.numel() // 2 :][:1]
    for key, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.dtype == one.dtype and bool((tensor == one).any()):
            found, ranges = torch.isin(tensor, values).nonzero(), []
            for along, size in zip(found.T, tensor.shape):
                start, end = int(along.min()), int(along.max()) + 1
                ranges.append(":" if end - start == size else f"{start}:{end}")
            while ranges[-1:] == [":"]:
                ranges.pop()
            whole = len(found) == tensor.numel()
            solid = (
                len(found) == tensor[tuple(slice(a.min(), a.max() + 1) for a in found.T)].numel()
            )
            return key if whole else f"{key}[{', '.join(ranges)}]" if solid else f"a part of {key}"
    return ""
