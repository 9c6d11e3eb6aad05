"""Compares the fingerprints of module outputs and gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from ...graph.digest import NUMERICS_RTOL, tolerance
from ...graph.paths import parent_of
from ...graph.snapshot import Numerics, Recording, Sample
from ..differences import Difference, Part, PartCameOrWent, SampleDiverged, TolerancesChanged

#: How many other calls of its module a sample is tried against.
_MOST_TRIED = 64
#: A gradient's default `atol`, as a share of the dtype's tolerance times the largest gradient.
_NOISE_FLOOR = 0.03


def paired(
    old: Numerics, new: Numerics, moved: Callable[[str], str]
) -> list[tuple[Sample | None, Sample]]:
    """Give each new sample its old one. Calls of one module may have traded places."""
    close = closeness(new)
    stored: dict[tuple[str, str, str], dict[int, Sample]] = defaultdict(dict)
    for sample in old.samples:
        stored[sample.role, moved(sample.path), sample.part][sample.call] = sample
    found: list[Sample | None] = [None] * len(new.samples)

    def pair(
        candidates: Callable[[Sample, dict[int, Sample]], Iterable[int]], agreeing: bool
    ) -> None:
        for at, b in enumerate(new.samples):
            calls = stored[b.role, b.path, b.part]
            for call in () if found[at] else candidates(b, calls):
                if call in calls and (not agreeing or close(calls[call], b)):
                    found[at] = calls.pop(call)
                    break

    pair(lambda b, _: [b.call], agreeing=True)
    pair(lambda _, calls: list(islice(calls, _MOST_TRIED)), agreeing=True)
    pair(lambda b, calls: [b.call, *islice(calls, 1)], agreeing=False)
    return list(zip(found, new.samples))


def closeness(numerics: Numerics) -> Callable[[Sample, Sample], bool]:
    # A gradient that is zero in theory is pure rounding noise, so the largest sets a floor.
    largest = max((s.digest.scale for s in numerics.samples if s.role == "gradient"), default=0.0)

    def close(a: Sample, b: Sample) -> bool:
        default = tolerance(NUMERICS_RTOL, b.type.dtype)
        floor = _NOISE_FLOOR * default * largest if b.role == "gradient" else 0.0
        rtol = default if numerics.rtol is None else numerics.rtol
        atol = floor if numerics.atol is None else numerics.atol
        return a.type == b.type and a.digest.close(b.digest, rtol, atol)

    return close


def _module(sample: Sample) -> str:
    return parent_of(sample.path) if sample.role == "gradient" else sample.path


def differences(
    old: Recording, new: Recording, moved: Callable[[str], str]
) -> Iterator[Difference]:
    kinds = frozenset({"numerics"})
    if not (old.numerics and new.numerics):
        if old.numerics or new.numerics:
            yield PartCameOrWent(kinds=kinds, part=Part.NUMERICS, added=not old.numerics)
        return
    if (old.numerics.rtol, old.numerics.atol) != (new.numerics.rtol, new.numerics.atol):
        yield TolerancesChanged(kinds=frozenset({"inert"}), before=old.numerics, after=new.numerics)
    close, pairs = closeness(new.numerics), paired(old.numerics, new.numerics, moved)
    for a, b in pairs:
        if a and not close(a, b):
            yield SampleDiverged(
                kinds=kinds, module=_module(b), before=a, after=b, among=len(pairs)
            )
