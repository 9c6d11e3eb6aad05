"""Turns a node's names into torch's functions and constants, and nothing else."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import torch
import torch.nn.functional as F

from ..capture.pytorch import private
from ..graph.facts import evaluable, facts
from ..verify.answer import Reason
from .budget import Refused
from .stand_ins import stand_in

_ROOTS = {"torch": torch, "F": F, "Tensor": torch.Tensor, "operator": operator, "math": math}
_NAMED = {"...": ..., "torch.inf": math.inf, "-torch.inf": -math.inf, "torch.nan": math.nan}


def _holds(value: Any, seen: Any) -> Any:
    """A check gives whether it goes the recorded way; one on a plain number gives that number."""
    return bool(value) == seen if isinstance(seen, bool) else value


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """torch's kernel takes no float64, and leaves the rows behind the last group unwritten."""
    if (a.dim(), b.dim()) != (2, 3) or offs.shape != b.shape[:1]:
        raise Refused(Reason.NOT_PURE, "this form of grouped_mm")
    ends = offs.tolist()
    if ends != sorted(ends) or not 0 <= ends[0] <= ends[-1] <= len(a):
        raise ValueError("the offsets do not fit")
    parts = [a[start:end] @ weight for start, end, weight in zip([0, *ends], ends, b)]
    return torch.cat([*parts, a.new_full((len(a) - ends[-1], b.shape[-1]), math.nan)])


_OWN: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "accumulate": lambda *parts: reduce(torch.add, parts),
    "branch": _holds,
    "expect": _holds,
    "len": len,
    "int": int,
    "float": float,
    "round": round,
}


def is_grouped(op: str) -> bool:
    return "grouped_mm" in op


@lru_cache(maxsize=1024)
def function_for(op: str) -> Callable[..., Any]:
    if op in _OWN:
        return _OWN[op]
    root, *rest = op.split(".")
    if not evaluable(op) or root not in _ROOTS:
        raise Refused(Reason.NOT_PURE, op)
    if is_grouped(op):
        return _grouped_mm
    try:
        found: Any = reduce(getattr, rest, _ROOTS[root])
    except (AttributeError, RuntimeError):
        raise Refused(Reason.CANNOT_RUN, op) from None
    if facts(op).unchecked and not (found := stand_in(op) or private.decomposition(found)):
        raise Refused(Reason.NOT_PURE, op)
    return found  # type: ignore[no-any-return]


def constant_for(text: str) -> Any:
    if text in _NAMED:
        return _NAMED[text]
    found = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(found, torch.dtype | torch.memory_format) and found is not torch.strided:
        raise Refused(Reason.NOT_PURE, text)
    return found
