"""The rules of `split_bias=True`, which make fused and unfused biases read the same."""

from __future__ import annotations

from dataclasses import replace

from ...graph.modes import NO_GRAD
from ...graph.node import Node
from ...graph.types import TensorType
from ...graph.values import Ref, State, Sym
from ..draft import Draft
from ..engine import Rules
from .call_forms import without

RULES = Rules()


@RULES.on(
    "F.linear F.conv1d F.conv2d F.conv3d F.conv_transpose1d F.conv_transpose2d F.conv_transpose3d"
)
def split_bias(node: Node, draft: Draft) -> Node | None:
    bias = node.kwargs.get("bias")
    vector, result = draft.tensor(bias), node.type
    if not vector or type(result) is not TensorType or not vector.static:
        return None
    product = draft.emit(node.calling(node.op, *node.args, **without(node, "bias")), result)
    if node.op != "F.linear":
        shape = (*vector.shape, *[1] * int(node.op[-2]))
        column = replace(vector, shape=shape)
        bias = draft.emit(node.calling("torch.reshape", bias, shape=shape), column)
    if vector.dtype != result.dtype:  # Autocast would have cast it along with the weight.
        cast = replace(draft.tensor(bias) or vector, dtype=result.dtype)
        bias = draft.emit(node.calling("Tensor.to", bias, dtype=Sym("torch." + result.dtype)), cast)
    return node.calling("torch.add", product, bias)


@RULES.on("torch.addmm", args=3)
def split_addmm(node: Node, draft: Draft) -> Node | None:
    bias, *factors = node.args
    vector = draft.tensor(bias)
    if node.kwargs or not vector or vector.dtype != node.dtype or not vector.strided:
        return None
    product = draft.emit(node.calling("torch.matmul", *factors), node.type)
    return node.calling("torch.add", product, bias)


@RULES.on("torch.add", args=2)
def bare_bias(node: Node, draft: Draft) -> Node | None:
    """Drop the leading 1s of a reshaped bias, since broadcasting supplies them."""
    for position, operand in enumerate(node.args):
        other = draft.tensor(node.args[1 - position])
        if type(operand) is not Ref or not other or other.shape != node.shape:
            continue
        view, result = draft.nodes[operand.index], draft.tensor(operand)
        of_state = view.op == "torch.reshape" and [*map(type, view.args)] == [State]
        if not (of_state and result) or node.kwargs or draft.mutated(operand):
            continue
        if NO_GRAD in view.modes and NO_GRAD not in node.modes:
            continue  # The view keeps the gradient from the bias.
        shape = result.shape
        while len(shape) > 1 and shape[0] == 1:
            shape = shape[1:]
        if shape != result.shape:
            bias: Ref | State = view.args[0]
            bare = replace(result, shape=shape)
            if draft.tensor(bias) != bare:
                bias = draft.emit(node.calling("torch.reshape", bias, shape=shape), bare)
            return node.calling(node.op, node.args[1 - position], bias)
    return None
