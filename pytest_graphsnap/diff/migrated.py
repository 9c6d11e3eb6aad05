"""Judges a verdict again, given the converter of `migrate=`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..errors import CaptureError
from ..relations.port.mismatch import PortAnswer
from ..verify.answer import Different, Refused, Same, Unknown
from . import differences as d
from .compare import Comparison
from .evidence import Follows
from .judge import Judged, judge
from .policy import Policy
from .verdict import Verdict

#: The kinds of a node's difference that running both graphs can speak to.
_KINDS = frozenset({"compute", "shape", "state", "layout", "inert", "cost"})
_TRAITS = (d.Trait.NAME, d.Trait.SHAPE, d.Trait.TIED, d.Trait.UNTIED)
_OF_WEIGHTS = (d.TensorCameOrWent, d.ModuleRenamed, d.Renumbered, d.SampleDiverged)


class Migration(NamedTuple):
    verdict: Verdict
    #: Why the converter excused nothing, if it was tried in vain.
    obstacle: PortAnswer | Different | Unknown | None = None


def migrated(
    verdict: Verdict, live: Callable[[], Any], convert: Callable[..., Any], policy: Policy
) -> Migration:
    """Excuse what the converter accounts for, if the graphs then agree under every condition."""
    todo = {
        condition: comparison
        for condition, comparison in verdict.comparisons.items()
        if any(one.failed and _is_excusable(one, comparison) for one in comparison.judged)
    }
    if not todo:
        return Migration(verdict)
    from ..relations.port.migration import compare_migrated

    tensors, trials = live(), 0
    # If the graphs agree on unconverted weights too, these trials are only blind to the change.
    is_needed = not verdict.first.checkpoints_load
    for condition, comparison in todo.items():
        run = partial(compare_migrated, comparison.old.graph, comparison.new.graph, tensors)
        try:
            answer = run(convert)
            if not is_needed:
                unconverted = run(dict)
                is_needed = isinstance(unconverted, Different) or bool(unconverted.mismatch)
        except Refused as refused:
            return Migration(verdict, refused.answer)
        except CaptureError:
            if verdict.first.checkpoints_load:  # The snapshot has the new layout already.
                return Migration(verdict)
            raise
        if isinstance(answer, Different):
            return Migration(verdict, answer)
        if found := answer.mismatch:
            return Migration(verdict, replace(answer, mismatch=replace(found, condition=condition)))
        trials += answer.trials
    if not is_needed:
        return Migration(verdict)
    note = d.Migrated(kinds=frozenset({"inert"}), breaks_checkpoints=True, trials=trials)
    done = {condition: _excused(comparison, policy) for condition, comparison in todo.items()}
    first = done.get(None, verdict.first)
    others = {condition: done.get(condition, one) for condition, one in verdict.others.items()}
    first = replace(first, judged=(*first.judged, judge(note, None, policy)))
    return Migration(replace(verdict, first=first, others=others))


def _is_excusable(judged: Judged, comparison: Comparison) -> bool:
    one = judged.difference
    if isinstance(one, d.NodeDifference):
        steers = isinstance(one, d.CheckChanged | d.OutcomeChanged)
        return one.matching is comparison.matching and judged.kinds <= _KINDS and not steers
    return isinstance(one, _OF_WEIGHTS) or (
        isinstance(one, d.TensorChanged) and one.trait in _TRAITS
    )


def _excused(comparison: Comparison, policy: Policy) -> Comparison:
    judged = tuple(
        judge(one.difference, Follows.MIGRATION, policy) if _is_excusable(one, comparison) else one
        for one in comparison.judged
    )
    fails = any(one.failed for one in judged)
    return replace(comparison, judged=judged, outputs=comparison.outputs if fails else Same(0))
