"""Words for places in live code, which every check that runs such code shares."""

from __future__ import annotations

import linecache
from collections.abc import Sequence

from ...verify.live.places import Frame, Parting, Place
from .words import listed, shorten, source_text

#: How many lines of code one side of a parting names at most, the place itself among them.
_MOST_LINES = 6
_WIDTH = 110


def title(place: Place) -> str:
    """Return "softmax in the backward pass of layers.0.attn, on rank 1"."""
    what = f"{place.operation} in the backward pass" if place.backward else place.operation
    module = f" {'of' if place.backward else 'in'} {place.module}" if place.module else ""
    return what + module + ("" if place.rank is None else f", on rank {place.rank}")


def frame_text(frame: Frame) -> str:
    """Return "model.py:41 in rotate: return x * cos"."""
    code = " ".join(linecache.getline(frame.file, frame.line).split())
    where = " in ".join(filter(None, (source_text((frame.file, frame.line)), frame.function)))
    return f"{where}: {shorten(code, _WIDTH)}" if code else where


def parting_lines(
    parting: Parting, verb: str = "first differs at", outermost: bool = False
) -> list[str]:
    """Return the place, its caller, the lines that moved its operands, and the last to agree.

    With `outermost`, the line that called the whole model is named too.
    """
    first, named = parting.first, set[tuple[str, int]]()

    def new(label: str, frames: Sequence[Frame]) -> list[str]:
        fresh = [frame for frame in dict.fromkeys(frames) if frame[:2] not in named]
        fresh = fresh[: _MOST_LINES - len(named)]
        named.update(frame[:2] for frame in fresh)
        return [f"  {label}{frame_text(frame)}" for frame in fresh]

    verb = verb if parting.new_values else "has the same values, in another order or number, after"
    lines = [f"{verb} {title(first)}", *new("", first.stack[:1])]
    last = parting.agreeing[0] if parting.agreeing else None
    # A call that is missing would stand between the two places, in the function that has both.
    callers = [_beside(first, last)] if last and first.stack else []
    callers += first.stack[-1:] if outermost else ()
    lines += new("called from ", sorted({*first.stack[1:2], *callers}, key=first.stack.index))
    agrees = new("", [_beside(last, first), *last.stack[:1]][::-1]) if last and last.stack else []
    moves = [place.stack[0] for place in parting.between if place.stack]
    lines += new("operands pass through ", moves)
    if parting.read_here:
        lines.append(f"  reads {listed(parting.read_here, 3)}")
    return [*lines, *([f"last agrees at {title(last)}", *agrees] if last else [])]


def _beside(place: Place, other: Place) -> Frame:
    """Return the frame of a place at which its stack leaves another's."""
    for frame, theirs in zip(place.stack[::-1], other.stack[::-1]):
        if frame != theirs:
            return frame
    return place.stack[0]
