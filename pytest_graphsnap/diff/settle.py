"""Keeps an update from rewriting numbers that still hold."""

from __future__ import annotations

from dataclasses import replace

from ..graph.snapshot import Recording
from .detect import init_diff
from .detect.numerics_diff import closeness, paired
from .detect.step_diff import settled_step
from .match.tensor_map import same_values


def settled(old: Recording, new: Recording) -> Recording:
    """Return `new` with the old numbers wherever they still hold, so that an update leaves them."""
    state = dict(new.state)
    for path, entry in new.state.items():
        was = old.state.get(path)
        if (
            was
            and was.digest
            and not entry.unknown
            and (was.kind, was.type) == (entry.kind, entry.type)
            and same_values(was, entry)
        ):
            state[path] = replace(entry, digest=was.digest)
    numerics = new.numerics
    if old.numerics and numerics:
        close = closeness(numerics)
        pairs = paired(old.numerics, numerics, str)
        kept = (replace(b, digest=a.digest) if a and close(a, b) else b for a, b in pairs)
        numerics = replace(numerics, samples=tuple(kept))
    measures = new.measures
    if old.measures.init and measures.init:
        measures = replace(measures, init=init_diff.settled(old.measures.init, measures.init))
    step = settled_step(old.step, new.step) if old.step and new.step else new.step
    return replace(new, numerics=numerics, step=step, measures=measures).with_state(state)
