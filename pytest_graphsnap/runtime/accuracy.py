"""Whether a rewrite that is equal in exact arithmetic is as accurate in the model's own dtype."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..graph.facts import Aliases, facts
from ..graph.node import Node
from ..verify.answer import Aspect
from .agreement import as_tensors, error, same_form
from .interpreter import Interpreter, Raised, Settings
from .question import Question

#: How many times the old side's error the new side may have.
_WORSE = 16


def _only_moves(nodes: Sequence[Node]) -> bool:
    return all(facts(n.op).aliases is Aliases.FIRST and n.op != "Tensor.to" for n in nodes)


def in_dtype(
    question: Question, given: Sequence[torch.Tensor], dtype: torch.dtype | None
) -> list[torch.Tensor]:
    """Cast a trial's floats to `dtype`, or else to those of their leaves."""
    return [
        value.to(dtype or getattr(torch, leaf.type.dtype)) if value.is_floating_point() else value
        for value, leaf in zip(given, question.leaves)
    ]


def less_accurate(
    question: Question,
    interpreter: Interpreter,
    given: Sequence[torch.Tensor],
    exact: Sequence[torch.Tensor],
    dtype: torch.dtype | None,
) -> Aspect | None:
    """Run both sides in `dtype`, or else in their own, and hold them against the exact result."""
    if _only_moves(question.new.nodes):
        return None
    narrow = in_dtype(question, given, dtype)
    try:
        old, new = (
            as_tensors(interpreter.run(program, narrow, Settings(dtype)).results)
            for program in question.sides
        )
    except Raised:
        return None  # The CPU lacks some kernels in some dtypes.
    if not (same_form(old, exact) and same_form(new, exact)):
        return None  # A size depends on values, and rounding has changed one.
    rounds = any(value.is_floating_point() for value in given)
    for at, (a, b, wanted) in enumerate(zip(old, new, exact)):
        if not wanted.is_floating_point():
            if not (rounds or torch.equal(a, b)):
                return Aspect.HIGHER_PRECISION if torch.equal(b, wanted) else Aspect.CANCELLATION
            continue
        if (a.isfinite() & ~b.isfinite()).any():
            return Aspect.OVERFLOW
        step, mine = torch.finfo(b.dtype), error(b, wanted)
        if (
            mine <= _WORSE * max(error(a, wanted), step.eps)
            or wanted.abs().max() < step.tiny / step.eps
        ):
            continue
        # The old side may only have been lucky, on values where any rounding shows.
        noisy = (Settings(noise=step.eps, seed=seed) for seed in range(3))
        runs = (as_tensors(interpreter.run(question.old, given, s).results) for s in noisy)
        if all(same_form(run, exact) and mine > _WORSE * error(run[at], wanted) for run in runs):
            return Aspect.CANCELLATION
    return None
