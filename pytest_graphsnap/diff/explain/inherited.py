"""Sizes that only went along with an operand's are judged through what changed that operand."""

from __future__ import annotations

from collections.abc import Iterable

from ..differences import ArgumentChanged, Difference, InputChanged, NodeDifference
from ..evidence import Follows


def inputs_resized(found: Iterable[Difference]) -> bool:
    return any(isinstance(one, InputChanged) and one.before and one.after for one in found)


def following_sizes(found: list[Difference]) -> dict[Difference, Follows]:
    """Allowing other inputs must not let a call's sizes through, so then those are judged too."""
    resized = inputs_resized(found)
    return {
        one: Follows.SIZES
        for one in found
        if isinstance(one, NodeDifference)
        and one.inherited
        and not (resized and isinstance(one, ArgumentChanged))
    }
