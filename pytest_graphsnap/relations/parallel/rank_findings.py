"""What ranks tell, and what a comparison with the reference found. It does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeAlias

from ...verify.live.places import Frame, Parting
from ..port.mismatch import Compared, Values

Stack: TypeAlias = tuple[Frame, ...]


@dataclass(frozen=True)
class Channel:
    """The nth call that each of these ranks makes on a channel belongs with the others' nth."""

    group: str
    #: The members of the group. For a send and its recv, the sender and the receiver.
    ranks: tuple[int, ...]
    #: That of a send and its recv.
    tag: int | None = None

    @property
    def is_collective(self) -> bool:
        return self.tag is None


@dataclass(frozen=True)
class Call:
    """One rank's part in a collective, or a send or a recv."""

    kind: str
    rank: int
    channel: Channel
    stack: Stack
    dtype: str = ""
    #: None where each rank may give another number.
    elements: int | None = None
    reduction: str = ""
    root: int | None = None
    #: For an all_to_all: how many elements it sends to each member, and expects from each.
    sends: tuple[int, ...] = ()
    expects: tuple[int, ...] = ()


@dataclass(frozen=True)
class Conflict:
    """Calls that belong together, and do not fit."""

    calls: tuple[Call, ...]


@dataclass(frozen=True)
class Standstill:
    """Where a rank is when no rank can go on."""

    rank: int
    #: The function of torch's that it waits in, and who called that. "" if it has returned.
    function: str = ""
    stack: Stack = ()
    #: Its first call that another rank has not joined.
    unanswered: Call | None = None


@dataclass(frozen=True)
class Deadlock:
    ranks: tuple[Standstill, ...]


@dataclass(frozen=True)
class Unwaited:
    """A rank used a tensor of an asynchronous call before it had waited for that call."""

    call: Call
    #: Empty if the rank returned the tensor, or left it as a gradient.
    used_at: Stack


@dataclass(frozen=True)
class RankError:
    ranks: tuple[int, ...]
    #: Of the first rank.
    error: str
    traceback: Stack


@dataclass(frozen=True)
class Died:
    rank: int
    exit_code: int | None
    last_call: Call | None


Breakdown: TypeAlias = Conflict | Deadlock | Unwaited | RankError | Died


class Broken(Exception):
    """The ranks did not all get to the end."""

    def __init__(self, breakdown: Breakdown) -> None:
        super().__init__(breakdown)
        self.breakdown = breakdown


class Cause(Enum):
    OTHER_VALUES = auto()
    OTHER_SHAPE = auto()
    #: These ranks have no such tensor.
    MISSING = auto()
    #: The reference has none.
    EXTRA = auto()
    #: No rank has it for some of a weight's elements.
    NOT_HELD = auto()
    #: The ranks' values are the reference's, times the factor.
    SCALED = auto()
    #: The ranks differ, and their sum is the reference's, times the factor.
    PARTIAL_SUM = auto()
    #: A rank has several copies of a weight, and the sum over all copies is the reference's.
    UNTIED = auto()
    #: The ranks differ, and their mean is the reference's.
    NOT_AVERAGED = auto()


@dataclass(frozen=True)
class Wrong:
    """One tensor of the reference's that the ranks do not have."""

    what: Compared
    name: str
    cause: Cause
    ranks: tuple[int, ...] = ()
    #: The largest difference, as a share of the largest element. Or the share that is not held.
    amount: float = 0.0
    factor: float = 1.0
    #: The reference's, and the first rank's.
    shapes: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class RankMismatch:
    values: Values
    wide: bool
    breakdown: Breakdown | None = None
    wrong: tuple[Wrong, ...] = ()
    #: The first operation that differs, on each side.
    on_ranks: Parting | None = None
    in_reference: Parting | None = None
    #: An operator that drew random numbers.
    drew: str = ""
    #: A dtype that the ranks cast to, and that holds less than the reference's.
    narrower: str = ""
    #: Whether ranks that are over `tolerance=` agree once they run in float64.
    only_rounding: bool = False


@dataclass(frozen=True)
class RankAnswer:
    mismatch: RankMismatch | None
    #: Why the code could not run in float64, if it could not.
    not_wide: str = ""
