"""Words for what evaluation found."""

from __future__ import annotations

import math

from ...diff.evidence import Evaluated
from ...verify.answer import Answer, Aspect, Case, Different, Reason, Same, Unknown
from .words import count

_CASES = {
    Case.SMALL: "only for values around {:.0e}",
    Case.LARGE: "only beyond {:,.0f} or so",
    Case.OFFSET: "only for values with an offset of {:,.0f}",
    Case.NAMED: "only for values at or next to {:,.10g}",
    Case.MIXED: "only for values of very different sizes",
    Case.ZEROS: "only for zeros or ties",
    Case.NOT_FINITE: "only for NaN or infinity",
    Case.MASKED_OUT: "only where the model has made an infinity",
    Case.STRIDED: "only for a tensor that is not contiguous",
    Case.FULL_MASK: "only for a mask without padding",
    Case.LEFT_PADDING: "only for a mask with left padding",
    Case.HOLES: "only for a mask with holes",
    Case.EMPTY_ROW: "only for a mask with an empty row",
    Case.EMPTY_MASK: "only for a mask that is all zeros",
    Case.OTHER_INTEGERS: "only for other integers",
    Case.NEGATIVE: "only for negative integers",
    Case.SORTED: "for example if all rows have their largest value in one place",
    Case.IGNORED_LABELS: "for example with labels of -100",
    Case.GIVEN: "on this test's own inputs and weights",
    Case.TRAINING: "only in train mode, where dropout is on",
}
_ASPECTS = {
    Aspect.SHAPES: "outputs differ in shape or type",
    Aspect.GRADIENTS: "outputs are the same: it changes gradients only",
    Aspect.RAISES: "it now raises",
    Aspect.WRITES: "what it writes to the inputs or the model differs",
    Aspect.DRAWS: "it draws other random numbers, which shifts all later draws",
    Aspect.BRANCH: "a branch or a check goes another way",
    Aspect.ALIASING: "a result is, or is no longer, the same tensor as one that the caller holds",
    Aspect.STRIDES: "it lies in memory in another way, which a later operation reads",
    Aspect.BREAKS_BACKWARD: "it overwrites a tensor that autograd keeps, so backward would raise",
    Aspect.OVERFLOW: "equal in exact arithmetic, but it now overflows or gives NaN",
    Aspect.CANCELLATION: "equal in exact arithmetic, but it loses accuracy to cancellation",
    Aspect.LOWER_PRECISION: "equal in exact arithmetic, but it lost an upcast or rounds more",
    Aspect.HIGHER_PRECISION: "equal in exact arithmetic, but it now computes in another precision",
    Aspect.FINGERPRINTS: "outputs or gradients differ from the stored fingerprints",
}
_REASONS = {
    Reason.TURNED_OFF: "evaluation is turned off",
    Reason.NO_TORCH: "evaluation needs torch; install it with `pip install torch`",
    Reason.NO_MEMORY: "evaluation needs torch, and too little memory is left for it; allow more",
    Reason.NOT_PURE: "{subject} cannot be evaluated",
    Reason.TOO_LARGE: "the region is too large to evaluate; pin a smaller configuration too",
    Reason.OUT_OF_BUDGET: "evaluation used up its budget",
    Reason.CANNOT_RUN: "no trial that {subject} accepts could be made",
    Reason.BLIND: "the trials agree, but at these sizes they cannot see all that {subject} does",
    Reason.UNKNOWN_CONSTANT: "it reads a constant whose values are not stored",
    Reason.CUSTOM_GRADIENT: "an autograd.Function's gradient is not stored; pass `backward=True`",
    Reason.MEMORY_LAYOUT: "they may depend on how a tensor lies in memory",
    Reason.OTHER_AUTOCAST: "it may compute in other dtypes under another device's autocast",
    Reason.NOT_AT_THE_END: "a step differs, but on ordinary values what is returned does not",
    Reason.OTHER_WEIGHTS: "the two models do not take the same weights and constants",
    Reason.OTHER_INPUTS: "the inputs differ",
    Reason.NOT_COMPARED: "evaluation cannot speak to this kind of change",
}


def outputs_word(answer: Answer) -> str:
    return {Same: "same", Different: "differ", Unknown: "unknown"}[type(answer)]


def results_text(answer: Answer, whose: str = "outputs") -> str:
    if isinstance(answer, Same):
        return "outputs are the same"
    if isinstance(answer, Unknown):
        plain = "a threshold or a table" if answer.reason is Reason.BLIND else "an operation"
        subject = f"`{answer.subject}`" if answer.subject else plain
        return (
            f"whether outputs differ is unknown: {_REASONS[answer.reason].format(subject=subject)}"
        )
    text = _ASPECTS.get(answer.aspect) or f"{whose} {_distance(answer.amount)}"
    case = _CASES.get(answer.case, "").format(answer.magnitude)
    return f"{text}, {case}" if case else text


def _distance(amount: float) -> str:
    if not math.isfinite(amount):
        return "differ: one side overflows, underflows or gives NaN"
    return f"differ by {amount:.0e}".replace("e-0", "e-").replace("e+00", "")


def evidence_text(evidence: Evaluated) -> str:
    answer, cost = evidence.answer, evidence.cost
    if cost:
        more = [f"{cost.flops:.0%} more FLOPs"] * bool(cost.flops)
        more += [f"a largest tensor {cost.largest:.1f} times the size"] * bool(cost.largest)
        return f"it computes the same, at a higher cost: {' and '.join(more)}"
    if not isinstance(answer, Same):
        return results_text(answer, "its results")
    if not answer.trials:
        return "rewritten: the same operations on the same operands"
    shrunk = ", on shortened axes" * answer.shrunk
    return f"rewritten: computes the same in {count(answer.trials, 'trial')} in float64{shrunk}"
