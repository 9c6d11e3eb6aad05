"""Builds the relation for a rewrite, and has it verified."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ...capture.pytorch.digests import values_of
from ...graph import ops
from ...graph.facts import Strides, facts
from ...graph.traversal import used
from ...graph.values import Ref
from ...runtime import budget as limits
from ...runtime.budget import Budget
from ...runtime.calls import resolved
from ...runtime.interpreter import Interpreter
from ...runtime.program import Program
from ...runtime.sizing import Sizer
from ...verify import agreement
from ...verify.answer import Answer, Case, Different, Reason, Same, Unknown
from ...verify.checks.accuracy import as_accurate
from ...verify.checks.exact import EXACT, same_draws, same_strides
from ...verify.computation import Run
from ...verify.leaves import Role
from ...verify.relation import Check, FinalCheck, Relation
from ...verify.search import verify
from ...verify.trials import Trial, hostile_trials, plain_trials
from .branches import same_branches
from .disturb import blind_spot
from .hints import hints_for
from .precision import precision_change, reinterprets_floats, rounded_nodes
from .shorten import shortened
from .sides import Rewrite

#: A rewrite whose tensors hold more elements than this is shortened where it can be.
_SMALL = 100_000


def evaluate(rewrite: Rewrite, budget: Budget, sizer: Sizer, quick: bool = False) -> Answer:
    """Return whether the sides of a rewrite compute the same.

    With `quick`, only compare their results on ordinary values.
    """
    budget.next_region()
    reinterprets = not rewrite.given and any(map(reinterprets_floats, rewrite.sides))
    if reinterprets and precision_change(rewrite):  # In float64 both would read the same bits.
        return Unknown(Reason.NOT_PURE, "view(dtype=...)")
    precision = None if quick or rewrite.about_checks else precision_change(rewrite)
    if precision and rewrite.in_exact_arithmetic().is_trivial():
        return Different(precision)  # Trials could find nothing else.
    if rewrite.given or rewrite.elements <= _SMALL:
        return _evaluate(rewrite, budget, sizer, quick)
    small = shortened(rewrite, 5)
    found = _evaluate(small, budget, sizer, quick)
    if not isinstance(found, Same) or small.key == rewrite.key:
        return found
    # What holds at two lengths is no accident of one.
    again = _evaluate(shortened(rewrite, 3), budget, sizer, quick=True)
    return replace(found, shrunk=True) if isinstance(again, Same) else again


def _evaluate(rewrite: Rewrite, budget: Budget, sizer: Sizer, quick: bool) -> Answer:
    if sum(leaf.type.numel for leaf in rewrite.leaves) > limits.ELEMENTS // 2:
        return Unknown(Reason.TOO_LARGE)
    on_real_values, rewrite = bool(rewrite.given), _with_known_constants(rewrite)
    if any(map(_reads_an_unknown_constant, rewrite.sides, rewrite.sides[::-1])):
        return Unknown(Reason.UNKNOWN_CONSTANT)
    if raw := next(filter(None, map(_raw_view_of_a_leaf, rewrite.sides)), None):
        return Unknown(Reason.NOT_PURE, raw)
    relation = relation_for(rewrite, budget, sizer)
    if on_real_values:
        return verify(relation, [Trial(Case.GIVEN)], quick=True)
    if quick:
        return verify(relation, plain_trials(rewrite.leaves), quick=True)
    trials = hostile_trials(rewrite.leaves, relation.hints)
    if rewrite.elements > _SMALL:  # Do not start what the budget cannot finish.
        if not isinstance(first := verify(relation, trials[:1], quick=True), Same):
            return first
        if not budget.allows_repeating(len(trials)):
            return Unknown(Reason.TOO_LARGE)
    return verify(relation, trials)


def _with_known_constants(rewrite: Rewrite) -> Rewrite:
    """Fix the constants that can be rebuilt from their digests, as a causal mask can.

    Random values stand in for the others.
    """
    leaves, given = list(rewrite.leaves), dict(rewrite.given)
    for at, leaf in enumerate(rewrite.leaves):
        known = given.get(at) if at in given or not leaf.constant else values_of(leaf.constant)
        if leaf.constant and known is not None:
            leaves[at], given[at] = replace(leaf, role=Role.FIXED), known
    old, new = (replace(program, leaves=tuple(leaves)) for program in rewrite.sides)
    return replace(rewrite, old=old, new=new, given=tuple(given.items()))


def _reads_an_unknown_constant(program: Program, other: Program) -> bool:
    """Return whether only one side reads a constant, so that random values cannot stand in."""
    mine, theirs = (used(p.nodes) | {ref.index for ref in p.results} for p in (program, other))
    leaves = (leaf for at, leaf in enumerate(program.leaves) if at in mine - theirs)
    return any(leaf.constant and leaf.role is not Role.FIXED for leaf in leaves)


def _raw_view_of_a_leaf(program: Program) -> str | None:
    """Find an `as_strided` that sees what lies around a leaf in memory, which no trial knows."""
    views = set(range(len(program.leaves)))
    for at, node in program.indexed():
        if any(type(o) is Ref and o.index in views for o in ops.aliased(node)):
            if facts(node.op).strides is Strides.VALUES:
                return node.op
            views.add(at)
    return None


def relation_for(rewrite: Rewrite, budget: Budget, sizer: Sizer) -> Relation:
    precision = precision_change(rewrite)
    # A change of dtypes fails anyway. Leave it out, to tell whether anything else differs.
    old, new = (
        Interpreter(program, budget, sizer, () if precision else rounded_nodes(program))
        for program in rewrite.sides
    )
    checks: list[Check] = [same_draws] if rewrite.about_checks else [*EXACT]
    final_checks: list[FinalCheck] = [partial(blind_spot, rewrite, (old, new))]
    if rewrite.about_strides:
        checks.insert(1, same_strides)
    if rewrite.about_checks:
        final_checks.insert(0, same_branches)
    elif not all(ops.is_view(node.op) and not ops.is_cast(node) for node in rewrite.new.own):
        checks.append(partial(as_accurate, dtype=torch.float32 if precision else None))
    if precision:
        final_checks.append(lambda relation, tried: Different(precision))
    in_float64 = any(leaf.type.dtype == "float64" for leaf in rewrite.leaves)
    return Relation(
        tuple(replace(leaf, learns=False) for leaf in rewrite.leaves)
        if rewrite.about_checks
        else rewrite.leaves,
        old,
        new,
        tuple(checks),
        tuple(final_checks),
        hints_for(rewrite),
        rtol=agreement.RTOL_OF_FLOAT64 if in_float64 else agreement.RTOL,
        nan_is_undefined=not rewrite.nan_is_read,
        given=rewrite.given,
        admits=partial(_admits, (old, new)),
    )


def _admits(sides: Sequence[Interpreter], trial: Trial, runs: Sequence[Run]) -> bool:
    """Return whether the models would get this far with a trial's values, and by no accident."""
    if trial.case is Case.NEGATIVE and len(runs) == 1:
        return False  # Only some of the ways to index count a negative position from the end.
    return all(
        side.guards_hold(run) and not (trial.is_extreme and _picks_from_a_tie(side.program, run))
        for side, run in zip(sides, runs)
    )


def _picks_from_a_tie(program: Program, run: Run) -> bool:
    """Return whether a node chose among floats that saturation has made equal."""
    for _, node in program.indexed():
        if facts(node.op).picks and len(node.operands) == 1 and "float" not in str(node.dtype):
            values, dim = resolved(node.operands[0], run.values), node.kwargs.get("dim", -1)
            if values.is_floating_point() and values.dim() and type(dim) is int:
                steps = values.detach().sort(dim).values.diff(dim=dim)
                if (steps == 0).any():
                    return True
    return False
