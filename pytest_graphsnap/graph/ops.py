"""What is known about operations from their names alone."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from .node import Node
from .tags import Collective, Flag, Writes
from .values import Operand, Ref, Value, collect_operands


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Look at a value and compute nothing: a Python branch, an assertion, a value that leaves torch.
CHECKS = words("branch expect escape")
#: Stay in the graph although nothing reads them.
SINKS = CHECKS | words("input return keep gradient collective")
COMMUTATIVE = words(
    "torch.add torch.mul torch.maximum torch.minimum torch.eq torch.ne torch.bitwise_and "
    "torch.bitwise_or torch.bitwise_xor torch.logical_and torch.logical_or torch.logical_xor "
    "torch.logaddexp torch.hypot operator.add operator.mul operator.eq operator.ne accumulate"
)
#: May return a view of their first operand, or that operand itself.
VIEWS = words(
    "alias adjoint as_strided atleast_1d atleast_2d atleast_3d broadcast_to chunk conj "
    "conj_physical contiguous detach diagonal dsplit expand expand_as flatten getattr getitem "
    "hsplit imag moveaxis movedim narrow permute positive ravel real reshape reshape_as "
    "resolve_conj resolve_neg select slice split split_with_sizes squeeze sum_to_size swapaxes "
    "swapdims t tensor_split to transpose unbind unflatten unfold unsafe_chunk unsafe_split "
    "unsqueeze view view_as view_as_complex view_as_real vsplit _unsafe_view _reshape_alias "
    "lift_fresh to_local from_local redistribute full_tensor wait_tensor values indices"
)
#: Change how a tensor views its storage, when done in place.
RESTRIDING = VIEWS | words("resize resize_as set assign")
#: May return views of any of their operands.
GATHERING_VIEWS = words("broadcast_tensors meshgrid einsum atleast_1d atleast_2d atleast_3d assign")
DROPOUTS = words(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout"
)
_DRAWS = words(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal "
    "poisson binomial uniform random exponential geometric cauchy log_normal gumbel_softmax "
    "_standard_gamma _sample_dirichlet native_dropout fractional_max_pool2d fractional_max_pool3d "
    "kaiming_uniform kaiming_normal trunc_normal"
)
_RANDOM_KEYS = words("training dropout_p dropout")
#: A call without one of these keywords writes only if its name or its tags say so.
WRITE_KEYS = words("out inplace running_mean max_norm training")
_STATISTICS = words("batch_norm instance_norm native_batch_norm cudnn_batch_norm")


@lru_cache(maxsize=4096)
def base_name(op: str) -> str:
    """Return "add" for torch.add, Tensor.add and torch.ops.aten.add.Tensor."""
    parts = op.split(".")
    return parts[3] if op.startswith("torch.ops.") and len(parts) > 3 else parts[-1]


@lru_cache(maxsize=4096)
def in_place(op: str) -> bool:
    name = base_name(op)
    marked = name.endswith("_") and not name.endswith("__") and not foreign(op)
    return marked or op in ("setitem", "assign")


def foreign(op: str) -> bool:
    """Whether this is an operator from outside ATen, whose name tells nothing."""
    return op.startswith("torch.ops.") and not op.startswith("torch.ops.aten.")


def commutes(node: Node) -> bool:
    return node.op in COMMUTATIVE and not node.kwargs


def written(node: Node) -> list[Operand]:
    """Return the operands that a node writes to."""
    kwargs = node.kwargs
    if not (node.tags or in_place(node.op)) and WRITE_KEYS.isdisjoint(kwargs):
        return []
    targets: list[Value] = []
    if in_place(node.op) or (kwargs and kwargs.get("inplace") is True):
        targets += node.args[:1]
    if kwargs:
        targets.append(kwargs.get("out"))
        name = base_name(node.op)
        if name in _STATISTICS:
            if kwargs.get("training", kwargs.get("use_input_stats", name == "instance_norm")):
                targets += [kwargs.get("running_mean"), kwargs.get("running_var")]
                # They are positional where the signature requires them.
                targets += {"F.batch_norm": node.args[1:3]}.get(node.op, node.args[3:5])
        elif "max_norm" in kwargs and name.startswith("embedding"):
            targets += node.args[1:2]
    for tag in node.tagged(Writes) if node.tags else ():
        at = tag.argument
        targets += [kwargs.get(at)] if isinstance(at, str) else node.args[at : at + 1]
    return collect_operands(targets, []) if targets else []


@lru_cache(maxsize=4096)
def _bare(op: str) -> str:
    return base_name(op).rstrip("_")


def draws(node: Node) -> bool:
    """Whether a node advances a random generator."""
    return Flag.RANDOM in node.tags or call_draws(node.op, node.kwargs)


def call_draws(op: str, kwargs: Mapping[str, Value]) -> bool:
    name = _bare(op)
    if name in _DRAWS:
        return True
    if name in DROPOUTS:
        default = "alpha" not in name
        return bool(kwargs.get("training", kwargs.get("train", default)) and kwargs.get("p", 0.5))
    if not kwargs or _RANDOM_KEYS.isdisjoint(kwargs):
        return False
    if name == "rrelu":
        return bool(kwargs.get("training"))
    rate = kwargs.get("dropout_p", kwargs.get("dropout"))
    return bool(rate and kwargs.get("training", kwargs.get("train", True)))


def collectives(node: Node) -> list[Collective]:
    return node.tagged(Collective) if node.tags else []


def ordered(node: Node) -> bool:
    """Whether a node has an effect besides its writes, and so keeps its place among its like."""
    if node.tags and (Flag.EFFECT in node.tags or node.tagged(Collective)):
        return True
    return draws(node)


def value_refs(node: Node) -> list[Ref]:
    return [operand for operand in node.operands if type(operand) is Ref]
