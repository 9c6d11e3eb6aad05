"""Words for ranks that do not compute what one device does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...diff.group_by import group_by
from ...relations.parallel.rank_findings import (
    Breakdown,
    Call,
    Conflict,
    Deadlock,
    Died,
    RankAnswer,
    RankError,
    RankMismatch,
    Standstill,
    Unwaited,
)
from ...verify.live.disagreement import Cause, Compared, Unequal, Values
from ...verify.live.places import Stack
from ..schema import Line
from .place_wording import frame_text, parting_lines
from .port_wording import NOUNS, VALUES, not_wide_remark, only_named
from .words import count, listed, shorten

_MOST_WRONG, _MOST_RANKS, _MOST_FRAMES, _MOST_ERROR_LINES = 4, 8, 12, 6


def headline(found: RankMismatch) -> str:
    """Return "gradients differ from one device's, on small random weights and inputs, ..."."""
    trial = VALUES[found.values]
    if found.breakdown:
        return _broken(found.breakdown) + ("" if found.values is Values.RANDOM else f", {trial}")
    dtype = "in float64" if found.wide else "in the model's own dtypes"
    return f"{NOUNS[found.unequal[0].what]}s differ from one device's, {trial}, {dtype}"


def lines(answer: RankAnswer) -> list[Line]:
    """Return what differs, where the values part, and the likely causes."""
    found = answer.mismatch
    assert found is not None
    if found.breakdown:
        return [(" ", text) for text in _breakdown_lines(found.breakdown)]
    told = [one for one in found.unequal if one.what is found.unequal[0].what]
    # A wrong gradient spoils those of all earlier layers, so the ones with a cause come first.
    told.sort(key=lambda one: one.cause is Cause.OTHER_VALUES)
    said = [*map(_wrong, told[:_MOST_WRONG]), *only_named(told[_MOST_WRONG:])]
    result = [(" ", text) for text in said]
    sides = (("+", "sharded model", found.other), ("-", "reference", found.reference))
    for sign, side, parting in sides:
        if parting:
            first, *others = parting_lines(parting, outermost=parting is found.other)
            result += [(sign, text) for text in (f"the {side} {first}", *others)]
    return result + [(" ", text) for text in (*_causes(found), *remarks(answer))]


def remarks(answer: RankAnswer) -> list[str]:
    """Return what makes a pass weaker than usual."""
    return [not_wide_remark(answer.not_wide)] if answer.not_wide else []


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {listed(list(map(str, ranks)), _MOST_RANKS)}"


def _wrong(one: Unequal) -> str:
    subject = one.name if one.what is Compared.RESULT else f"the {NOUNS[one.what]} of {one.name}"
    ranks = _ranks(one.ranks)
    match one.cause:
        case Cause.OTHER_SHAPE:
            ours, theirs = map(list, one.shapes)
            return f"{subject} is {theirs} on {ranks}, and {ours} in the reference"
        case Cause.MISSING:
            return f"{subject} is missing on {ranks}"
        case Cause.EXTRA:
            return f"{subject} is zero or missing in the reference, but not on {ranks}"
        case Cause.NOT_HELD:
            part = "it" if one.amount == 1 else f"{one.amount:.1%} of its elements"
            return f"{subject} is on no rank: none computes with {part}"
        case Cause.SCALED:
            return f"{subject} is {one.factor:.6g} times the reference's, on {ranks}"
        case Cause.PARTIAL_SUM:
            total = "right" if one.factor == 1 else f"{one.factor:.6g} times the reference's"
            return f"{subject} is a partial sum: its sum over the ranks is {total}"
        case Cause.UNTIED:
            return f"{subject} is split between copies that are no longer tied: their sum is right"
        case Cause.NOT_AVERAGED:
            return f"{subject} is not averaged: its mean over the ranks is right"
    return f"{subject} differs by {one.amount:.2g} of its largest element, on {ranks}"


def _causes(found: RankMismatch) -> Iterator[str]:
    first = found.unequal[0]
    if first.what is Compared.RESULT and first.cause in (Cause.MISSING, Cause.OTHER_SHAPE):
        yield "each rank has to return the whole result, or a DTensor of it: gather or broadcast it"
    if any(one.cause is Cause.NOT_HELD for one in found.unequal):
        yield "weights are found by value, so `parallelize` has to take them from its argument"
    if found.drew:
        yield (
            f"the run draws random numbers ({found.drew}), and ranks that draw in other shapes get "
            "others: turn dropout off"
        )
    if found.only_rounding:
        yield "in float64 the ranks agree, so the difference is rounding in the narrower dtype"
    if found.narrower:
        yield f"the ranks compute in {found.narrower}; if they are meant to, pass `tolerance=`"


# Ranks that do not get to the end.


def _broken(breakdown: Breakdown) -> str:
    match breakdown:
        case Conflict():
            return "the ranks' collectives do not match"
        case Deadlock():
            return "the ranks' collectives do not match: a call is never answered"
        case Unwaited(call):
            return f"rank {call.rank} does not wait for an asynchronous {call.kind}"
        case RankError(ranks, error):
            return f"{_ranks(ranks)} raised {shorten(error.strip().splitlines()[0])}"
        case Died(rank, code):
            how = f"signal {-code}" if code and code < 0 else f"exit code {code}"
            return f"rank {rank} died, with {how}"


def _breakdown_lines(breakdown: Breakdown) -> Iterator[str]:
    match breakdown:
        case Conflict(calls):
            yield from _by_rank([(c.rank, (f"calls {_call(c)}", *_where(c.stack))) for c in calls])
        case Deadlock(ranks):
            yield from _by_rank([(each.rank, tuple(_standstill(each))) for each in ranks])
        case Unwaited(call, used_at):
            yield from (f"it starts {_call(call)}", *_where(call.stack))
            yield f"and {'uses' if used_at else 'leaves'} the result before `wait()`"
            yield from _where(used_at)
        case RankError(_, error, traceback):
            yield "traceback, most recent call last:"
            yield from (f"  {frame_text(frame)}" for frame in traceback[:_MOST_FRAMES][::-1])
            yield from map(shorten, error.strip().splitlines()[:_MOST_ERROR_LINES])
        case Died(last_call=call) if call:
            yield from (f"its last call was {_call(call)}", *_where(call.stack))


def _by_rank(said: list[tuple[int, tuple[str, ...]]]) -> Iterator[str]:
    """Yield each rank's lines. Ranks with the same lines are named together."""
    for own, same in list(group_by(said, lambda pair: pair[1]).items())[:_MOST_RANKS]:
        yield f"{_ranks([rank for rank, _ in same])}: {own[0]}"
        yield from own[1:]


