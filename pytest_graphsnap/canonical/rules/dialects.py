"""Rules for older and NumPy-style ways to call an operation."""

from __future__ import annotations

from ...graph.node import Node
from ..draft import Draft
from ..engine import Rules
from .call_forms import is_number, updated, without

RULES = Rules()


@RULES.on("torch.softmax torch.log_softmax F.softmin")
def implicit_softmax_axis(node: Node, draft: Draft) -> Node | None:
    """Write out the `dim` that torch.nn.functional picks by the rank when none is given."""
    if node.shape is None or node.kwargs.get("dim") is not None:
        return None
    return updated(node, {"dim": int(len(node.shape) not in (0, 1, 3)), **without(node, "dim")})


@RULES.on("torch.floor_divide")
def floor_division(node: Node, draft: Draft) -> Node | None:
    if without(node, "out"):
        return None
    return node.calling("torch.div", *node.args, **node.kwargs, rounding_mode="floor")


@RULES.on("torch.hstack torch.vstack", args=1)
def stacking(node: Node, draft: Draft) -> Node | None:
    if type(node.args[0]) is not tuple or without(node, "out"):
        return None
    if not all((part := draft.tensor(item)) and len(part.shape) > 1 for item in node.args[0]):
        return None
    return node.calling("torch.cat", *node.args, dim=int(node.op == "torch.hstack"), **node.kwargs)


@RULES.on("torch.linalg.vector_norm torch.linalg.norm")
def vector_norm(node: Node, draft: Draft) -> Node | None:
    order = node.kwargs.get("ord", 2)
    if type(node.kwargs.get("dim")) is not int or not is_number(order) or "p" in node.kwargs:
        return None
    return node.calling("torch.norm", *node.args, p=order, **without(node, "ord"))


@RULES.on("torch.polygamma")
def polygamma_method(node: Node, draft: Draft) -> Node | None:
    """Write `x.polygamma(n)` as the function, which takes the tensor last."""
    given = [*node.args, *node.kwargs.values()]
    if len(given) != 2 or not draft.tensor(given[0]) or type(given[1]) is not int:
        return None
    return node.calling(node.op, n=given[1], input=given[0])


@RULES.on("torch.meshgrid")
def matrix_indexing(node: Node, draft: Draft) -> Node | None:
    return None if "indexing" in node.kwargs else updated(node, {**node.kwargs, "indexing": "ij"})


@RULES.where(lambda op: op.startswith("F."))
def loss_reduction(node: Node, draft: Draft) -> Node | None:
    """Replace the old flags `size_average` and `reduce` by the `reduction` that they mean."""
    if not ({"size_average", "reduce"} & node.kwargs.keys()) or node.op == "F.kl_div":
        return None
    kwargs = without(node, "size_average", "reduce", "reduction")
    if not node.kwargs.get("reduce", True):
        kwargs["reduction"] = "none"
    elif not node.kwargs.get("size_average", True):
        kwargs["reduction"] = "sum"
    return updated(node, kwargs)


@RULES.on("torch.eq", args=2)
def negated_mask(node: Node, draft: Draft) -> Node | None:
    mask, other = draft.tensor(node.args[0]), node.args[1]
    negates = mask and mask.dtype == "bool" and other in (0, False) and not node.kwargs
    return node.calling("torch.bitwise_not", node.args[0]) if negates else None
