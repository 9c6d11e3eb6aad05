"""The regions that a node runs in."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias


class Autograd(StrEnum):
    #: These two change what an operation does to gradients.
    NO_GRAD = "no_grad"
    CUSTOM_GRAD = "custom_grad"
    #: These say who ran an operation of a joint graph.
    BACKWARD = "backward"
    CUSTOM_BACKWARD = "custom_backward"
    HOOK = "hook"
    RECOMPUTE = "recompute"


@dataclass(frozen=True, slots=True)
class Autocast:
    dtype: str

    def __str__(self) -> str:
        return f"autocast:{self.dtype}"


Mode: TypeAlias = Autograd | Autocast
#: In the order of their `str`.
Modes: TypeAlias = tuple[Mode, ...]

NO_GRAD, CUSTOM_GRAD, BACKWARD, CUSTOM_BACKWARD, HOOK, RECOMPUTE = Autograd
#: Whose code runs an operation of the backward pass, if not torch's own.
ROLES = frozenset({CUSTOM_BACKWARD, HOOK, RECOMPUTE})


def autocast_in(modes: Modes) -> Autocast | None:
    return next((mode for mode in modes if isinstance(mode, Autocast)), None)
