"""Compares the arguments of two matched nodes."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from typing import Any

from ..graph.digest import CONSTANT_RTOL, same_constant, tolerance
from ..graph.node import Node
from ..graph.syntax import value_text
from ..graph.values import Value
from ..text.annotation import parse_digest
from .equivalence import flat_numbers
from .side import shorten

_WHOLE_NUMBER = re.compile(r"(?<![\w.])(?<!\de)(?<!\de[-+])-?\d+(?![\w.])")
SIZE_KEYS = {
    "shape",
    "size",
    "split_size_or_sections",
    "normalized_shape",
    "output_size",
    "repeats",
}


def close_constants(a: Node, b: Node) -> bool:
    """Whether two written-out constants differ by no more than machines do."""
    if a.op != b.op or a.type != b.type or a.kwargs != b.kwargs or a.operands or b.operands:
        return False
    if a.op == "gap" and len(a.args) == len(b.args) == 2 and a.args[0] == b.args[0]:
        try:
            return same_constant(parse_digest(a.args[1]), parse_digest(b.args[1]), a.dtype or "")
        except (ValueError, TypeError):
            return False
    rtol = tolerance(CONSTANT_RTOL, a.dtype or "")
    before, after = flat_numbers(a.args), flat_numbers(b.args)
    return (
        a.op == "torch.tensor"
        and len(before) == len(after)
        and all(
            x == y or (type(x) is type(y) is float and math.isclose(x, y, rel_tol=rtol))
            for x, y in zip(before, after)
        )
    )


def only_sizes_differ(before: str, after: str) -> bool:
    """Whether two calls read the same but for whole numbers."""
    return re.sub(r"[#:]+", "#", _WHOLE_NUMBER.sub("#", before)) == re.sub(
        r"[#:]+", "#", _WHOLE_NUMBER.sub("#", after)
    )


def _texts(node: Node) -> tuple[tuple[str, str], ...]:
    def text(value: Value) -> str:
        return value_text(value, lambda _: "a tensor")

    if node.op == "torch.tensor":
        return tuple((f"element {at}", text(v)) for at, v in enumerate(flat_numbers(node.args)))
    positional = [(f"argument {at + 1}", text(value)) for at, value in enumerate(node.args)]
    return (*positional, *((key, text(value)) for key, value in node.kwargs.items()))


def differences(a: Node, b: Node) -> tuple[tuple[str, str, str], ...]:
    """Return each argument that differs: its name, and its text before and after."""
    return _differences(_texts(a), _texts(b))


@lru_cache(maxsize=1024)
def _differences(
    before: tuple[tuple[str, str], ...], after: tuple[tuple[str, str], ...]
) -> tuple[tuple[str, str, str], ...]:
    from deepdiff import DeepDiff  # Slow to import, and most runs find no difference.

    a, b = dict(before), dict(after)
    found: Any = DeepDiff(a, b, threshold_to_diff_deeper=0).affected_root_keys
    return tuple(
        (key, shorten(a.get(key, "default"), 80), shorten(b.get(key, "default"), 80))
        for key in {**a, **b}
        if key in found
    )


def kind_of(names: set[str]) -> str:
    if names and names <= {"dtype", "out_dtype"}:
        return "dtype"
    return "shape" if names and names <= SIZE_KEYS else "compute"
