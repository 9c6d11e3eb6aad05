"""The few functions that a snapshot file defines for itself, so that it needs only torch."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

#: Helpers that are nodes, helpers that build an argument, and helpers that open a region.
OPERATIONS = frozenset(
    {"branch", "expect", "keep", "escape", "gap", "opaque", "subgraph", "accumulate", "gradient"}
    | {"collective", "seeded", "wait", "assign", "getattr", "len", "int", "float", "round"}
    | {"accepts", "gradient_norm"}
)
BUILDERS = frozenset(
    {"slice", "complex", "group", "group_name", "boxed_group", "reduce_op", "distributed", "mesh"}
)
#: The call of a plain name, in reversed text. A search that starts at a fixed character is fast.
_CALL_BACKWARDS = re.compile(r"\((\w++)(?!\.)")


@cache
def sources() -> dict[str, str]:
    """Return each helper's source by name."""
    text = Path(__file__).with_name("helpers.txt").read_text(encoding="utf-8")
    return {
        part.split()[1].partition("(")[0].rstrip(":"): part for part in text.strip().split("\n\n\n")
    }


def mentions(code: str, start: str) -> bool:
    """Return whether a name in the code starts so. A regular expression is much slower."""
    at = code.find(start)
    while at > 0 and (code[at - 1].isalnum() or code[at - 1] in "._"):
        at = code.find(start, at + 1)
    return at >= 0


def needed_by(code: str) -> list[str]:
    """Return the source of each helper that this code uses."""
    called = {name[::-1] for name in _CALL_BACKWARDS.findall(code[::-1])}
    if mentions(code, "SIZE."):
        called.add("SIZE")
    if "gradients" in called:
        called.add("gradient")
    if called & {"group_name", "boxed_group"}:
        called.add("group")
    return [source for name, source in sources().items() if name in called]
