"""For each function that a mode is told about: its name in a graph, and how to treat it."""

from __future__ import annotations

import enum
import inspect
import math
import operator
import types
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F

from ...graph import ops
from ...graph.facts import Facts, facts
from . import private
from .binding import Plan, Signature, builtin_signatures, from_function, from_schemas, plan_call


class Kind(enum.IntEnum):
    #: Computes tensors, and becomes a node.
    OPERATION = enum.auto()
    #: Asks about a tensor, or arranges something, and computes nothing.
    QUERY = enum.auto()
    #: Turns a tensor's values into text.
    SHOW = enum.auto()
    SIZE = enum.auto()
    DEVICE = enum.auto()
    #: Gives Python a number or a list, as `item` does.
    READ = enum.auto()
    #: Hands a tensor's memory to code outside torch, as `numpy` does.
    ESCAPE = enum.auto()
    CAST = enum.auto()
    LITERAL = enum.auto()
    GRAD_MODE = enum.auto()
    FLEX_ATTENTION = enum.auto()
    HOOK = enum.auto()
    #: Has no name that a file could call, so the ATen operations inside it are recorded.
    UNNAMED = enum.auto()


@dataclass(slots=True)
class Function:
    """A torch callable as a graph names it: `op` is "F.linear", say, and `name` is "linear"."""

    op: str
    kind: Kind
    signatures: list[Signature] = field(default_factory=list)
    #: Whether the operands come the other way round, as in __rsub__.
    reflected: bool = False
    random: bool = False
    #: An attribute's name, which is the node's second argument.
    attribute: str = ""
    plans: dict[tuple[Any, ...], Plan] = field(default_factory=dict)
    facts: Facts = field(init=False)
    name: str = field(init=False)
    is_operator: bool = field(init=False)

    def __post_init__(self) -> None:
        self.facts, self.name = facts(self.op), ops.base_name(self.op)
        self.is_operator = self.op.startswith("torch.ops.")

    def plan(self, args: Any, kwargs: dict[str, Any]) -> Plan:
        """Return how to bind these arguments. It is cached by their types and keywords."""
        key: tuple[Any, ...] = tuple(map(type, args))
        if kwargs:
            key += (*kwargs, *map(type, kwargs.values()))
        plan = self.plans.get(key)
        if plan is None:
            plan = plan_call(self.signatures, args, kwargs, self.is_operator)
            names = {parameter.name: at for parameter, at in plan.keywords}
            effects = ops.may_write(self.op, names) or ops.may_draw(self.op, names)
            pure = not (effects or plan.writes or self.is_operator or self.attribute)
            plan = self.plans[key] = replace(plan, pure=pure)
        return plan


