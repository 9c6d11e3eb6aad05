"""Rules that give an operation one name and its arguments one form."""

from __future__ import annotations

import string

from ...graph import ops
from ...graph.facts import facts_by_name
from ...graph.node import Node
from ...graph.types import TensorType
from ...graph.values import Operand, Ref, State, Sym, Value, same_literals
from ..draft import Draft
from ..engine import Rules
from .call_forms import MAX_LOOKBACK, as_float, is_number, is_slice, updated, without

RULES = Rules()


def _table(prefix: str, text: str) -> dict[str, str]:
    pairs = (entry.split("=") for entry in text.split())
    return {prefix + old: new if "." in new else "torch." + new for old, new in pairs}


SYNONYMS = {
    **_table(
        "torch.",
        "absolute=abs negative=neg multiply=mul divide=div true_divide=div subtract=sub "
        "concat=cat concatenate=cat clip=clamp greater=gt greater_equal=ge less=lt less_equal=le "
        "not_equal=ne arccos=acos arcsin=asin arctan=atan arctan2=atan2 arccosh=acosh "
        "arcsinh=asinh arctanh=atanh fix=trunc mm=matmul bmm=matmul linalg.matmul=matmul "
        "special.expit=sigmoid special.erf=erf special.expm1=expm1 special.log1p=log1p "
        "special.softmax=softmax special.log_softmax=log_softmax special.logsumexp=logsumexp "
        "ger=outer row_stack=vstack rms_norm=F.rms_norm layer_norm=F.layer_norm "
        "group_norm=F.group_norm selu=F.selu celu=F.celu max_pool1d=F.max_pool1d "
        "max_pool2d=F.max_pool2d max_pool3d=F.max_pool3d relu_=Tensor.relu_ "
        "tanh_=Tensor.tanh_ sigmoid_=Tensor.sigmoid_ clamp_=Tensor.clamp_",
    ),
    **_table("F.", "softmax=softmax log_softmax=log_softmax"),
    **_table("Tensor.", "norm=norm unique=unique unique_consecutive=unique_consecutive"),
    **_table(
        "torch.ops.aten.",
        "add.Tensor=add add.Scalar=add mul.Tensor=mul mul.Scalar=mul sub.Tensor=sub "
        "div.Tensor=div div.Scalar=div add_.Tensor=Tensor.add_ mul_.Tensor=Tensor.mul_",
    ),
}


@RULES.where(SYNONYMS.__contains__)
def synonym(node: Node, draft: Draft) -> Node:
    return node.calling(SYNONYMS[node.op], *node.args, **node.kwargs)


@RULES.on("F.relu")
def relu(node: Node, draft: Draft) -> Node:
    return node.calling("Tensor.relu_" if node.kwargs.get("inplace") else "torch.relu", *node.args)


@RULES.where(lambda op: op.startswith("F."))
def inplace_flag(node: Node, draft: Draft) -> Node | None:
    """`inplace=1` is `inplace=True`."""
    flag = node.kwargs.get("inplace")
    return updated(node, {**node.kwargs, "inplace": True}) if flag and is_number(flag) else None


@RULES.on("torch.dropout")
def dropout(node: Node, draft: Draft) -> Node | None:
    if node.kwargs.keys() != {"p", "train"}:
        return None
    mode = {} if node.kwargs["train"] else {"training": False}
    return node.calling("F.dropout", *node.args, p=node.kwargs["p"], **mode)


@RULES.on("torch.square", args=1)
def square(node: Node, draft: Draft) -> Node:
    return node.calling("torch.pow", *node.args, 2, **node.kwargs)


@RULES.on("torch.clamp_min torch.clamp_max", args=2)
def one_sided_clamp(node: Node, draft: Draft) -> Node | None:
    if without(node, "out"):
        return None
    return node.calling("torch.clamp", node.args[0], **{node.op[-3:]: node.args[1]}, **node.kwargs)


@RULES.on("torch.max torch.min", args=2)
def elementwise_extreme(node: Node, draft: Draft) -> Node | None:
    both = all(map(draft.tensor, node.args))
    return node.calling(node.op + "imum", *node.args, **node.kwargs) if both else None


@RULES.on("torch.lt torch.le", args=2)
def comparison(node: Node, draft: Draft) -> Node | None:
    """Write `a < b` as `b > a`."""
    if not all(map(draft.tensor, node.args)) or _keeps_order(node, draft):
        return None
    return node.calling("torch.g" + node.op[-1], *reversed(node.args), **node.kwargs)


