"""Sizes that only went along with an operand's are judged through what changed that operand."""

from __future__ import annotations

from ..differences import (
    ArgumentChanged,
    Difference,
    NodeDifference,
    retypes_an_input,
)
from ..evidence import Follows


def following_sizes(found: list[Difference]) -> dict[Difference, Follows]:
    """Allowing other inputs must not let a call's sizes through, so then those are judged too."""
    resized = any(map(retypes_an_input, found))
    return {
        one: Follows.SIZES
        for one in found
        if isinstance(one, NodeDifference)
        and one.inherited
        and not (resized and isinstance(one, ArgumentChanged))
    }
