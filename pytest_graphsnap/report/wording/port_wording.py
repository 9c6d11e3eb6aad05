"""Words for a port that is not its reference's equal."""

from __future__ import annotations

from collections.abc import Iterator

from ...relations.port.mismatch import Mismatch, PortAnswer
from ...verify.live.disagreement import Cause, Compared, Unequal, Values
from ..schema import Line
from .place_wording import parting_lines
from .words import count, listed, shorten, source_text

VALUES = {
    Values.RANDOM: "on random weights and the given inputs",
    Values.SMALL: "on small random weights and inputs",
    Values.LARGE: "on large random weights and inputs",
    Values.OWN: "on the reference's own weights and the given inputs",
}
NOUNS = {Compared.RESULT: "output", Compared.GRADIENT: "gradient", Compared.UPDATE: "update"}
_MOST_UNEQUAL = 3


def headline(found: Mismatch) -> str:
    """Return "outputs differ by 0.42, on random weights and the given inputs, in float64"."""
    trial = VALUES[found.values]
    if found.condition:
        trial = f"{found.condition}, on random weights"
    trial += ", in float64" if found.wide else ", in the models' own dtypes"
    if found.raised:
        return f"only the other side raises, {trial}"
    what = found.unequal[0].what
    amount = max(one.amount for one in found.unequal if one.what is what)
    by = f" by {amount:.2g}" if amount else ""
    limit = f" (tolerance {found.tolerance:g})" if found.tolerance else ""
    return f"{NOUNS[what]}s differ{by}{limit}, {trial}"


def lines(answer: PortAnswer, sides: tuple[str, str]) -> list[Line]:
    """Return what differs, the likely causes, and each side's place."""
    found = answer.mismatch
    assert found is not None
    told = [one for one in found.unequal if one.what is found.unequal[0].what]
    said = [*map(_unequal, told[:_MOST_UNEQUAL]), *only_named(told[_MOST_UNEQUAL:])]
    if found.raised:
        said.append(f"{shorten(found.raised)} {source_text(found.raised_at)}".rstrip())
    result = [(" ", text) for text in (*said, *_causes(found), *remarks(answer))]
    for sign, side, parting in (("+", sides[1], found.other), ("-", sides[0], found.reference)):
        if parting:
            first, *others = parting_lines(parting)
            result += [(sign, text) for text in (f"{side} {first}", *others)]
    return result


def only_named(rest: list[Unequal]) -> Iterator[str]:
    if names := [one.name for one in rest]:
        yield f"and {count(len(rest), 'more ' + NOUNS[rest[0].what])}: {listed(names, 2)}"


def _unequal(one: Unequal) -> str:
    name = one.name or "the weights without a namesake"
    subject = name if one.what is Compared.RESULT else f"the {NOUNS[one.what]} of {name}"
    if one.shapes:
        ours, theirs = map(list, one.shapes)
        return f"{subject} is {ours} in the reference and {theirs} in the other"
    if one.in_form:
        return f"{subject} is missing in the {'reference' if one.cause is Cause.EXTRA else 'other'}"
    if one.factor == 0:
        return f"{subject} is zero in the other"
    if one.cause is Cause.SCALED:
        return f"{subject} is {one.factor:.6g} times the reference's"
    return f"{subject} differs by {one.amount:.2g} of its largest element"


def _causes(found: Mismatch) -> Iterator[str]:
    for one in found.misplaced:
        place = one.place or "the converter's result"
        yield f"{place} holds {one.holds}, where {one.expected} is expected"
    if found.unpaired:
        yield (
            f"{listed(found.unpaired, 3)}: no weight of the same name and shape is on both sides, "
            f"so each kept its own values; pass `weights=` to convert the reference's"
        )
    if found.buffers:
        yield (
            f"{listed(found.buffers, 3)}: each side holds other values; if those are state, "
            f"`weights=dict` copies them"
        )
    if found.drew:
        yield (
            f"the run draws random numbers ({found.drew}), and the sides agree only if they draw "
            "in the same order and shapes"
        )
    if found.narrower:
        yield f"the other has weights in {found.narrower}, and a lossy port needs `tolerance=`"
    elif found.only_rounding:
        yield "in float64 the sides agree, so the difference is rounding in the narrower dtype"
    elif found.tolerance and found.other:
        yield "the places are those of the first difference of any size, in float64"
    elif not (found.other or found.reference or found.raised or found.unequal[0].in_form):
        yield "no first difference was found; compare the two by parts, such as one layer"
    if found.passed_before and found.values is not Values.RANDOM:
        yield f"{VALUES[Values.RANDOM]} the sides agree"


def remarks(answer: PortAnswer) -> Iterator[str]:
    """Yield what makes a pass weaker than usual."""
    if answer.not_wide and not (answer.mismatch and answer.mismatch.raised):
        yield not_wide_remark(answer.not_wide)
    if answer.left_out:
        yield f"not compared, since the other returns one tensor: {listed(answer.left_out, 4)}"


def not_wide_remark(error: str) -> str:
    return (
        f"the code cannot run in float64 ({shorten(error)}), so it was compared in its own dtypes, "
        "less closely"
    )
