"""Rules for the ways to take a part of a tensor."""

from __future__ import annotations

from functools import lru_cache

from ...graph.node import Node
from ...graph.syntax import template
from ...graph.types import TensorType, tensors_in
from ...graph.values import ELLIPSIS, EVERYTHING, Make, Operand, Sym, Value
from ..draft import Draft
from ..engine import Rules
from .call_forms import axis_of, is_slice, reshape_argument, reshaped, updated

RULES = Rules()


@RULES.on("torch.hsplit torch.vsplit torch.dsplit", args=1)
def named_split(node: Node, draft: Draft) -> Node | None:
    source, parts = draft.tensor(node.args[0]), tensors_in(node.type)
    if not source or len(node.operands) != 1:
        return None
    dim = {"torch.vsplit": 0, "torch.dsplit": 2}.get(node.op, int(len(source.shape) > 1))
    sizes = tuple(size for part in parts for size in part.shape[dim : dim + 1] if size is not None)
    if len(sizes) != len(parts) or source.shape[dim : dim + 1] != (sum(sizes),):
        return None  # Indices that go backwards give pieces that overlap.
    return node.calling("torch.split", *node.args, split_size_or_sections=sizes, dim=dim)


@RULES.on("torch.chunk torch.split Tensor.split torch.split_with_sizes")
def split(node: Node, draft: Draft) -> Node | None:
    """Every way to cut along an axis is a split by the sizes that came out."""
    dim, parts = node.kwargs.get("dim", 0), tensors_in(node.type)
    if not node.args or any(axis_of(dim, len(part.shape)) is None for part in parts):
        return None
    sizes = tuple(part.shape[dim] for part in parts)
    if not sizes or None in sizes:
        return None
    even = len(set(sizes)) == 1 and sizes[0]
    kwargs = {"split_size_or_sections": sizes[0] if even else sizes, "dim": dim}
    if node.op == "torch.split":
        return updated(node, kwargs)
    return node.calling("torch.split", node.args[0], **kwargs)


@RULES.on("torch.narrow torch.select torch.ops.aten.slice.Tensor torch.ops.aten.select.int", args=1)
def slicing(node: Node, draft: Draft) -> Node | None:
    source, kwargs = draft.tensor(node.args[0]), node.kwargs
    if not source or len(node.operands) != 1:
        return None
    axis = axis_of(kwargs.get("dim", 0), len(source.shape))
    if axis is None or not all(type(v) is int or v is None for v in kwargs.values()):
        return None
    if "index" in kwargs:
        part = kwargs["index"]
    elif "length" in kwargs:
        if kwargs.get("start") is None or kwargs["length"] is None:
            return None
        start, stop = kwargs["start"], kwargs["start"] + kwargs["length"]
        part = Make("slice", (start, None if start < 0 and stop == 0 else stop, None))
    else:
        stop = kwargs.get("end")
        open_ended = stop is None or stop >= 2**62
        part = Make(
            "slice", (kwargs.get("start"), None if open_ended else stop, kwargs.get("step"))
        )
    return node.calling("getitem", node.args[0], (*[EVERYTHING] * axis, part))


def _width(part: Value, draft: Draft) -> int | None:
    """Return how many axes one part of an index consumes, or None if it is no plain index."""
    if type(part) is int or is_slice(part):
        return 1
    if part is None or part == ELLIPSIS:
        return 0
    if draft.type_of(part) == "int":
        return 1
    tensor = draft.tensor(part)
    if tensor:
        return len(tensor.shape) if tensor.dtype in ("bool", "uint8") else 1
    if type(part) is Make and part.items and all(type(item) is int for item in part.items):
        return 1
    return None


def _bounds(part: Value, size: int | None) -> Value:
    """Return an integer or a slice counted from the front, but the last of several as -1.

    A bound past the end stays, since it matters on a longer input.
    """
    if type(part) is int and size:
        return -1 if part in (-1, size - 1) and size > 1 else part + size if part < 0 else part
    if not is_slice(part):
        return part
    start, stop, step = (
        end + size if type(end) is int and size and -size <= end < 0 else end for end in part.items
    )
    whole = size is not None and stop == size
    return Make("slice", (start or None, None if whole else stop, None if step == 1 else step))


def _parts_by_axis(
    index: Value, source: TensorType, draft: Draft
) -> tuple[list[Value], int] | None:
    """Return an index's parts with the ellipsis written out, and how many axes they consume."""
    given = list(index) if type(index) is tuple else [index]
    widths = [width for part in given if (width := _width(part, draft)) is not None]
    if len(widths) != len(given) or given.count(ELLIPSIS) > 1:
        return None
    spare = len(source.shape) - sum(widths)
    basic = all(type(p) in (int, Sym) or p is None or is_slice(p) for p in given)
    if spare < 0 or (ELLIPSIS in given and not spare and not basic):
        return None  # Between two tensor indices, even an empty ellipsis moves axes.
    parts: list[Value] = []
    axis = 0
    for part, width in zip(given, widths):
        if part == ELLIPSIS:
            parts += [EVERYTHING] * spare
            axis += spare
        else:
            parts.append(_bounds(part, source.shape[axis]) if width == 1 else part)
            axis += width
    return parts, axis


def _shortest_index(parts: list[Value], reaches_end: bool) -> Value:
    """Return the index without its trailing `:`, or else with `...` for several leading ones."""
    while parts and parts[-1] == EVERYTHING:
        parts, reaches_end = parts[:-1], False
    leading = next((at for at, part in enumerate(parts) if part != EVERYTHING), 0)
    if not parts or (reaches_end and leading > 1):
        parts = [ELLIPSIS, *parts[leading:]]
    return parts[0] if len(parts) == 1 else tuple(parts)


def _shortened(index: Value, source: TensorType, draft: Draft) -> tuple[Value, bool] | None:
    """Return an index in its shortest form, and whether it only adds axes."""
    if (found := _parts_by_axis(index, source, draft)) is None:
        return None
    parts, consumed = found
    only_adds_axes = all(part is None or part == EVERYTHING for part in parts)
    return _shortest_index(parts, consumed == len(source.shape)), only_adds_axes


@lru_cache(maxsize=1024)
def _shortened_literal(call: str, index: Value, source: TensorType) -> tuple[Value, bool] | None:
    """As `_shortened`, cached for an index without tensors, which needs no graph to look into.

    The text of the `call` is only a part of the key: it tells `x[1]` from `x[True]`.
    """
    return _shortened(index, source, Draft((), {}))


@RULES.on("getitem setitem")
def indexing(node: Node, draft: Draft) -> Node | Operand | None:
    """An index takes its shortest form. One that only adds axes is a reshape."""
    source = draft.tensor(node.args[0]) if len(node.args) > 1 else None
    if not source or not source.strided or node.kwargs:
        return None
    if len(node.operands) == 1:  # The index holds no tensor.
        found = _shortened_literal(template(node), node.args[1], source)
    else:
        found = _shortened(node.args[1], source, draft)
    if found is None:
        return None
    index, only_adds_axes = found
    if node.op == "getitem" and only_adds_axes:
        if node.shape is not None and node.shape.count(None) < 2 and 0 not in node.shape:
            return reshaped(node, node.args[0], reshape_argument(node.shape))
        if index == ELLIPSIS and (same := draft.bypass(node)):
            return same
    if index == node.args[1]:
        return None
    return node.calling(node.op, node.args[0], index, *node.args[2:])
