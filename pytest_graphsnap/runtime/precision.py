"""Whether two sides compute in other dtypes, which no trial may excuse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch

from ..graph.facts import Aliases, facts
from ..graph.node import Node
from ..graph.ops import base_name, value_refs, words, written
from ..graph.types import TensorType, tensors_in
from ..graph.values import Ref
from .answer import Aspect
from .question import Program, Question, Role
from .steps import literal_numbers

#: These compute in float32 inside, whatever they are given.
_UPCAST_INSIDE = words(
    "rms_norm layer_norm group_norm scaled_dot_product_attention cross_entropy silu gelu"
)
#: What these make may grow with the input's size, even from zeros and ones.
_COUNTING = words("arange range linspace logspace cumsum sum count_nonzero matmul einsum")
_EXACT = words("zeros ones eye full tensor tril triu flip repeat where masked_fill neg add sub mul")
#: These cast an integer operand to the dtype of a float one.
_PROMOTING = words("add sub mul div pow")
#: How many binary digits a number keeps.
_BITS = {
    "float64": 53, "complex128": 53, "float32": 24, "complex64": 24, "float16": 11, "bfloat16": 8,
    "float8_e4m3fn": 4, "float8_e5m2": 3,
    "int64": 63, "int32": 31, "int16": 15, "uint8": 8, "int8": 7,
}  # fmt: skip

#: Dtypes by the arithmetic that is done in them. What only moves values has the name "".
_ByOperation = dict[str, set[str]]


def precision_change(question: Question) -> Aspect | None:
    """Counts are positions and the like. In bfloat16, they are wrong only from 257 on, so a short
    test would not show it."""
    activations, counts, constants = zip(*(_dtypes(question, side) for side in question.sides))
    return (
        _change(question, *activations)
        or _change(question, *counts)
        or (_change(question, *constants) if all(constants) else None)
    )


def _change(question: Question, old: _ByOperation, new: _ByOperation) -> Aspect | None:
    before, after = (set().union(*side.values()) for side in (old, new))
    if before == after:
        # With the same dtypes at hand, an operation that both have may still run in another.
        name = next((n for n in old if n and n in new and old[n] != new[n]), None)
        if name is None:
            return None
        before, after = old[name], new[name]
    for wide, narrow, program, other in (
        (before, after, question.new, question.old),
        (after, before, question.old, question.new),
    ):
        if wide - narrow == {"float32"} and narrow < wide and _fused(program) - _fused(other):
            return None
    lost = min(map(_bits, after), default=64) < min(map(_bits, before), default=64)
    lost = lost or max(map(_bits, after), default=0) < max(map(_bits, before), default=0)
    return Aspect.LOWER_PRECISION if lost else Aspect.HIGHER_PRECISION


def _bits(dtype: str) -> int:
    """A stored file can name any dtype. One that is not known counts as the narrowest."""
    return _BITS.get(dtype, 0)


def _fused(program: Program) -> set[str]:
    return {base_name(node.op) for node in program.nodes} & _UPCAST_INSIDE


def _dtypes(question: Question, program: Program) -> tuple[_ByOperation, ...]:
    """Return the dtypes of activations, of counts, and of constants that some dtype would round.

    For a count, float32 stands for any dtype that holds as much.
    """
    leaves = question.leaves
    active = {at for at, leaf in enumerate(leaves) if leaf.type.floating}
    counting = {at for at, leaf in enumerate(leaves) if leaf.role is Role.INTEGER}
    rounding = set(counting)
    activations = defaultdict(set, {"": {leaves[at].type.dtype for at in active}})
    counts, constants = defaultdict(set, {"": {"float32"}}), defaultdict[str, set[str]](set)
    for at, node in enumerate((*question.shared, *program.nodes), len(leaves)):
        sources = {ref.index for ref in value_refs(node)}
        moves = facts(node.op).aliases is not Aliases.NONE or node.op == "torch.cat"
        name = "" if moves else base_name(node.op).rstrip("_")
        if sources & active and (floats := {t.dtype for t in tensors_in(node.type) if t.floating}):
            active.add(at)
            activations[name] |= floats
            if name in _PROMOTING and sources & counting:
                counts[""].update(map(_at_most_float32, floats))
            continue
        is_count = sources & counting or _starts_a_count(node)
        for place, result in _results(question, program, node, at):
            if is_count:
                counting.add(place)
                counts[name].add(_at_most_float32(result.dtype))
            if is_count or sources & rounding or not _is_exact(node, name):
                rounding.add(place)
                if result.floating:
                    constants[name].add(result.dtype)
    return activations, counts, constants


def _is_exact(node: Node, name: str) -> bool:
    """Whether any dtype holds what it makes of zeros and ones, as it does a mask's numbers."""
    numbers = torch.tensor(literal_numbers(node) if name else [], dtype=torch.float64)
    return (not name or name in _EXACT) and torch.equal(numbers.bfloat16().double(), numbers)


def _starts_a_count(node: Node) -> bool:
    is_table = node.op == "torch.tensor" and bool(node.shape)
    return is_table or base_name(node.op).rstrip("_") in _COUNTING


def _results(
    question: Question, program: Program, node: Node, at: int
) -> Iterator[tuple[int, TensorType]]:
    """Yield the numbers that a node makes or overwrites, by their places."""
    targets = ((o.index, question.type_of(program, o)) for o in written(node) if type(o) is Ref)
    for place, result in ((at, node.type), *targets):
        yield from ((place, one) for one in tensors_in(result) if one.dtype != "bool")


def _at_most_float32(dtype: str) -> str:
    return dtype if _bits(dtype) < _bits("float32") else "float32"
