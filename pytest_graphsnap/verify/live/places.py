"""Places in live code, as plain data that any process can pickle and any report can word."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


class Frame(NamedTuple):
    file: str
    line: int
    function: str


#: The user's frames, the innermost first.
Stack: TypeAlias = tuple[Frame, ...]


@dataclass(frozen=True, slots=True)
class Place:
    """One operation of a run, and where the user's code asked for it."""

    operation: str
    #: Its result's, such as "[2, 16, 64]".
    shape: str
    module: str
    #: In a backward pass, the frames of the forward operation.
    stack: Stack
    backward: bool = False
    rank: int | None = None


@dataclass(frozen=True)
class Parting:
    """Where one run leaves another for good."""

    #: The first operation whose values the other run does not have.
    first: Place
    #: The last operations on the way to it whose values the other run has, the latest first.
    agreeing: tuple[Place, ...]
    #: The operations between those and `first`, which only moved values or made masks and indices.
    between: tuple[Place, ...]
    #: The held tensors that these operations read, and then those read earlier, the latest first.
    read_here: tuple[str, ...]
    read_earlier: tuple[str, ...]
    #: The position of `first` in its trace.
    step: int
    #: False if the other run has the values of `first` too, so that only their order can differ.
    new_values: bool = True