@RULES.where(lambda op: op.startswith("torch.") and ops.may_commute(op), args=2)
def fixed_order(node: Node, draft: Draft) -> Node | None:
    """Write `torch.add` as the method, whose operands are never sorted, if their order matters."""
    if not _keeps_order(node, draft) or node.kwargs:
        return None
    return node.calling("Tensor." + ops.base_name(node.op), *node.args)


def _keeps_order(node: Node, draft: Draft) -> bool:
    """Whether swapping the operands could change the result's strides, and so a later value."""
    if len(node.operands) != 2 or not draft.order_matters():
        return False
    tensors = map(draft.tensor, node.args)
    return all(t and t.strided and sum(size != 1 for size in t.shape) > 1 for t in tensors)


@RULES.on("torch.rsub", args=2)
def reversed_subtraction(node: Node, draft: Draft) -> Node:
    return node.calling("torch.sub", *reversed(node.args), **node.kwargs)


@RULES.on("operator.add torch.add", args=2)
def joined_sequences(node: Node, draft: Draft) -> Node | None:
    """Write a GraphModule's `+` on shapes or tuples as `operator.concat`, which is not sorted."""
    if type(node.type) is TensorType or node.kwargs:
        return None
    joins = any(_is_sequence(arg, draft) for arg in node.args)
    return node.calling("operator.concat", *node.args) if joins else None


def _is_sequence(value: Value, draft: Draft) -> bool:
    """Whether it is a tuple, a shape or a split's parts, also after `[a:b]` or `* n`."""
    for _ in range(MAX_LOOKBACK):
        if type(value) is not Ref or value.item or draft.tensor(value):
            break
        node = draft.nodes[value.index]
        name, rest = ops.base_name(node.op), node.args[1:]
        repeated = name == "mul" and node.args
        if not (repeated or (name == "getitem" and any(map(is_slice, rest)))):
            whole_shape = rest == ("shape",) or (name == "size" and not (rest or node.kwargs))
            return whole_shape or facts_by_name(name).splits or node.op == "operator.concat"
        value = node.args[0]
    return type(value) is tuple


@RULES.on("torch.add torch.mul", args=2)
def tensor_first(node: Node, draft: Draft) -> Node | None:
    a, b = node.args
    swap = not node.kwargs and type(a) not in (Ref, State) and type(b) in (Ref, State)
    return node.calling(node.op, b, a) if swap else None


@RULES.on("torch.logical_and torch.logical_or torch.logical_xor torch.logical_not")
def logic_on_booleans(node: Node, draft: Draft) -> Node | None:
    if all((t := draft.tensor(arg)) and t.dtype == "bool" for arg in node.args):
        return node.calling(node.op.replace("logical", "bitwise"), *node.args, **node.kwargs)
    return None


@RULES.where(lambda op: op == "setitem" or facts_by_name(ops.base_name(op)).promotes_scalars)
def float_scalars(node: Node, draft: Draft) -> Node | None:
    """Write an integer as a float, if it is combined with a float tensor."""
    start = 2 if node.op == "setitem" else 0
    if not node.kwargs and int not in map(type, node.args):
        return None
    bounds = [key for key in ("min", "max", "alpha") if type(node.kwargs.get(key)) is int]
    if not bounds and int not in map(type, node.args[start:]):
        return None
    if node.op.startswith(("operator.", "torch.ops.")):
        return None
    operands = node.args[:1] if start or ops.in_place(node.op) else node.args
    if not any((t := draft.tensor(arg)) and t.floating for arg in operands):
        return None
    args = (*node.args[:start], *map(as_float, node.args[start:]))
    kwargs = {key: as_float(v) if key in bounds else v for key, v in node.kwargs.items()}
    same = same_literals((*args, *kwargs.values()), (*node.args, *node.kwargs.values()))
    return None if same else node.calling(node.op, *args, **kwargs)


@RULES.on("torch.var torch.std torch.var_mean torch.std_mean")
def bessel_correction(node: Node, draft: Draft) -> Node | None:
    correction = node.kwargs.get("correction", int(bool(node.kwargs.get("unbiased", True))))
    kwargs = without(node, "correction", "unbiased")
    return updated(node, kwargs if correction == 1 else {**kwargs, "correction": correction})


@RULES.on("torch.norm")
def euclidean_norm(node: Node, draft: Draft) -> Node | None:
    """Drop `p=2` and `p="fro"`, which are the same norm along one axis or over all."""
    euclidean = node.kwargs.get("p", "fro") in ("fro", 2) and type(node.kwargs.get("dim", 0)) is int
    return updated(node, without(node, "p")) if euclidean else None