_KINDS = {
    Kind.QUERY: "dim ndimension stride storage_offset element_size is_contiguous is_floating_point "
    "is_complex is_signed is_inference is_conj is_neg is_pinned is_shared is_same_size is_set_to "
    "get_device result_type promote_types can_cast retain_grad record_stream "
    "dim_order data_ptr untyped_storage storage "
    "has_names share_memory_ __hash__ __dir__ __reduce_ex__ __setstate__ __dlpack_device__ "
    + private.QUERIES,
    Kind.SHOW: "__repr__ __format__",
    Kind.HOOK: "register_hook register_post_accumulate_grad_hook",
    Kind.SIZE: "size numel nelement __len__",
    Kind.READ: "item tolist equal allclose is_nonzero __bool__ __int__ __float__ __index__ "
    "__complex__ __contains__ " + private.ITEM,
    Kind.ESCAPE: "numpy __array__ __dlpack__ apply_ map_ map2_",
    Kind.CAST: "to type type_as float double half bfloat16 int long short char byte bool cfloat "
    "cdouble cpu cuda xpu pin_memory",
    Kind.LITERAL: "tensor as_tensor asarray new_tensor scalar_tensor",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_ATTRIBUTE_KINDS = {
    "shape": Kind.SIZE,
    "__cuda_array_interface__": Kind.ESCAPE,
    **dict.fromkeys(("device", "is_meta", "is_cpu", "is_cuda", "is_mps", "is_xpu"), Kind.DEVICE),
}
_OPERATORS = {
    "invert": "bitwise_not", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift", "floordiv": "floor_divide",
    "mod": "remainder", "truediv": "div", "pos": "positive",
    **{name: name for name in "add sub mul div pow matmul neg abs eq ne lt le gt ge".split()},
}  # fmt: skip
_TENSOR_ATTRIBUTES = ops.words("T mT H mH data real imag grad")
_PREFER_FUNCTIONAL = ("conv", "avg_pool", "pixel_", "cosine_sim", "pairwise", "bilinear", "prelu")

_known: dict[Any, Function] = {}


def is_cast(name: str) -> bool:
    """Return whether a tensor's method of this name only changes its dtype or its device."""
    return _KIND_OF.get(name) is Kind.CAST


def identify(function: Any) -> Function:
    """Return the name and the kind of a callable that a mode is given."""
    try:
        return _known[function]
    except KeyError:
        found = _identify(function)
        if found.kind is not Kind.UNNAMED:  # Do not keep a user's closures alive.
            _known[function] = found
        return found


def _identify(function: Any) -> Function:
    name = getattr(function, "__name__", "")
    if function is private.set_grad_enabled:
        return Function(name, Kind.GRAD_MODE)
    if name in ("__get__", "__set__", "__delete__"):
        return _attribute(function.__self__, name)
    if isinstance(function, private.Operator | private.OperatorPacket):
        return _operator(function)
    if isinstance(function, private.HigherOrderOperator):
        kind = Kind.FLEX_ATTENTION if name == "flex_attention" else Kind.OPERATION
        return Function(f"torch.ops.higher_order.{name}", kind)
    if getattr(function, "__qualname__", "").startswith(private.TENSOR_CLASSES):
        return _method(function, name)
    op = _public_names().get(id(function))
    if op is None:
        return Function(name, Kind.UNNAMED)
    kind = _KIND_OF.get(ops.base_name(op), Kind.OPERATION)
    if isinstance(function, types.FunctionType):
        return Function(op, kind, from_function(function))
    return Function(op, kind, builtin_signatures(name))


def _attribute(descriptor: Any, access: str) -> Function:
    name = getattr(descriptor, "fget", descriptor).__name__
    if access == "__set__" and name in ("requires_grad", "data", "real", "imag"):
        return Function("setattr", Kind.OPERATION, attribute=name)
    if access != "__get__":
        return Function(name, Kind.QUERY)
    if name in _TENSOR_ATTRIBUTES:
        return Function("getattr", Kind.OPERATION, attribute=name)
    return Function(name, _ATTRIBUTE_KINDS.get(name, Kind.QUERY))


def _operator(function: Any) -> Function:
    op = f"torch.ops.{function}"
    if op.startswith("torch.ops.profiler."):
        return Function(op, Kind.QUERY)
    packet = isinstance(function, private.OperatorPacket)
    overloads = [getattr(function, n) for n in function.overloads()] if packet else [function]
    signatures = from_schemas([private.schema_of(overload) for overload in overloads])
    # ATen marks attention and RNNs as random whatever their dropout, so its names decide.
    random = ops.foreign(op) and torch.Tag.nondeterministic_seeded in overloads[0].tags
    reads = not ops.foreign(op) and _KIND_OF.get(ops.base_name(op)) is Kind.READ
    return Function(op, Kind.READ if reads else Kind.OPERATION, signatures, random=random)


def _method(function: Any, name: str) -> Function:
    """Describe a tensor method. `x.add(y)` and `x + y` both become "torch.add"."""
    if name in _KIND_OF:
        op = "torch." + name if name in ("equal", "allclose") else "Tensor." + name
        return Function(op, _KIND_OF[name], builtin_signatures(name))
    if name in ("__getitem__", "__setitem__"):
        return Function(name.strip("_"), Kind.OPERATION)
    if name == "__deepcopy__":
        return Function("Tensor.__deepcopy__", Kind.OPERATION)
    if name == "new":
        return Function(name, Kind.UNNAMED)
    word, reflected = name.strip("_"), False
    if name.startswith("__"):
        reflected = word not in _OPERATORS and word[0] == "r" and word[1:] in _OPERATORS
        in_place = word not in _OPERATORS and word[0] == "i" and word[1:] in _OPERATORS
        word = word[1:] if reflected or in_place else word
        if word not in _OPERATORS:
            return Function(name, Kind.UNNAMED)
        name = _OPERATORS[word] + "_" * in_place
    elif isinstance(function, types.FunctionType) and not hasattr(function, "__wrapped__"):
        return Function("Tensor." + name, Kind.OPERATION, from_function(function))
    has_function = inspect.isbuiltin(getattr(torch, name, None)) and not name.endswith("_")
    op = ("torch." if has_function else "Tensor.") + name
    signatures = builtin_signatures(name)
    if name == "where":  # The only method whose tensor is not its function's first argument.
        return Function("torch.where", Kind.OPERATION, signatures, attribute="method")
    return Function(op, Kind.OPERATION, signatures, reflected)


@cache
def _public_names() -> dict[int, str]:
    """Return the dotted name of each public function, by its id.

    Of several, the last namespace here wins, but for `_PREFER_FUNCTIONAL`; within one, `__name__`.
    """
    spaces: dict[str, Any] = {
        "torch.nn.init": torch.nn.init, "torch.sparse": torch.sparse, "torch.nested": torch.nested,
        **private.NN_BUILTINS, "torch.special": torch.special,
        "torch.linalg": torch.linalg, "torch.fft": torch.fft, "F": F, "torch": torch,
    }  # fmt: skip
    names = {id(torch.autograd.grad): "torch.autograd.grad"}
    for prefix, space in spaces.items():
        for name, value in sorted(vars(space).items(), reverse=True):
            if not inspect.isroutine(value):
                continue
            earlier = names.get(id(value), "")
            own = value.__name__ == name or not earlier.startswith(prefix + ".")
            functional = earlier.startswith("F.") and name.startswith(_PREFER_FUNCTIONAL)
            if own and not functional:
                names[id(value)] = f"{prefix}.{name}"
    return names


def resolve(op: str) -> Any:
    """Return the function that a dotted name in a graph stands for."""
    root, *rest = op.split(".")
    roots = {"torch": torch, "F": F, "Tensor": torch.Tensor, "operator": operator, "math": math}
    return reduce(getattr, rest, roots[root])
