"""Whether two sides compute in other dtypes, which no trial may excuse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from ..graph.facts import Aliases, facts
from ..graph.node import Node
from ..graph.ops import base_name, value_refs, words, written
from ..graph.types import TensorType, tensors_in
from ..graph.values import Ref
from ..verify.answer import Aspect
from .accuracy import in_dtype
from .interpreter import Interpreter, Raised, Settings
from .question import Program, Question, Role

#: These compute in float32 inside, whatever they are given.
_UPCAST_INSIDE = words(
    "rms_norm layer_norm group_norm scaled_dot_product_attention cross_entropy silu gelu"
)
#: What these make may grow with the input's size, even from zeros and ones.
_COUNTING = words(
    "arange range linspace logspace cumsum sum mean count_nonzero matmul einsum "
    "nonzero argwhere argmax argmin argsort tril_indices triu_indices"
)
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
    activations, counts, floats = zip(*(_dtypes(question, side) for side in question.sides))
    return (
        _change(question, *activations)
        or _change(question, *counts)
        or (_change(question, *floats) if all(floats) else None)
    )


def rounding_change(
    question: Question, interpreter: Interpreter, given: Sequence[torch.Tensor]
) -> Aspect | None:
    """Say whether only one side has a constant that a narrow dtype rounds, as bfloat16 does -1e4.
    One that it holds, such as a mask's 0 and `-inf`, may be made in any dtype."""
    try:
        old, new = (_rounding(question, side, interpreter, given) for side in question.sides)
    except Raised:
        return None  # The CPU lacks some kernels in some dtypes.
    return None if old == new else Aspect.LOWER_PRECISION if new - old else Aspect.HIGHER_PRECISION


def _rounding(
    question: Question, program: Program, interpreter: Interpreter, given: Sequence[torch.Tensor]
) -> set[str]:
    active = _activations(question, program)
    narrow = {
        at: node.dtype
        for at, node in enumerate((*question.shared, *program.nodes), len(question.leaves))
        if at not in active and node.dtype in ("float16", "bfloat16")
    }
    if not narrow:
        return set()
    exact = interpreter.run(program, given, Settings()).values
    own = interpreter.run(program, in_dtype(question, given, None), Settings(None)).values
    return {dtype for at, dtype in narrow.items() if not _is_equal(own[at], exact[at])}


def _is_equal(own: object, exact: object) -> bool:
    if not (isinstance(own, torch.Tensor) and isinstance(exact, torch.Tensor)):
        return False
    return torch.equal(own.double(), exact.double())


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
    """Return the dtypes of activations, of counts, and of the floats among the counts.

    For the second, float32 stands for any dtype that holds as much. A count that is moved or cast
    is listed under the operation that made it.
    """
    leaves, active = question.leaves, _activations(question, program)
    makers = {at: "input" for at, leaf in enumerate(leaves) if leaf.role is Role.INTEGER}
    activations = defaultdict(set, {"": {leaf.type.dtype for leaf in leaves if leaf.type.floating}})
    counts, floats = defaultdict(set, {"": {"float32"}}), defaultdict[str, set[str]](set)
    for at, node in enumerate((*question.shared, *program.nodes), len(leaves)):
        sources = [ref.index for ref in value_refs(node)]
        made_by = [makers[source] for source in sources if source in makers]
        moves = facts(node.op).aliases is not Aliases.NONE or node.op == "torch.cat"
        name = "" if moves else base_name(node.op).rstrip("_")
        if at in active:
            activations[name] |= (own := {t.dtype for t in tensors_in(node.type) if t.floating})
            for maker in made_by if name in _PROMOTING else ():
                counts[maker].update(map(_at_most_float32, own))
        elif made_by or _starts_a_count(node) or not active.isdisjoint(sources):
            for place, result in _results(question, program, node, at):
                makers[place] = name or next(iter(made_by), base_name(node.op))
                counts[makers[place]].add(_at_most_float32(result.dtype))
                if result.floating:
                    floats[name].add(result.dtype)
    return activations, counts, floats


def _activations(question: Question, program: Program) -> set[int]:
    """Return the places of the floats that are computed from float leaves."""
    active = {at for at, leaf in enumerate(question.leaves) if leaf.type.floating}
    for at, node in enumerate((*question.shared, *program.nodes), len(question.leaves)):
        reads_one = any(ref.index in active for ref in value_refs(node))
        if reads_one and any(t.floating for t in tensors_in(node.type)):
            active.add(at)
    return active


def _starts_a_count(node: Node) -> bool:
    is_table = node.op == "torch.tensor" and any(size != 1 for size in node.shape or ())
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