@RULES.on("torch.einsum")
def einsum_letters(node: Node, draft: Draft) -> Node | None:
    """Rename the letters in order of appearance, if the equation has an explicit result."""
    if not node.args or type(node.args[0]) is not str or node.kwargs:
        return None
    equation, *operands = node.args
    if len(operands) == 1 and type(operands[0]) is tuple:
        operands = list(operands[0])
    equation = equation.replace(" ", "")
    if "->" in equation:
        letters = dict.fromkeys(filter(str.isalpha, equation))
        equation = equation.translate(dict(zip(map(ord, letters), string.ascii_letters)))
    args = (equation, *operands)
    return None if args == node.args else node.calling(node.op, *args)


@RULES.on(
    "torch.zeros torch.ones torch.full torch.empty torch.zeros_like torch.ones_like "
    "torch.full_like torch.empty_like Tensor.new_zeros Tensor.new_ones Tensor.new_full "
    "Tensor.new_empty"
)
def filled(node: Node, draft: Draft) -> Node | None:
    """Write `zeros_like`, `new_ones` and the like as a factory with explicit size and dtype."""
    result = node.type
    extra = without(node, "size", "dtype", "fill_value")
    if type(result) is not TensorType or not result.static or result.layout or extra:
        return None
    name = ops.base_name(node.op).removeprefix("new_").removesuffix("_like")
    if node.op.endswith("_like") and draft.mutated() and draft.strides_matter():
        return None
    kwargs: dict[str, Value] = {"size": result.shape}
    if name == "full":
        if "fill_value" not in node.kwargs and len(node.args) != 2:
            return None
        fill = node.kwargs["fill_value"] if "fill_value" in node.kwargs else node.args[1]
        fill = float(fill) if result.floating and type(fill) is int and abs(fill) < 2**64 else fill
        name = {"0": "zeros", "0.0": "zeros", "1": "ones", "1.0": "ones"}.get(repr(fill), name)
        kwargs.update({"fill_value": fill} if name == "full" else {})
    kwargs["dtype"] = Sym("torch." + result.dtype)
    if node.op == "torch." + name:
        return updated(node, kwargs)
    return node.calling("torch." + name, **kwargs)


@RULES.on("torch.arange")
def arange(node: Node, draft: Draft) -> Node | None:
    bounds = [*node.args, *([node.kwargs["step"]] if "step" in node.kwargs else [])]
    complete = 1 <= len(bounds) <= 3 and ("step" not in node.kwargs or len(node.args) == 2)
    if node.dtype is None or without(node, "step", "dtype") or not complete:
        return None
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    whole = [int(b) if type(b) is float and b.is_integer() else b for b in (start, end, step)]
    args = whole if whole[2] != 1 else whole[:2] if whole[0] != 0 else whole[1:2]
    implied = node.dtype == "int64" and float not in map(type, args)
    new = node.calling(node.op, *args, **{} if implied else {"dtype": Sym("torch." + node.dtype)})
    return None if repr((new.args, new.kwargs)) == repr((node.args, node.kwargs)) else new


@RULES.on("torch.rand torch.randn torch.randint torch.eye torch.linspace")
def default_dtype(node: Node, draft: Draft) -> Node | None:
    if "dtype" in node.kwargs or node.dtype is None:
        return None
    return updated(node, {**node.kwargs, "dtype": Sym("torch." + node.dtype)})


@RULES.on("getattr", args=2)
def tensor_attribute(node: Node, draft: Draft) -> Node | None:
    """Write `.data` as `detach`, although autograd notices a write only through the latter."""
    name = {"data": "detach", "real": "real", "imag": "imag"}.get(node.args[1])
    return node.calling("torch." + name, node.args[0]) if name else None


@RULES.on("torch.ops.aten.new_zeros.default")
def aten_zeros(node: Node, draft: Draft) -> Node | None:
    """Write `new_zeros` as `zeros`. Which one a backward formula calls varies by torch release."""
    result = node.type
    if type(result) is not TensorType or not result.static or result.layout:
        return None
    dtype = Sym("torch." + result.dtype)
    return node.calling("torch.ops.aten.zeros.default", size=result.shape, dtype=dtype)


@RULES.on("torch.ops.aten.alias.default")
def alias(node: Node, draft: Draft) -> Operand | None:
    return draft.bypass(node)
