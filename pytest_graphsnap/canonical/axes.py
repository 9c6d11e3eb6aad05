"""Rules for operations that name, move or index axes."""

from __future__ import annotations

from ..graph import ops
from ..graph.node import Node
from ..graph.types import TensorType, tensors_in
from ..graph.values import ELLIPSIS, EVERYTHING, Make, Operand, Ref, Sym, Value
from .rewrite import FRESH, Draft, Rules
from .spelling import updated

RULES = Rules()

_RESHAPES = ops.words(
    "view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze _unsafe_view"
)
_PERMUTES = ops.words("permute transpose swapaxes swapdims t movedim moveaxis getattr")
#: Take one axis or several, in any order, and all of them when none is given.
_REDUCTIONS = ops.words("sum mean nansum nanmean amax amin var std var_mean std_mean any all")
#: Count `dim` on their first operand.
_ALONG = _REDUCTIONS | ops.words(
    "softmax log_softmax softmin cat stack cumsum cumprod cummax cummin logcumsumexp logsumexp "
    "argmax argmin argsort sort topk kthvalue max min median mode prod norm vector_norm normalize "
    "gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill "
    "take_along_dim split split_with_sizes chunk unbind narrow select glu flip roll "
    "repeat_interleave diff count_nonzero size unsqueeze tensor_split fft ifft rfft irfft "
    "slice_backward select_backward"
)
#: Those of them that count it on their result instead.
_ON_RESULT = ops.words("cat stack unsqueeze select_backward")


def _is(op: str, names: frozenset[str]) -> bool:
    return ops.base_name(op) in names and not ops.foreign(op)


def _axis(dim: Value, rank: int) -> int:
    if type(dim) is not int or not -rank <= dim < rank:
        raise ValueError("not an axis")
    return dim % rank


@RULES.where(lambda op: ops.base_name(op).rstrip("_") in _ALONG and not ops.foreign(op))
def axes(node: Node, draft: Draft) -> Node | None:
    """Axes count from the front, except that the last is -1."""
    key = "dims" if "dims" in node.kwargs else "dim"
    dim, name = node.kwargs.get(key), ops.base_name(node.op).rstrip("_")
    if dim is None or (dim == -1 and name not in _REDUCTIONS):
        return None
    source = node.type if name in _ON_RESULT else draft.tensor(node.args[0])
    if type(source) is not TensorType:
        return None
    rank = len(source.shape)
    found = [_axis(one, rank) for one in (dim if type(dim) is tuple else (dim,))]
    free = not node.op.startswith("torch.ops.")
    if name not in ("roll", "norm"):  # A matrix norm tells its rows from its columns.
        found.sort()
    dims = tuple(-1 if axis == rank - 1 else axis for axis in found)
    kwargs = dict(node.kwargs)
    if free and name in _REDUCTIONS and len(dims) == rank and "keepdim" not in kwargs:
        del kwargs[key]
    else:
        single = len(dims) == 1 and (type(dim) is int or (free and key == "dim"))
        kwargs[key] = dims[0] if single else dims
    return updated(node, kwargs)


