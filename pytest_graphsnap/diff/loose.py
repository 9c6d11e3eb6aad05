"""Rules for the second opinion only: they hold up to rounding, or would make a report hard to
match with the user's code."""

from __future__ import annotations

from dataclasses import replace

from ..canonical.draft import Draft
from ..canonical.engine import Rules
from ..canonical.rules.calls import is_number, updated, without
from ..graph.node import Node
from ..graph.types import tensors_in
from ..graph.values import EVERYTHING, Make, Operand, Ref, Sym, Value
from . import inert
from .inert import untouched

RULES = Rules(inert.RULES)


@RULES.on("torch.div", args=2)
def reciprocal_factor(node: Node, draft: Draft) -> Node | None:
    a, b = node.args
    tensor = draft.tensor(a)
    if a == 1 and not node.kwargs:
        return node.calling("torch.reciprocal", b)
    floats = tensor and tensor.floating and is_number(b) and b and not node.kwargs
    return node.calling("torch.mul", a, 1 / b) if floats else None


@RULES.on("torch.add torch.sub torch.mul torch.pow", args=2)
def neutral_number(node: Node, draft: Draft) -> Node | Operand | None:
    a, b = node.args
    if node.op == "torch.mul" and a == b:
        return node.calling("torch.pow", a, 2)
    if not is_number(b) or node.kwargs or draft.tensor(a) != node.type:
        return None
    if b == (node.op in ("torch.mul", "torch.pow")) and untouched(node, draft):
        return draft.bypass(node)
    if node.op == "torch.sub":
        return node.calling("torch.add", a, -b)
    # 1 / math.sqrt(8) and 8 ** -0.5 differ in the last bit of a double.
    short = float(f"{b:.12g}") if type(b) is float and node.dtype != "float64" else b
    return None if short == b else node.calling(node.op, a, short)


@RULES.on("F.scaled_dot_product_attention")
def rounded_scale(node: Node, draft: Draft) -> Node | None:
    scale = node.kwargs.get("scale")
    if type(scale) is not float:
        return None
    return updated(node, {**node.kwargs, "scale": float(f"{scale:.12g}")})


@RULES.where(lambda op: op != "input")
def piece_as_slice(node: Node, draft: Draft) -> Node | None:
    """A piece of a split or an unbind is a slice."""

    def piece(operand: Operand) -> Value:
        if type(operand) is not Ref or len(operand.item) != 1:
            return operand
        whole, (at,) = draft.nodes[operand.index], operand.item
        result = draft.tensor(operand)
        source = draft.tensor(whole.args[0]) if whole.args else None
        if whole.op not in ("torch.split", "torch.unbind") or not result or not source:
            return operand
        fixed = len(whole.operands) == 1 and all(t.static for t in tensors_in(whole.type))
        if not (fixed and source.static) or draft.mutated(operand):
            return operand
        axis, part = whole.kwargs["dim"] % len(source.shape), at
        if whole.op == "torch.split":
            start = _offset(whole, at, axis)
            part = Make("slice", (start, start + (result.shape[axis] or 0), None))  # type: ignore[assignment]
        return draft.emit(
            whole.calling("getitem", whole.args[0], (*[EVERYTHING] * axis, part)), result
        )

    if not any(type(operand) is Ref and operand.item for operand in node.operands):
        return None
    rewired = node.rewired(piece)
    return None if rewired.operands == node.operands else rewired


def _offset(split: Node, at: int, axis: int) -> int:
    size = split.kwargs["split_size_or_sections"]
    if type(size) is int:
        return size * at
    return sum(part.shape[axis] or 0 for part in tensors_in(split.type)[:at])


@RULES.on("torch.masked_fill", args=3)
def fill_as_choice(node: Node, draft: Draft) -> Node | None:
    source, mask, value = node.args
    tensor = draft.tensor(source)  # `where` would promote an integer or a boolean one.
    plain = tensor and tensor.floating and (is_number(value) or type(value) is Sym)
    return node.calling("torch.where", mask, value, source) if plain else None


@RULES.on("torch.pow", args=2)
def root(node: Node, draft: Draft) -> Node | None:
    op = {0.5: "torch.sqrt", -0.5: "torch.rsqrt", -1: "torch.reciprocal"}.get(node.args[1])
    return node.calling(op, node.args[0]) if op and not node.kwargs else None


@RULES.on("torch.rsqrt")
def inverse_root(node: Node, draft: Draft) -> Node | None:
    if node.kwargs:
        return None
    return node.calling(
        "torch.reciprocal", draft.emit(node.calling("torch.sqrt", *node.args), node.type)
    )


@RULES.on("torch.neg")
def negation(node: Node, draft: Draft) -> Node | None:
    return None if node.kwargs else node.calling("torch.mul", *node.args, -1)


@RULES.on("Tensor.to")
def cast_range(node: Node, draft: Draft) -> Node | None:
    """Up to 2**24, float32 counts exactly."""
    source = draft.feeder(node, "torch.arange")
    if not source or without(node, "dtype") or node.dtype not in ("float32", "float64"):
        return None
    exact = all(type(bound) is int and abs(bound) <= 2**24 for bound in source.args)
    if not exact or source.dtype != "int64" or draft.mutated(node.args[0]):
        return None
    return node.calling("torch.arange", *source.args, **node.kwargs)


@RULES.on("F.linear", args=2)
def linear_as_product(node: Node, draft: Draft) -> Node | None:
    """With a bias the two differ in what is fused, which is for `split_bias=` to waive."""
    source, weight = node.args
    matrix = draft.tensor(weight)
    if node.kwargs or not matrix or len(matrix.shape) != 2 or matrix.layout:
        return None
    turned = node.calling("torch.transpose", weight, dim0=0, dim1=1)
    return node.calling(
        "torch.matmul", source, draft.emit(turned, replace(matrix, shape=matrix.shape[::-1]))
    )


@RULES.on("torch.sum torch.mean torch.amax torch.amin torch.var torch.std torch.logsumexp")
def kept_axes(node: Node, draft: Draft) -> Node | None:
    result, dim = draft.tensor(Ref(draft.index)), node.kwargs.get("dim")
    if node.kwargs.get("keepdim") is not True or dim is None or not result or not result.static:
        return None
    gone = {axis % len(result.shape) for axis in (dim if type(dim) is tuple else (dim,))}
    shape = tuple(size for axis, size in enumerate(result.shape) if axis not in gone)
    reduced = node.calling(node.op, *node.args, **without(node, "keepdim"))
    return node.calling(
        "torch.reshape", draft.emit(reduced, replace(result, shape=shape)), shape=result.shape
    )
