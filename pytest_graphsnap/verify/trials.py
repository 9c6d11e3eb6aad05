"""Which trials a relation is put through. A trial describes values; samples.py makes them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .answer import Case
from .leaves import Leaf, Role

#: The masks that ordinary batches have, besides padding on the right.
PADDED = (Case.FULL_MASK, Case.LEFT_PADDING, Case.HOLES, Case.EMPTY_ROW)
NOT_FINITE = (Case.NOT_FINITE, Case.MASKED_OUT)
#: The turn of `Case.NOT_FINITE` in which a whole row is minus infinity.
WHOLE_ROW = 3
_SIGNED, _MOST_NEGATED = (Role.ACTIVATION, Role.WEIGHT), 6
_MAGNITUDES = (1e-15, 1e-7, 1e-3, 30, 1e3, 1e6)
#: In float16 one side may overflow only a little sooner than the other.
_FLOAT16_MAGNITUDES = tuple(2.0**power for power in range(2, 16))
#: A leaf with fewer elements cannot hold all the special values of one trial.
FEW_ELEMENTS = 12


@dataclass(frozen=True)
class Trial:
    """A recipe for the values of all leaves."""

    case: Case
    magnitude: float = 0.0
    #: Whether the case applies to the weights, and not to the activations.
    of_weights: bool = False
    #: Keeps roots and logarithms real.
    positive: bool = False
    #: For the leaves that the case is not about: a kind of mask, and a bound for integers.
    mask: Case = Case.ORDINARY
    bound: int = 2
    seed: int = 0
    #: Tells several trials of one case apart, as in which special value comes first.
    turn: int = 0
    #: The share of an integer leaf that holds the special value, as padding does.
    share: float = 0.0
    #: The index of a leaf that has ordinary values whatever the case.
    but_for: int | None = None
    #: The index of the only leaf that the case applies to.
    only: int | None = None
    #: The index of a leaf whose signs are flipped.
    negated: int | None = None

    @property
    def on_kinks(self) -> bool:
        """Whether elements sit exactly on kinks and ties, where gradients are a convention."""
        return self.case in (Case.ZEROS, Case.NAMED, Case.NOT_FINITE)

    @property
    def is_extreme(self) -> bool:
        """Whether floats are so far from 1 that functions of them saturate or underflow."""
        return self.case in (Case.SMALL, Case.LARGE, Case.OFFSET, Case.MIXED)


@dataclass(frozen=True)
class Hints:
    """What is known of the two computations, so that trials can aim at it."""

    #: The numbers that they name.
    numbers: tuple[float, ...] = ()
    #: What integers may have to stay below in order to be indices, in the order to try.
    bounds: tuple[int, ...] = (2,)
    #: Whether they have kinks or steps, as `clamp` and `floor` do.
    piecewise: bool = False
    #: Whether they pick by order, as `topk` does. torch does not promise which of a tie.
    picks: bool = False
    #: Whether a step has so few elements that one trial is unlikely to hit its edge.
    few_steps: bool = False
    tests_non_finite: bool = False
    #: Whether they have a loss, which may leave out some labels.
    loss: bool = False
    reads_strides: bool = False
    #: Whether they have a dropout that is off.
    dropout: bool = False
    #: Whether a check in them may rule a trial out, so that other seeds are worth trying.
    guarded: bool = False
    float16: bool = False


def plain_trials(leaves: Sequence[Leaf]) -> list[Trial]:
    """Return trials like an ordinary batch: random values, under each usual kind of mask."""
    masks = PADDED if any(leaf.role is Role.MASK for leaf in leaves) else ()
    return [Trial(case) for case in (Case.ORDINARY, *masks)]


def hostile_trials(leaves: Sequence[Leaf], hints: Hints) -> list[Trial]:
    """Return the trials that look for any difference, the most ordinary first."""
    roles = {leaf.role for leaf in leaves}
    few = hints.piecewise and any(leaf.type.numel < FEW_ELEMENTS for leaf in leaves)
    turns = range(6 if few or hints.few_steps else 1)
    found = [Trial(Case.ORDINARY, turn=turn) for turn in turns]
    if Role.MASK in roles:
        found += [Trial(case) for case in (*PADDED, Case.EMPTY_MASK)]
        found += [Trial(Case.HOLES, turn=1)]
    if Role.INTEGER in roles:
        found += _integer_trials(hints, turns)
    if any(leaf.is_activation for leaf in leaves):
        found += [Trial(Case.ORDINARY, positive=True), Trial(Case.STRIDED)]
    if roles & {Role.ACTIVATION, Role.PROBABILITY}:
        found += _float_trials(hints, turns, of_weights=False)
    if Role.WEIGHT in roles:
        found += _float_trials(hints, turns, of_weights=True)
    return [*found, *_hinted_trials(leaves, hints)]


def _hinted_trials(leaves: Sequence[Leaf], hints: Hints) -> Iterator[Trial]:
    if hints.reads_strides:  # Where operands lie differently, the first sets the result's layout.
        yield from (Trial(Case.STRIDED, but_for=at) for at in range(len(leaves)))
    if hints.piecewise:  # Makes whole rows of a product or a difference negative.
        signed = [at for at, leaf in enumerate(leaves) if leaf.role in _SIGNED][:_MOST_NEGATED]
        yield from (Trial(Case.ONE_NEGATIVE, positive=True, negated=at) for at in signed)
    if hints.tests_non_finite:  # Beside infinities in every leaf, all would be NaN.
        floats = (at for at, leaf in enumerate(leaves) if leaf.role is Role.ACTIVATION)
        yield from (Trial(Case.NOT_FINITE, turn=WHOLE_ROW, only=at) for at in floats)
    for number in sorted({number for leaf in leaves for number in leaf.special}):
        yield from (Trial(Case.NAMED, number, share=share) for share in (0.5, 1.0))
    if any(leaf.masked_out for leaf in leaves):
        yield from (Trial(Case.MASKED_OUT, turn=turn) for turn in range(3))
    if hints.dropout:
        yield Trial(Case.TRAINING)


def _integer_trials(hints: Hints, turns: range) -> Iterator[Trial]:
    numbers = hints.numbers
    yield from (Trial(Case.OTHER_INTEGERS, size) for size in (0, 1, 2, 3))
    for share in (0.5, 1.0):
        if hints.loss:
            yield Trial(Case.IGNORED_LABELS, share=share)
        yield from (Trial(Case.NAMED, number, share=share) for number in numbers)
    yield from (Trial(Case.NAMED, number, turn=turn) for number in numbers for turn in turns)
    yield from (Trial(Case.OTHER_INTEGERS, size) for size in (1e3, 1e6, 1e9))
    yield from (Trial(Case.NEGATIVE, size) for size in (1, 1e3))


def _float_trials(hints: Hints, turns: range, of_weights: bool) -> Iterator[Trial]:
    sizes = {abs(number) for number in hints.numbers if not 0.1 <= abs(number) <= 10}
    sizes |= {math.sqrt(size) for size in sizes if size < 1e-20}  # An epsilon beside a square.
    sizes.update(_MAGNITUDES, _FLOAT16_MAGNITUDES if hints.float16 else ())
    for size in sorted(sizes, key=lambda size: (size > 1, abs(math.log(size)))):
        yield Trial(Case.LARGE if size > 1 else Case.SMALL, size, of_weights)
    yield from (Trial(Case.ZEROS, size, of_weights) for size in (2, 1, 0))
    yield from (Trial(Case.ZEROS, 1, of_weights, turn=turn) for turn in turns[1:])
    yield from (Trial(Case.OFFSET, offset, of_weights) for offset in (1e3, -10))
    yield from (Trial(Case.MIXED, 0, of_weights, turn=turn) for turn in range(2))
    if hints.piecewise:
        yield from (Trial(Case.SORTED, 0, of_weights, turn=turn) for turn in range(2))
    if hints.tests_non_finite:
        yield from (
            Trial(Case.NOT_FINITE, 0, of_weights, turn=turn) for turn in range(WHOLE_ROW + 1)
        )
    for number in hints.numbers:
        yield from (Trial(Case.NAMED, number, of_weights, turn=turn) for turn in turns)
