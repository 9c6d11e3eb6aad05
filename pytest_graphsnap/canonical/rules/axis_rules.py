"""Rules for operations that name, move or regroup axes, and for layouts."""

from __future__ import annotations

from ...graph import ops
from ...graph.facts import Aliases, Dim, facts, facts_by_name, row_name
from ...graph.node import Node
from ...graph.traversal import producers, reachable
from ...graph.types import TensorType
from ...graph.values import Operand, Ref, State, Sym, Value
from ..draft import Draft
from ..engine import Rules
from .call_forms import MAX_LOOKBACK, axes_of, reshape_argument, reshaped, updated, without

RULES = Rules()


@RULES.where(lambda op: bool(facts_by_name(ops.base_name(op)).dim) and not ops.foreign(op))
def axes(node: Node, draft: Draft) -> Node | None:
    """Count axes from the front, but write the last as -1. Drop a `dim` that reduces them all."""
    key = "dims" if "dims" in node.kwargs else "dim"
    dim, name = node.kwargs.get(key), ops.base_name(node.op).rstrip("_")
    known = facts_by_name(name)
    if dim is None or (dim == -1 and not known.reduces) or not node.args:
        return None
    source = node.type if known.dim is Dim.OF_RESULT else draft.tensor(node.args[0])
    if type(source) is not TensorType or (found := axes_of(dim, len(source.shape))) is None:
        return None
    if name not in ("roll", "norm"):  # A matrix norm tells its rows from its columns.
        found.sort()
    rank = len(source.shape)
    dims = tuple(-1 if axis == rank - 1 else axis for axis in found)
    flexible = not node.op.startswith("torch.ops.")  # An ATen overload takes just one form.
    if flexible and known.reduces and len(dims) == rank and "keepdim" not in node.kwargs:
        return updated(node, without(node, key))
    single = len(dims) == 1 and (type(dim) is int or (flexible and key == "dim"))
    return updated(node, {**node.kwargs, key: dims[0] if single else dims})


@RULES.where(lambda op: facts(op).regroups and ops.is_view(op))
def reshape(node: Node, draft: Draft) -> Node | Operand | None:
    """Anything that only regroups axes is one reshape to its final shape."""
    result, source = node.type, draft.tensor(node.args[0]) if node.args else None
    if type(result) is not TensorType or not source or not _is_reshape(node, source, result, draft):
        return None
    if source == result and (same := draft.bypass(node)):
        return same
    inner = draft.mergeable_producer(node, "torch.reshape")
    shape = reshape_argument(result.shape)
    if not inner and node.op == "torch.reshape" and node.kwargs == {"shape": shape}:
        return None
    return reshaped(node, (inner or node).args[0], shape)


def _is_reshape(node: Node, source: TensorType, result: TensorType, draft: Draft) -> bool:
    """Whether a reshape to the result's shape does just what the node does."""
    name = ops.base_name(node.op)
    if result.shape.count(None) > 1 or (not result.static and 0 in result.shape):
        return False  # A reshape could not infer the unknown sizes.
    if not source.static and name == "squeeze" and "dim" not in node.kwargs:
        return False
    if source.dtype != result.dtype or not result.strided:
        return False
    if "dtype" in node.kwargs and result.differentiable:
        return False  # A view as a dtype stops the gradient, even as the same dtype.
    # `ravel` copies what has gaps, where a reshape may give a view that a write goes through.
    written = name == "ravel" and draft.memory.written_after(draft.index)
    return not (written and _may_have_gaps(node.args[0], draft))


def _may_have_gaps(value: Value, draft: Draft) -> bool:
    """Whether a tensor may skip elements of its storage, as a slice does."""
    for _ in range(MAX_LOOKBACK):
        if type(value) is not Ref:
            break
        node = draft.nodes[value.index]
        known = facts(node.op)
        if ops.is_contiguous(node) or not (node.op == "input" or ops.aliased(node)):
            return False
        whole = known.regroups or known.reorders or known.aliases is Aliases.NONE
        if not (whole and (sources := ops.aliased(node))):
            return True
        value = sources[0]
    return type(value) is not State


