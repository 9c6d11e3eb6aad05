"""Compares nested settings, such as an optimizer's, and gives the path to each that differs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Unequal(NamedTuple):
    #: Such as "betas[1]".
    path: str
    #: None on a side that lacks it.
    before: Any
    after: Any
    on_both_sides: bool


def unequal_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Unequal]:
    """Yield the innermost values that differ, sorted by path. Equal numbers of two types agree."""
    if old == new:
        return
    from deepdiff import DeepDiff  # It takes a tenth of a second to import.
    from deepdiff.helper import notpresent

    found = DeepDiff(
        dict(old),
        dict(new),
        view="tree",
        zip_ordered_iterables=True,
        threshold_to_diff_deeper=0,
        ignore_private_variables=False,
        ignore_nan_inequality=True,
    )
    levels = (level for same_type in found.values() for level in same_type)
    for level in sorted(levels, key=lambda level: level.path(output_format="list")):
        if level.t1 != level.t2:
            key, *steps = level.path(output_format="list")
            before, after = (None if side is notpresent else side for side in (level.t1, level.t2))
            both = level.t1 is not notpresent and level.t2 is not notpresent
            yield Unequal(key + "".join(f"[{step!r}]" for step in steps), before, after, both)
