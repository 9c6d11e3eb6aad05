"""Works out what a call would allocate before it runs. A file's annotations are not trusted."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from operator import getitem
from typing import Any

import torch

from ..capture.meta_device import result_shapes
from ..capture.model.walk import leaves, map_leaves
from ..graph.facts import facts
from ..graph.flops import Shape, flops, window
from ..graph.node import Node
from ..graph.ops import base_name, is_elementwise
from ..verify.answer import Reason, Refused
from .calls import is_grouped

_LARGEST_NUMBER = 2**64
#: Their time grows with the cube of a side, and they make no large result that would show it.
_CUBIC = ("torch.linalg.", "torch.ops.aten.linalg_")


class Sizer:
    """Measures calls, and caches what it finds."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Shape]] = {}
        #: With its node, whose id must not be used again.
        self._measured: dict[Hashable, tuple[Node, tuple[int, int, int]]] = {}

    def measure(
        self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any, operands: list[Any]
    ) -> tuple[int, int, int]:
        """Return the elements that the call allocates, the work that it does, and its FLOPs."""
        if not all(isinstance(o, torch.Tensor) and not _steers(node, o) for o in operands):
            return self._measure(node, function, args, kwargs, operands)
        key = (id(node), *[operand.shape for operand in operands])
        if key not in self._measured:
            self._measured[key] = (node, self._measure(node, function, args, kwargs, operands))
        return self._measured[key][1]

    def _measure(
        self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any, operands: list[Any]
    ) -> tuple[int, int, int]:
        given = leaves(operands)
        if node.op.startswith(("operator.", "math.")) or node.op == "round":
            _check_numbers(node, args)
            return 0, 0, 0
        shapes = self._shapes(node, function, args, kwargs, given)
        shape_of = dict(zip(node.operands, operands))
        counted = flops(
            node, shapes[0] if shapes else (), lambda o: getattr(shape_of[o], "shape", ())
        )
        made = sum(map(math.prod, shapes))
        work = made * window(node) + sum(tensor.numel() for tensor in given) + counted // 16
        if node.op.startswith(_CUBIC) and given:
            work += given[0].numel() * min(given[0].shape[-2:], default=1)
        return made + _scratch(node, counted, given), work, counted

    def _shapes(
        self, node: Node, function: Callable[..., Any], args: Any, kwargs: Any, given: list[Any]
    ) -> list[Shape]:
        known = facts(node.op)
        if known.gives_numbers:
            return []
        if is_elementwise(node) and given:
            return [_broadcast([tensor.shape for tensor in given])]
        if node.op == "setitem":
            index = _by_position(args[1])
            return self._shapes_on_meta("getitem", getitem, (args[0], index), {}) if index else []
        if is_grouped(node.op):
            return [(len(args[0]), args[1].shape[-1])]
        if node.op == "getitem" and isinstance(args[0], torch.Tensor):
            return self._shapes_on_meta(node.op, function, (args[0], _by_position(args[1])), {})
        if node.op == "getitem" or base_name(node.op) == "tensor":
            return [(len(node.operands) + len(repr(node.args)),)]
        try:
            return self._shapes_on_meta(node.op, function, args, kwargs)
        except (NotImplementedError, RuntimeError):
            if not (known.value_sized or base_name(node.op) == "histc") or not given:
                raise
        return [(_most_by_values(node, given),)]

    def _shapes_on_meta(
        self, op: str, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> list[Shape]:
        key = (op, repr(map_leaves((args, kwargs), _described)))
        if key not in self._known:
            self._known[key] = list(result_shapes(function, args, kwargs, needs_values=_is_count))
        return self._known[key]


def _steers(node: Node, operand: torch.Tensor) -> bool:
    """Whether an operand's values, and not just its shape, may decide the size of the result."""
    if node.op in ("getitem", "setitem"):
        return operand.dtype in (torch.bool, torch.uint8) or _is_count(operand)
    return _is_count(operand) or facts(node.op).value_sized


def _is_count(value: Any) -> bool:
    return not value.dim() and not value.is_floating_point() and value.dtype is not torch.bool


def _described(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return int(value) if _is_count(value) else (value.dtype, *value.shape)


def _by_position(index: Any) -> tuple[Any, ...]:
    """Return an index whose masks are replaced by the positions that they select."""
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        is_mask = isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8)
        if is_mask and part.dim():
            parts += [torch.empty(int(part.count_nonzero()), dtype=torch.long)] * part.dim()
        else:
            parts.append(bool(part) if is_mask else part)
    return tuple(parts)


def _broadcast(shapes: list[torch.Size]) -> Shape:
    rank = max(map(len, shapes))
    return tuple([max(s[-at] for s in shapes if len(s) >= at) for at in range(rank, 0, -1)])


def _most_by_values(node: Node, given: list[torch.Tensor]) -> int:
    """Bound a result whose size depends on values: by counts, or by all that it could select."""
    numbers = [v for v in (*node.args, *node.kwargs.values()) if type(v) is int]
    if facts(node.op).takes_counts:
        numbers += [int(t.max()) + 1 for t in given if t.numel() and not t.is_floating_point()]
    elements = math.prod(_broadcast([tensor.shape for tensor in given]))
    return elements * max(given[0].dim(), 3, *numbers)


def _scratch(node: Node, counted: int, given: list[torch.Tensor]) -> int:
    """Return what a call holds while it runs: attention's scores, a convolution's patches."""
    name = base_name(node.op)
    if "scaled_dot_product" in name and len(given) > 2:
        return 3 * math.prod(given[0].shape[:-1]) * math.prod(given[1].shape[-2:-1])
    if name.startswith("conv") and len(given) > 1:
        return counted // max(2 * math.prod(given[1].shape[:1]), 1)
    if name == "matmul" and len(given) == 2 and min(t.dim() for t in given) > 2:
        batch = math.prod(_broadcast([tensor.shape[:-2] for tensor in given]))
        return sum(batch * math.prod(tensor.shape[-2:]) for tensor in given)
    return counted if name in ("einsum", "cdist") and (len(given) > 2 or name == "cdist") else 0


def _check_numbers(node: Node, args: Any) -> None:
    """Refuse a Python operator on anything but small numbers, as in a tuple times an integer."""
    if not all(isinstance(arg, int | float) and not abs(arg) > _LARGEST_NUMBER for arg in args):
        raise Refused(Reason.NOT_PURE, node.op)
    has_exponent = node.op in ("operator.pow", "operator.lshift", "round")
    if has_exponent and any(abs(arg) > 64 for arg in args[1:]):
        raise Refused(Reason.TOO_LARGE)