def _permutation(node: Node, rank: int) -> list[int] | None:
    """Return the `dims` of the permute that a node amounts to, if it does."""
    name, order = ops.base_name(node.op), list(range(rank))
    given = list(node.kwargs.values())
    if name == "getattr":
        attribute = node.args[1] if len(node.args) == 2 else ""
        name, given = {"T": ("t", []), "mT": ("transpose", [-2, -1])}.get(attribute, ("", []))
    elif len(node.args) != 1:
        return None
    found = [axes for dims in given if (axes := axes_of(dims, rank)) is not None]
    if len(found) != len(given):
        return None
    match name, found:
        case "permute", [axes]:
            order = axes
        case "t", []:
            order.reverse()
        case "transpose" | "swapaxes" | "swapdims", [[a], [b]]:
            order[a], order[b] = b, a
        case "movedim" | "moveaxis", [moved, places]:
            order = [axis for axis in order if axis not in moved]
            for place, axis in sorted(zip(places, moved)):
                order.insert(place, axis)
        case _:
            return None
    return order if sorted(order) == list(range(rank)) else None


def _is_plain_transpose(node: Node) -> bool:
    a, b = node.kwargs.get("dim0"), node.kwargs.get("dim1")
    plain = node.op == "torch.transpose" and len(node.kwargs) == 2
    return plain and type(a) is int and type(b) is int and 0 <= a < b


@RULES.where(lambda op: op == "getattr" or (facts(op).reorders and ops.is_view(op)))
def permute(node: Node, draft: Draft) -> Node | Operand | None:
    """Anything that only reorders axes is one transpose, or else one permute."""
    if _is_plain_transpose(node) and not draft.mergeable_producer(
        node, "torch.permute", "torch.transpose"
    ):
        return None
    order = None if node.shape is None else _permutation(node, len(node.shape))
    if order is None:
        return None
    inner = draft.mergeable_producer(node, "torch.permute", "torch.transpose")
    source = node.args[0]
    if inner and (first := _permutation(inner, len(order))):
        order, source = [first[axis] for axis in order], inner.args[0]
    moved = [axis for axis, origin in enumerate(order) if axis != origin]
    if len(moved) == 2:
        new = node.calling("torch.transpose", source, dim0=moved[0], dim1=moved[1])
    else:
        new = node.calling("torch.permute", source, dims=tuple(order))
    if not moved and (same := draft.bypass(new)):
        return same
    return None if (new.op, new.args, new.kwargs) == (node.op, node.args, node.kwargs) else new


@RULES.where(lambda op: row_name(op) in ("expand", "expand_as", "broadcast_to"))
def expand(node: Node, draft: Draft) -> Node | Operand | None:
    result = node.type
    if type(result) is not TensorType or not result.static or not node.args:
        return None
    if draft.tensor(node.args[0]) == result and (same := draft.bypass(node)):
        return same
    if node.op == "Tensor.expand":
        return updated(node, {"size": result.shape})
    return node.calling("Tensor.expand", node.args[0], size=result.shape)


@RULES.on("torch.tile")
def tile(node: Node, draft: Draft) -> Node | None:
    dims = node.kwargs.get("dims")
    if node.shape is None or type(dims) is not tuple:
        return None
    ones = (1,) * (len(node.shape) - len(dims))
    return node.calling("Tensor.repeat", *node.args, repeats=ones + dims)


@RULES.on(
    "Tensor.contiguous torch.ops.aten.contiguous.default torch.ops.aten.clone.default", args=1
)
def layout_copy(node: Node, draft: Draft) -> Operand | None:
    """Drop a `contiguous` that nothing can observe. Whether it copies depends on the device."""
    form = node.kwargs.get("memory_format")
    if form != (Sym("torch.contiguous_format") if "clone" in node.op else None):
        return None
    source = node.args[0]
    if form is None and type(source) is Ref and ops.is_contiguous(draft.nodes[source.index]):
        return draft.bypass(node)
    if draft.mutated() or draft.mutated(source) or draft.strides_matter():
        return None
    return None if form and _separates_output_from_input(source, draft) else draft.bypass(node)


def _separates_output_from_input(source: Value, draft: Draft) -> bool:
    """Whether the current node copies a view of an input, and the caller gets the copy."""

    def viewed(at: int) -> list[int]:
        return producers(draft.nodes[at])[:1] if ops.is_view(draft.nodes[at].op) else []

    def views(at: int) -> list[int]:
        return draft.users(at) if at == draft.index or ops.is_view(draft.nodes[at].op) else []

    above = reachable([source.index] if type(source) is Ref else [], viewed)
    if not any(draft.nodes[at].op == "input" for at in above):
        return False
    return any(draft.nodes[at].op == "return" for at in reachable([draft.index], views))