def _standstill(rank: Standstill) -> Iterator[str]:
    call = rank.unanswered
    if call and (call.stack == rank.stack or call.kind == rank.function) and rank.function:
        yield from (f"waits in {_call(call)}", *_where(rank.stack))
        return
    yield f"waits in {rank.function}" if rank.function else "has returned"
    yield from _where(rank.stack)
    if call:
        yield from (f"  with no answer to its {_call(call)}", *_where(call.stack))


def _call(call: Call) -> str:
    """Return "all_reduce (sum) of 24 float64 elements among ranks 0, 1 (group 0)"."""
    text = call.kind + (f" ({call.reduction})" if call.reduction else "")
    if call.elements is not None:
        text += f" of {count(call.elements, f'{call.dtype} element')}"
    if call.sends:
        text += f" that sends {list(call.sends)} and expects {list(call.expects)} {call.dtype}"
    if call.root is not None:
        text += f" with root {call.root}"
    channel = call.channel
    if channel.is_collective:
        return f"{text} among {_ranks(channel.ranks)} (group {shorten(channel.group, 60)})"
    sender, receiver = ("any rank" if rank < 0 else f"rank {rank}" for rank in channel.ranks)
    return f"{text} from {sender} to {receiver}" + (f", tag {channel.tag}" if channel.tag else "")


def _where(stack: Stack) -> list[str]:
    """A collective is often in a helper, so its callers are named too."""
    labels = ("", "called from ", "called from ")
    return [f"  {label}{frame_text(frame)}" for label, frame in zip(labels, stack)]
