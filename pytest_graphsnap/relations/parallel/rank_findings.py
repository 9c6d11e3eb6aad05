"""What ranks tell, and what a comparison with the reference found. It does not import torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from ...verify.live.disagreement import Disagreement
from ...verify.live.places import Stack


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


@dataclass(frozen=True)
class RankMismatch(Disagreement):
    breakdown: Breakdown | None = None


@dataclass(frozen=True)
class RankAnswer:
    mismatch: RankMismatch | None
    #: Why the code could not run in float64, if it could not.
    not_wide: str = ""
