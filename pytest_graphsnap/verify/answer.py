"""What evaluation finds: same, different with a witness, or unknown with a reason."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias


class Case(Enum):
    """The kind of values that a trial is made of."""

    ORDINARY = auto()
    #: These come with a magnitude.
    SMALL = auto()
    LARGE = auto()
    OFFSET = auto()
    NAMED = auto()
    #: Floats.
    MIXED = auto()
    ZEROS = auto()
    NOT_FINITE = auto()
    #: Only where the model itself can have made an infinity.
    MASKED_OUT = auto()
    STRIDED = auto()
    #: Masks.
    FULL_MASK = auto()
    LEFT_PADDING = auto()
    HOLES = auto()
    EMPTY_ROW = auto()
    EMPTY_MASK = auto()
    #: Other integers.
    OTHER_INTEGERS = auto()
    NEGATIVE = auto()
    #: Ordinary values, with dropout at work.
    TRAINING = auto()
    #: Floats that rise or fall along each row, so that every row has its largest in one place.
    SORTED = auto()
    #: Floats that are negative throughout one leaf, and positive in the others.
    ONE_NEGATIVE = auto()
    #: Integers of which some or all are -100, the label that torch's losses leave out.
    IGNORED_LABELS = auto()
    #: The test's own inputs and weights.
    GIVEN = auto()


class Aspect(Enum):
    """In what the two sides disagree."""

    VALUES = auto()
    SHAPES = auto()
    GRADIENTS = auto()
    RAISES = auto()
    WRITES = auto()
    DRAWS = auto()
    BRANCH = auto()
    ALIASING = auto()
    STRIDES = auto()
    BREAKS_BACKWARD = auto()
    #: These are the same in exact arithmetic.
    OVERFLOW = auto()
    CANCELLATION = auto()
    LOWER_PRECISION = auto()
    HIGHER_PRECISION = auto()
    #: Not from a trial: those that `numerics=` stored.
    FINGERPRINTS = auto()


class Reason(Enum):
    TURNED_OFF = auto()
    NO_TORCH = auto()
    NO_MEMORY = auto()
    NOT_PURE = auto()
    TOO_LARGE = auto()
    OUT_OF_BUDGET = auto()
    CANNOT_RUN = auto()
    #: The trials cannot tell whether a number, an argument or an axis matters.
    BLIND = auto()
    UNKNOWN_CONSTANT = auto()
    CUSTOM_GRADIENT = auto()
    MEMORY_LAYOUT = auto()
    #: The sides differ in an autocast for another device, or in a cast that matters under one.
    OTHER_AUTOCAST = auto()
    #: These are said of a whole comparison.
    NOT_AT_THE_END = auto()
    OTHER_WEIGHTS = auto()
    REGROUPED = auto()
    OTHER_INPUTS = auto()
    OTHER_CONDITIONS = auto()
    NOT_COMPARED = auto()


@dataclass(frozen=True, slots=True)
class Same:
    #: 0 if both sides are the same operations on the same operands, and nothing had to run.
    trials: int
    #: Whether long axes were shortened.
    shrunk: bool = False
    #: The FLOPs of the old and the new side in the first trial.
    flops: tuple[int, int] = (0, 0)


@dataclass(frozen=True, slots=True)
class Different:
    aspect: Aspect
    case: Case = Case.ORDINARY
    magnitude: float = 0.0
    #: The largest difference, as a share of the largest value.
    amount: float = 0.0
    #: Whether the weights had the `case` and the `magnitude`, and the activations were ordinary.
    of_weights: bool = False
    #: Whether this was seen in the model's outputs, computed from its inputs, weights and real
    #: constants. If not, it was seen in the results of one region.
    at_outputs: bool = False
    #: The tensor that is written to, or whose gradient differs, if it is an input or the model's.
    subject: str = ""


@dataclass(frozen=True, slots=True)
class Unknown:
    reason: Reason
    #: The operation, the number or the argument that it is about.
    subject: str = ""


Answer: TypeAlias = Same | Different | Unknown


class Refused(Exception):
    """Ends an evaluation with the answer `Unknown`."""

    def __init__(self, reason: Reason, subject: str = "") -> None:
        self.answer = Unknown(reason, subject)


def is_plain(answer: Answer) -> bool:
    """Whether ordinary values give other results."""
    if not isinstance(answer, Different):
        return False
    return answer.case is Case.ORDINARY and answer.aspect in (Aspect.VALUES, Aspect.SHAPES)
