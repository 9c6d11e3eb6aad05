"""The tensors that a trial may choose, and which values each can have."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from ..graph.model import Entry
from ..graph.types import TensorType

#: The default `ignore_index` of torch's losses.
IGNORED_LABEL = -100


class Role(Enum):
    """The domain of a leaf."""

    ACTIVATION = auto()
    WEIGHT = auto()
    #: Floats from 0 to 1.
    PROBABILITY = auto()
    #: Zeros and ones, in any dtype.
    MASK = auto()
    #: Tokens, labels, positions and counts.
    INTEGER = auto()
    #: Has the values that the relation gives it, in every trial.
    FIXED = auto()


@dataclass(frozen=True, slots=True)
class Leaf:
    """A tensor that both computations read, and that neither computes."""

    type: TensorType
    role: Role
    #: Whether a gradient can flow to it.
    learns: bool = False
    #: Whether it outlives the call, so that a write to it counts as a result.
    held: bool = False
    #: For integers that lie in `range(below)`, as token ids do.
    below: int | None = None
    #: For a mask of integers: the values besides 0 and 1 that the model looks for in it.
    special: tuple[int, ...] = ()
    #: Whether the model can have put an infinity into it.
    masked_out: bool = False
    #: What a witness calls it.
    name: str = ""
    #: For a constant of the model: its row in the table of state, which may tell its values.
    constant: Entry | None = None

    @property
    def is_activation(self) -> bool:
        """Whether it may hold any floats, unlike a mask or a constant."""
        return self.type.floating and self.role not in (Role.MASK, Role.FIXED)
