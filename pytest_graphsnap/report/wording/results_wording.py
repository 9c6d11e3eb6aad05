"""Words for what evaluation found."""

from __future__ import annotations

import math

from ...diff.evidence import Cost
from ...graph.snapshot import Snapshot
from ...verify.answer import Answer, Aspect, Case, Different, Reason, Same, Unknown
from ..schema import Effect
from .words import count, listed

#: Stands for an amount that is not finite, which JSON cannot hold.
_ENDLESS = 1e99
_MOST_SHAPES = 2
#: A witness is one example. Other values may show the difference too.
_CASES = {
    Case.SMALL: "values around {:.0e}",
    Case.LARGE: "values around {:,.0f}",
    Case.OFFSET: "values with an offset of {:,.0f}",
    Case.NAMED: "values at or next to {:,.10g}",
    Case.ONE_NEGATIVE: "a tensor that is negative throughout",
    Case.MIXED: "values of very different sizes",
    Case.ZEROS: "zeros or ties",
    Case.NOT_FINITE: "NaN or infinity",
    Case.MASKED_OUT: "an infinity that the model has made",
    Case.STRIDED: "a tensor that is not contiguous",
    Case.FULL_MASK: "a mask without padding",
    Case.LEFT_PADDING: "a mask with left padding",
    Case.HOLES: "a mask with holes",
    Case.EMPTY_ROW: "a mask with an empty row",
    Case.EMPTY_MASK: "a mask that is all zeros",
    Case.OTHER_INTEGERS: "other integers",
    Case.NEGATIVE: "negative integers",
    Case.TRAINING: "dropout on, as in train mode",
}
_ASPECTS = {
    Aspect.SHAPES: "{whose} differ in shape or type",
    Aspect.GRADIENTS: "it changes gradients only",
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
    Reason.OUT_OF_BUDGET: "evaluation used up its budget; accept a few changes at a time",
    Reason.CANNOT_RUN: "{subject} raised or gave NaN in too many trials",
    Reason.BLIND: "no trial at these sizes could show all that {subject} does",
    Reason.UNKNOWN_CONSTANT: "it reads a constant whose values are not stored",
    Reason.CUSTOM_GRADIENT: "an autograd.Function's gradient is not stored; pass `backward=True`",
    Reason.MEMORY_LAYOUT: "they may depend on how a tensor lies in memory",
    Reason.OTHER_AUTOCAST: "it may compute in other dtypes under another device's autocast",
    Reason.NOT_AT_THE_END: "a step differs, but on ordinary values what is returned does not",
    Reason.OTHER_WEIGHTS: "the two models do not take the same weights and constants",
    Reason.REGROUPED: "weights were fused, split or transposed; pass `migrate=` with a function "
    "from the old `state_dict` to the new",
    Reason.OTHER_INPUTS: "the inputs differ",
    Reason.OTHER_CONDITIONS: "they could not be compared under every condition",
    Reason.NOT_COMPARED: "this kind of change is not evaluated",
}


def outputs_word(answer: Answer) -> str:
    return {Same: "same", Different: "differ", Unknown: "unknown"}[type(answer)]


def of_model(answer: Answer) -> Effect:
    """Word what all changes together do to the outputs."""
    if isinstance(answer, Same):
        return Effect("same", "outputs are the same")
    if isinstance(answer, Unknown):
        return _unknown(answer)
    if answer.at_outputs or answer.aspect not in (Aspect.VALUES, Aspect.SHAPES):
        return _different(answer, "outputs")
    # The values of the trial were made up, so the model's outputs may be off by another amount.
    return _different(answer, "outputs can differ: in a trial, a changed step's results")


def of_region(answer: Answer, cost: Cost | None, sizes: str) -> Effect:
    """Word what one edit does where it is. `sizes` says where a pass holds."""
    if isinstance(answer, Different):
        return _different(answer, "its results")
    if isinstance(answer, Unknown):
        return _unknown(answer)
    if cost:
        more = [f"{cost.flops:.0%} more FLOPs"] if cost.flops else []
        if cost.largest:
            more.append(f"a largest tensor {cost.largest:.1f} times the size")
        text = f"it computes the same, at a higher cost: {' and '.join(more)}"
        return Effect("same", text, "cost", cost.flops)
    how = "the same operations on the same operands"
    if answer.trials:
        how = f"computes the same in {count(answer.trials, 'trial')} in float64"
    if answer.shrunk:
        how += ", on shortened axes"
    return Effect("same", f"rewritten: {how}{sizes}", "same")


def sizes_tried(snapshot: Snapshot) -> str:
    """Return the end of a note on a rewrite: the sizes that it was recorded at, without `vary=`."""
    inputs = (node for node in snapshot.graph.nodes if node.op == "input")
    shapes = list(dict.fromkeys(str(list(node.shape)) for node in inputs if node.shape))
    if snapshot.varied or not shapes:
        return ""
    return f", for inputs of size {listed(shapes, _MOST_SHAPES)}; `vary=True` tries others"


def _unknown(answer: Unknown) -> Effect:
    plain = "a threshold or a table" if answer.reason is Reason.BLIND else "an operation"
    why = _REASONS[answer.reason].format(subject=f"`{answer.subject}`" if answer.subject else plain)
    return Effect("unknown", f"whether outputs differ is unknown: {why}", why)


def _different(answer: Different, whose: str) -> Effect:
    if answer.aspect in _ASPECTS:
        text = _ASPECTS[answer.aspect].format(whose=whose)
    elif math.isfinite(answer.amount):
        text = f"{whose} differ by " + f"{answer.amount:.0e}".replace("e-0", "e-").removesuffix(
            "e+00"
        )
    else:
        text = f"{whose} differ: one side overflows, underflows or gives NaN"
    if answer.subject:
        text += f" (`{answer.subject}`)"
    if answer.case in _CASES:
        case = _CASES[answer.case].format(answer.magnitude)
        text += f", for example with {case}" + (" in the weights" if answer.of_weights else "")
    amount = answer.amount if answer.amount < _ENDLESS else _ENDLESS
    kind = f"{answer.aspect.name} {answer.case.name}"
    return Effect("differ", text, kind, amount, answer.at_outputs)
