"""Sums up what the differences do to the model's results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from ..graph import ops
from ..graph.model import Entry
from ..graph.modes import BACKWARD
from ..verify.answer import Answer, Aspect, Different, Reason, Same, Unknown, is_plain
from .differences import (
    Added,
    Difference,
    FocusChanged,
    NodeDifference,
    OutputChanged,
    Removed,
    Reordered,
    SampleDiverged,
    TensorCameOrWent,
    TensorChanged,
    Trait,
    retypes_an_input,
)
from .evidence import Evaluated
from .judge import Judged, Status

#: After these, the two models cannot be given the same weights or values.
_OTHER_WEIGHTS = (Trait.SHAPE, Trait.DTYPE, Trait.VALUES, Trait.KNOWN, Trait.TIED, Trait.UNTIED)


def outputs_of(judged: Iterable[Judged], measure: Callable[[], Answer]) -> Answer:
    """Return what happens to the outputs.

    `measure` runs both models whole, and is called only once a region is known to differ.
    """
    real = [one for one in judged if one.status is not Status.EXPLAINED and one.is_real]
    if _regrouped([one.difference for one in real]):
        return Unknown(Reason.REGROUPED)  # A trial would give the sides unrelated weights.
    found = [(effect_of(one), one.failed) for one in real]
    witnesses = [(answer, failed) for answer, failed in found if isinstance(answer, Different)]
    unknown = next((answer for answer, _ in found if isinstance(answer, Unknown)), None)
    first, _ = min(witnesses, key=lambda pair: _rank(*pair), default=(None, False))
    if first is None or (first.aspect is Aspect.GRADIENTS and unknown):
        return unknown or Same(0)
    return _at_the_end(first, [witness for witness, _ in witnesses], measure)


def _at_the_end(
    first: Different, witnesses: list[Different], measure: Callable[[], Answer]
) -> Answer:
    """Return how far the whole model's outputs move, or else the `first` witness of a region.

    If ordinary values leave the outputs alone, return a witness on rarer ones, or `Unknown`.
    """
    whole = measure() if first.aspect in (Aspect.VALUES, Aspect.SHAPES) else None
    if isinstance(whole, Same):  # What ordinary values do to a region does not reach the outputs.
        rare = (witness for witness in witnesses if not is_plain(witness))
        return next(rare, Unknown(Reason.NOT_AT_THE_END))
    return whole if isinstance(whole, Different) and whole.at_outputs else first


def _regrouped(found: list[Difference]) -> bool:
    """Return whether parameters gave way to others of other shapes, with as many elements."""
    gone, new = list[Entry](), list[Entry]()
    for one in found:
        if isinstance(one, TensorCameOrWent):
            (new if one.added else gone).append(one.entry)
        elif isinstance(one, TensorChanged) and one.trait is Trait.SHAPE:
            gone.append(one.before)
            new.append(one.after)
    before, after = (
        [e.type for e in side if e.kind == "param" and e.type and not e.tied]
        for side in (gone, new)
    )
    reshaped = Counter(t.shape for t in before) != Counter(t.shape for t in after)
    return reshaped and sum(t.numel for t in before) == sum(t.numel for t in after)


def _rank(witness: Different, failed: bool) -> tuple[bool, bool, bool, int, int]:
    """Rank other values first, then what fails, and among that other gradients last."""
    aspect = witness.aspect
    of_values, of_gradients = aspect in (Aspect.VALUES, Aspect.SHAPES), aspect is Aspect.GRADIENTS
    return not of_values, not (of_values or failed), of_gradients, aspect.value, witness.case.value


def effect_of(judged: Judged) -> Answer | None:
    """Return what one difference does where it is, or None if it cannot change a result."""
    difference = judged.difference
    if isinstance(judged.evidence, Evaluated):
        answer = judged.evidence.answer
        backward = isinstance(difference, NodeDifference) and BACKWARD in difference.node.modes
        if backward and isinstance(answer, Different) and answer.aspect is Aspect.VALUES:
            return replace(answer, aspect=Aspect.GRADIENTS)
        return answer
    if isinstance(difference, Added | Removed | Reordered) and ops.draws(difference.node):
        return Different(Aspect.DRAWS)
    if isinstance(difference, SampleDiverged):
        return Different(Aspect.FINGERPRINTS)
    if isinstance(difference, TensorChanged) and difference.trait is Trait.REACHED:
        return Different(Aspect.GRADIENTS)
    if isinstance(difference, TensorChanged) and difference.trait in _OTHER_WEIGHTS:
        return Unknown(Reason.OTHER_WEIGHTS)
    if retypes_an_input(difference):
        return Unknown(Reason.OTHER_INPUTS)
    return Unknown(Reason.NOT_COMPARED) if _may_change_results(difference) else None


def _may_change_results(difference: Difference) -> bool:
    if isinstance(difference, OutputChanged):
        return "compute" in difference.kinds
    return isinstance(difference, NodeDifference | FocusChanged) or "compute" in difference.kinds
