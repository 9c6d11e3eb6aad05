"""Turns a node into a call of torch. Only what the table of operations lists is ever called."""

from __future__ import annotations

import math
import operator
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import torch
import torch.nn.functional as F

from ..capture.model.walk import map_leaves
from ..capture.pytorch import private
from ..graph import ops
from ..graph.facts import evaluable, facts, row_name
from ..graph.modes import CUSTOM_GRAD, NO_GRAD, autocast_in
from ..graph.node import Node
from ..graph.values import Make, Ref, Sym, Value
from ..verify.answer import Reason, Refused
from ..verify.computation import Settings
from .stand_ins import stand_in

_ROOTS = {"torch": torch, "F": F, "Tensor": torch.Tensor, "operator": operator, "math": math}
_NAMED = {"...": ..., "torch.inf": math.inf, "-torch.inf": -math.inf, "torch.nan": math.nan}
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "list": list,
    "slice": lambda ends: slice(*ends),
    "complex": lambda parts: complex(*parts),
}
#: Say where a result goes, and not what it is.
_DROPPED = ("device", "layout", "pin_memory", "requires_grad", "non_blocking")
#: The keywords whose default depends on the dtype, and the field of `torch.finfo` that gives it.
_DEFAULTS = {
    "F.rms_norm": {"eps": "eps"},
    "torch.nan_to_num": {"posinf": "max", "neginf": "min"},
}


def _holds(value: Any, seen: Any) -> Any:
    """Return whether a check goes the recorded way, or for one on a plain number that number."""
    return bool(value) == seen if isinstance(seen, bool) else value


def _grouped_mm(a: torch.Tensor, b: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Stand in for a kernel that takes no float64. The rows that it leaves unwritten are NaN."""
    if (a.dim(), b.dim()) != (2, 3):
        raise Refused(Reason.NOT_PURE, "this form of grouped_mm")
    ends = offs.tolist()
    if offs.shape != b.shape[:1] or ends != sorted(ends) or not 0 <= ends[0] <= ends[-1] <= len(a):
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
    if facts(op).unchecked:
        kernel = getattr(torch.ops.aten, rest[0]).default if len(rest) == 1 else found
        if not (found := stand_in(op) or private.decomposition(kernel)):
            raise Refused(Reason.NOT_PURE, op)
    return found  # type: ignore[no-any-return]


def _constant_for(text: str) -> Any:
    if text in _NAMED:
        return _NAMED[text]
    found = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(found, torch.dtype | torch.memory_format) and found is not torch.strided:
        raise Refused(Reason.NOT_PURE, text)
    return found


def resolved(value: Value, values: Sequence[Any], dtype: torch.dtype | None = None) -> Any:
    """Return an argument as torch takes it. `dtype` stands for any float dtype that it names."""
    kind = type(value)
    if kind is Ref:
        return reduce(operator.getitem, value.item, values[value.index])
    if kind is tuple:
        return tuple([resolved(item, values, dtype) for item in value])
    if kind is Sym:
        found = _constant_for(value.text)
        return dtype if dtype and getattr(found, "is_floating_point", False) else found
    if kind is not Make:
        return value
    if value.kind not in _BUILDERS:
        raise Refused(Reason.NOT_PURE, value.kind)
    return _BUILDERS[value.kind](resolved(value.items, values, dtype))


def arguments_of(
    node: Node, values: Sequence[Any], dtype: torch.dtype | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a node's arguments and keywords, with the defaults that its recorded dtype had."""
    kwargs = {k: resolved(v, values, dtype) for k, v in node.kwargs.items() if k not in _DROPPED}
    for key, limit in _DEFAULTS.get(node.op, {}).items():
        recorded = _constant_for(f"torch.{node.dtype}")
        if kwargs.get(key) is None and recorded.is_floating_point:
            # torch takes the epsilon of the dtype that it computes in.
            wide = torch.promote_types(recorded, torch.float32) if limit == "eps" else recorded
            kwargs[key] = getattr(torch.finfo(wide), limit)
    return resolved(node.args, values, dtype), kwargs


def call(node: Node, function: Any, args: Any, kwargs: Any, settings: Settings) -> Any:
    """Call a node's function in the node's modes."""
    if facts(node.op).dropout and not ops.draws(node):
        rate = kwargs.get("p", 0.5) if settings.training else 0
        return _imitated_dropout(args[0], node.op, rate) if rate else args[0]
    if not node.modes:
        return function(*args, **kwargs)
    stopped = NO_GRAD in node.modes or CUSTOM_GRAD in node.modes
    with torch.set_grad_enabled(not stopped):
        if not settings.dtype and (autocast := autocast_in(node.modes)):
            with torch.autocast("cpu", _constant_for(autocast.dtype)):
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
    if not stopped or ops.written(node):
        return result
    # A view that was made without gradients says that it has one, and passes none on.
    return map_leaves(result, lambda part: part.detach() if torch.is_tensor(part) else part)


def _imitated_dropout(value: torch.Tensor, op: str, rate: float) -> torch.Tensor:
    """Return a nonlinear function of each element that depends on the rate and kind of dropout.

    Real dropout would also depend on the order in which elements lie in memory.
    """
    phase = zlib.crc32(row_name(op).encode()) / 2**32
    return value * (1 + rate * (value + phase).tanh())
