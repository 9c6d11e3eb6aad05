"""The law `repeatable`: a call in eval mode changes nothing, and a second gives the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...capture.model.interface import path_text
from ...errors import CaptureError
from ...graph.paths import covers, join
from ...verify.live.locate import Pool, locate
from ...verify.live.subject import CallRaised, first_line_of
from ...verify.live.trace import Tracer
from .law import Breach, Law, Obstacle, Unsteady, Untried
from .specimen import Specimen

__tracebackhide__ = True


def repeatable(specimen: Specimen, excused: Sequence[str]) -> Breach | None:
    inputs, first = specimen.inputs({}), specimen.first
    try:
        second = specimen.subject.run(replace(specimen.setup, inputs=inputs), calls=2)
    except CallRaised as raised:
        if specimen.run(inputs) is None:
            raise Untried(Obstacle.NO_TRIAL) from None
        said = f"a second call on the same inputs raised {first_line_of(raised.__cause__)}"
        raise CaptureError(f"the model breaks the law `repeatable`: {said}") from raised.__cause__
    changed = tuple(name for name in dict.fromkeys(_changed(specimen)) if not covers(name, excused))
    for path, a in first.returned.items():
        b = second.returned.get(path, torch.empty(0))
        alike = a.is_nested or a.shape == b.shape
        if (amount := specimen.closeness.gap(a, b) if alike else 1.0) is None:
            continue
        once, twice = specimen.run(inputs, Tracer()), specimen.run(inputs, Tracer(), calls=2)
        place = None
        if once and once.trace and twice and twice.trace:
            place = locate(
                twice.trace, Pool([once.trace], 1e-12), twice.trace.results.get(path, ())
            )
        if not (place and covers(place.first.module, excused)):
            return Breach(Law.REPEATABLE, Unsteady(path, amount, changed), place)
    return Breach(Law.REPEATABLE, Unsteady("", 0.0, changed)) if changed else None


def _changed(specimen: Specimen) -> Iterator[str]:
    """Yield the settings and the tensors of the checkpoint that the first call changed.

    What it only adds or keeps for later, such as a cache, counts if the second call shows it.
    """
    holdings, first = specimen.subject.holdings, specimen.first
    for name in first.written:
        before, after = first.updated.get(name, (None, None))
        same = before is not None and after is not None and torch.equal(before, after)
        if name in holdings.state and holdings.state[name].saved and not same:
            yield name
    for owner, steps, before, after in first.changes:
        if id(owner) in holdings.modules:
            name = join(holdings.modules[id(owner)][1][0], path_text("", steps))
            if isinstance(before, Tensor) and isinstance(after, Tensor):
                saved = name in holdings.state and holdings.state[name].saved
                if saved and not after.equal(before.to(after)):
                    yield name
            elif isinstance(before, int | float | str) and "cache" not in name.lower():
                yield name
