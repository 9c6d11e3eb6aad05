"""The autograd and autocast contexts that a node runs in."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias


class Autograd(StrEnum):
    #: These two change gradients. CUSTOM_GRAD is the forward of an autograd.Function.
    NO_GRAD = "no_grad"
    CUSTOM_GRAD = "custom_grad"
    #: These say who ran an operation of a joint graph.
    BACKWARD = "backward"
    CUSTOM_BACKWARD = "custom_backward"
    HOOK = "hook"
    RECOMPUTE = "recompute"
    #: The inside of a custom operator, which is compared although nothing reads it.
    KERNEL = "kernel"


@dataclass(frozen=True, slots=True)
class Autocast:
    dtype: str

    def __str__(self) -> str:
        return f"autocast:{self.dtype}"


@dataclass(frozen=True, slots=True)
class OtherAutocast(Autocast):
    """An autocast for another device than the run's, as `autocast("cuda")` on a CPU.

    It changes nothing in the recorded run. `dtype` is OFF where the code says `enabled=False`.
    """

    device: str

    def __str__(self) -> str:
        return f"{self.device} autocast: {self.dtype}"

    @staticmethod
    def parse(text: str) -> OtherAutocast | None:
        """Return the mode whose `str` this is, if it is one."""
        found = re.fullmatch(r"(\w{1,40}) autocast: (\w{1,40})", text, re.ASCII)
        return found and OtherAutocast(found[2], found[1])


OFF = "off"
#: Stands for `autocast(x.device.type, enabled=False)`, which holds on whatever device the run is.
OFF_ANYWHERE = OtherAutocast(OFF, "any")

Mode: TypeAlias = Autograd | Autocast
#: In the order of their `str`.
Modes: TypeAlias = tuple[Mode, ...]

NO_GRAD, CUSTOM_GRAD, BACKWARD, CUSTOM_BACKWARD, HOOK, RECOMPUTE, KERNEL = Autograd
#: Whose code runs an operation of the backward pass, if not torch's own.
ROLES = frozenset({CUSTOM_BACKWARD, HOOK, RECOMPUTE})


def autocast_in(modes: Modes) -> Autocast | None:
    """Return the autocast that was in force in the recorded run."""
    return next((mode for mode in modes if type(mode) is Autocast), None)


def autocast_elsewhere(modes: Modes) -> bool:
    """Return whether a node would run in another dtype on another device."""
    return any(type(mode) is OtherAutocast and mode.dtype != OFF for mode in modes)