def _inferring(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple([-1 if size is None else size for size in shape])


@RULES.where(lambda op: _is(op, _RESHAPES))
def reshape(node: Node, draft: Draft) -> Node | Operand | None:
    """Anything that only regroups axes is one reshape to its final shape."""
    result, source = node.type, draft.tensor(node.args[0])
    if type(result) is not TensorType or not source or source.dtype != result.dtype:
        return None
    if result.shape.count(None) > 1 or (not result.static and 0 in result.shape):
        return None
    if not source.static and ops.base_name(node.op) == "squeeze" and "dim" not in node.kwargs:
        return None
    if result.layout.startswith(("sparse", "nested")):
        return None
    if source == result and (same := draft.bypass(node)):
        return same
    inner = draft.feeder(node, "torch.reshape")
    shape = _inferring(result.shape)
    if not inner and node.op == "torch.reshape" and node.kwargs == {"shape": shape}:
        return None
    return node.calling("torch.reshape", (inner or node).args[0], shape=shape)


def _permutation(node: Node, rank: int) -> list[int] | None:
    name, order = ops.base_name(node.op), list(range(rank))
    given = list(node.kwargs.values())
    if name == "getattr":
        name = {"T": "reverse", "mT": "transpose"}.get(node.args[1], "")
        given = [-2, -1]
    if name == "permute":
        order = [_axis(dim, rank) for dim in given[0]]
    elif name in ("t", "reverse"):
        order.reverse()
    elif name in ("transpose", "swapaxes", "swapdims"):
        a, b = (_axis(dim, rank) for dim in given)
        order[a], order[b] = b, a
    elif name:
        moved, places = ([_axis(d, rank) for d in (v if type(v) is tuple else (v,))] for v in given)
        order = [axis for axis in order if axis not in moved]
        for place, axis in sorted(zip(places, moved)):
            order.insert(place, axis)
    return order if name and sorted(order) == list(range(rank)) else None


@RULES.where(lambda op: _is(op, _PERMUTES))
def permute(node: Node, draft: Draft) -> Node | Operand | None:
    """Anything that only reorders axes is one transpose, or else one permute."""
    order = None if node.shape is None else _permutation(node, len(node.shape))
    if order is None:
        return None
    inner = draft.feeder(node, "torch.permute", "torch.transpose")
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


@RULES.where(lambda op: _is(op, ops.words("expand expand_as broadcast_to")))
def expand(node: Node, draft: Draft) -> Node | Operand | None:
    result = node.type
    if type(result) is not TensorType or not result.static:
        return None
    if draft.tensor(node.args[0]) == result and (same := draft.bypass(node)):
        return same
    if node.op == "Tensor.expand":
        return updated(node, {"size": result.shape})
    return node.calling("Tensor.expand", node.args[0], size=result.shape)


@RULES.on("torch.tile")
def tile(node: Node, draft: Draft) -> Node | None:
    dims = node.kwargs["dims"]
    if node.shape is None:
        return None
    ones = (1,) * (len(node.shape) - len(dims))
    return node.calling("Tensor.repeat", *node.args, repeats=ones + dims)


@RULES.on("torch.chunk torch.split Tensor.split torch.split_with_sizes")
def split(node: Node, draft: Draft) -> Node | None:
    """Every way to cut along an axis is a split by the sizes that came out."""
    dim = node.kwargs.get("dim", 0)
    sizes = tuple(part.shape[dim] for part in tensors_in(node.type))
    if not sizes or None in sizes:
        return None
    even = len(set(sizes)) == 1 and sizes[0]
    kwargs = {"split_size_or_sections": sizes[0] if even else sizes, "dim": dim}
    if node.op == "torch.split":
        return updated(node, kwargs)
    return node.calling("torch.split", node.args[0], **kwargs)


@RULES.on("torch.narrow torch.select torch.ops.aten.slice.Tensor torch.ops.aten.select.int")
def slicing(node: Node, draft: Draft) -> Node | None:
    source, kwargs = draft.tensor(node.args[0]), node.kwargs
    if not source or len(node.operands) != 1:
        return None
    axis = _axis(kwargs.get("dim", 0), len(source.shape))
    if "index" in kwargs:
        part = kwargs["index"]
    elif "length" in kwargs:
        start, stop = kwargs["start"], kwargs["start"] + kwargs["length"]
        part = Make("slice", (start, None if start < 0 and stop == 0 else stop, None))
    else:
        stop = kwargs.get("end")
        open_ended = stop is None or stop >= 2**62
        part = Make(
            "slice", (kwargs.get("start"), None if open_ended else stop, kwargs.get("step"))
        )
    return node.calling("getitem", node.args[0], (*[EVERYTHING] * axis, part))


def _is_slice(part: Value) -> bool:
    return type(part) is Make and part.kind == "slice"


def _width(part: Value, draft: Draft) -> int:
    """Return how many axes one part of an index consumes."""
    if part is None or part == ELLIPSIS:
        return 0
    if type(part) is int or _is_slice(part) or draft.type_of(part) == "int":
        return 1
    tensor = draft.tensor(part)
    if tensor:
        return len(tensor.shape) if tensor.dtype in ("bool", "uint8") else 1
    if type(part) is Make and part.items and all(type(item) is int for item in part.items):
        return 1
    raise ValueError("not a plain index")


def _bounds(part: Value, size: int | None) -> Value:
    """Count from the front. A bound past the end stays: it matters on a longer input."""
    if type(part) is int and size:
        return -1 if part in (-1, size - 1) and size > 1 else part + size if part < 0 else part
    if not _is_slice(part):
        return part
    start, stop, step = (
        end + size if type(end) is int and size and -size <= end < 0 else end for end in part.items
    )
    whole = size is not None and stop == size
    return Make("slice", (start or None, None if whole else stop, None if step == 1 else step))


@RULES.on("getitem setitem")
def indexing(node: Node, draft: Draft) -> Node | Operand | None:
    source, index = draft.tensor(node.args[0]), node.args[1]
    if not source or source.layout.startswith(("sparse", "nested")):
        return None
    given = list(index) if type(index) is tuple else [index]
    widths = [_width(part, draft) for part in given]
    spare = len(source.shape) - sum(widths)
    basic = all(type(p) in (int, Sym) or p is None or _is_slice(p) for p in given)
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
    reaches_end = axis == len(source.shape)
    while parts and parts[-1] == EVERYTHING:
        parts.pop()
        reaches_end = False
    if node.op == "getitem" and all(part is None or part == EVERYTHING for part in parts):
        if node.shape is not None and node.shape.count(None) < 2 and 0 not in node.shape:
            return node.calling("torch.reshape", node.args[0], shape=_inferring(node.shape))
        if not parts and (same := draft.bypass(node)):
            return same
    leading = next((at for at, part in enumerate(parts) if part != EVERYTHING), 0)
    if not parts or (reaches_end and leading > 1):
        parts[:leading] = [ELLIPSIS]
    new = parts[0] if len(parts) == 1 else tuple(parts)
    return None if new == index else node.calling(node.op, node.args[0], new, *node.args[2:])


@RULES.on("Tensor.contiguous torch.ops.aten.contiguous.default torch.ops.aten.clone.default")
def layout_copy(node: Node, draft: Draft) -> Operand | None:
    """Whether `contiguous` copies depends on the device, so it goes unless something can tell."""
    form = node.kwargs.get("memory_format")
    if form != (Sym("torch.contiguous_format") if "clone" in node.op else None):
        return None
    source = node.args[0]
    if (
        form is None
        and type(source) is Ref
        and ops.base_name(draft.nodes[source.index].op) in FRESH
    ):
        return draft.bypass(node)
    if draft.mutated() or draft.mutated(source) or draft.strides_matter:
        return None
    return draft.bypass(node)
