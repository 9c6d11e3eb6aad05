"""Whether a rewrite that is equal in exact arithmetic is as accurate in the model's own dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from ..graph.facts import Aliases, facts
from ..graph.node import Node
from ..graph.ops import base_name, value_refs, words
from ..graph.types import tensors_in
from .agreement import as_tensors, error, same_form
from .answer import Aspect
from .interpreter import Interpreter, Raised, Settings
from .question import Program, Question, Role

#: How many times the old side's error the new side may have.
_WORSE = 16
#: These compute in float32 inside, whatever they are given.
_UPCAST_INSIDE = words(
    "rms_norm layer_norm group_norm scaled_dot_product_attention cross_entropy silu gelu"
)
#: The first make zeros and ones, and the second keep them so.
_FLAGS, _SELECTS = words("zeros ones eye"), {"", "tril", "triu"}

_ByOperation = dict[str, set[str]]


def precision_change(question: Question) -> Aspect | None:
    """Say whether the sides compute in other dtypes, which no trial may excuse."""
    old, new = (_precisions(question, program, False) for program in question.sides)
    if found := _change(question, old, new):
        return found
    # Positions in bfloat16 are exact in a short test, and wrong from 257 on.
    old, new = (_precisions(question, program, True) for program in question.sides)
    return _change(question, old, new) if any(old.values()) and any(new.values()) else None


def _change(question: Question, old: _ByOperation, new: _ByOperation) -> Aspect | None:
    before, after = (set().union(*side.values()) for side in (old, new))
    if before == after:
        # With the same dtypes at hand, an operation that both have may still run in another.
        name = next((n for n in old if n and n in new and old[n] != new[n]), None)
        if name is None:
            return None
        before, after = old[name], new[name]
    for wide, narrow, program, other in (
        (before, after, question.new, question.old),
        (after, before, question.old, question.new),
    ):
        if wide - narrow == {"float32"} and narrow < wide and _fused(program) - _fused(other):
            return None
    lost = min(map(_bits, after), default=64) < min(map(_bits, before), default=64)
    lost = lost or max(map(_bits, after), default=0) < max(map(_bits, before), default=0)
    return Aspect.LOWER_PRECISION if lost else Aspect.HIGHER_PRECISION


def _bits(dtype: str) -> float:
    return -torch.log2(torch.tensor(torch.finfo(getattr(torch, dtype)).eps)).item()


def _fused(program: Program) -> set[str]:
    return {base_name(node.op) for node in program.nodes} & _UPCAST_INSIDE


def _precisions(question: Question, program: Program, with_constants: bool) -> _ByOperation:
    """Return the float dtypes that activations pass through, by the arithmetic that is done in
    them. Constants are the other floats, except zeros and ones, which any dtype holds."""
    leaves = question.leaves
    active = {at for at, leaf in enumerate(leaves) if leaf.type.floating}
    flags = {at for at, leaf in enumerate(leaves) if leaf.role is Role.MASK}
    found = defaultdict(set, {"": {leaves[at].type.dtype for at in active}})
    for at, node in enumerate((*question.shared, *program.nodes), len(leaves)):
        floats = {t.dtype for t in tensors_in(node.type) if t.floating}
        sources = {ref.index for ref in value_refs(node)}
        moves = facts(node.op).aliases is not Aliases.NONE or node.op == "torch.cat"
        name = "" if moves else base_name(node.op).rstrip("_")
        if floats and sources & active:
            active.add(at)
            found[name] |= floats
        elif node.dtype == "bool" or name in _FLAGS or (name in _SELECTS and sources <= flags):
            flags.add(at)
        elif floats and with_constants:
            found[name and f"constant {name}"] |= floats
    return found


def _only_moves(nodes: Sequence[Node]) -> bool:
    return all(facts(n.op).aliases is Aliases.FIRST and n.op != "Tensor.to" for n in nodes)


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
    narrow = [
        value.to(dtype or getattr(torch, leaf.type.dtype)) if value.is_floating_point() else value
        for value, leaf in zip(given, question.leaves)
    ]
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
            if not rounds and torch.equal(a, wanted) and not torch.equal(b, wanted):
                return Aspect.CANCELLATION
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
