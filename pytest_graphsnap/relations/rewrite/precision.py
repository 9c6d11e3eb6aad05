"""Which dtypes the two sides compute in. Trials in float64 cannot see that."""

from __future__ import annotations

from collections import defaultdict
from typing import TypeAlias

from ...graph import ops
from ...graph.facts import facts, row_name
from ...graph.node import Node
from ...graph.traversal import producers
from ...graph.types import TensorType, tensors_in
from ...graph.values import Ref
from ...runtime.program import Program
from ...verify.answer import Aspect
from ...verify.leaves import Role
from .sides import Rewrite

#: How many binary digits a number keeps.
_BITS = {
    "float64": 53, "complex128": 53, "float32": 24, "complex64": 24, "float16": 11, "bfloat16": 8,
    "float8_e4m3fn": 4, "float8_e5m2": 3,
    "int64": 63, "int32": 31, "int16": 15, "uint8": 8, "int8": 7,
}  # fmt: skip
_FLOAT32 = _BITS["float32"]

#: Dtypes by the operation that computes in them. What only moves values has the name "".
_Dtypes: TypeAlias = dict[str, set[str]]


def rounded_nodes(program: Program) -> set[int]:
    """Return the nodes whose rounding is part of what the program computes.

    Those are the casts to a dtype that is narrower than any leaf's, as in fake quantization, and
    the constants in a dtype that is narrower than float32.
    """
    leaves = (_bits(leaf.type.dtype) for leaf in program.leaves if leaf.is_activation)
    working = min([_FLOAT32, *leaves])
    found = set()
    for at, node in program.indexed():
        if node.dtype and "float" in node.dtype and (ops.is_cast(node) or not ops.is_view(node.op)):
            if at not in program.activations:
                is_rounded = _bits(node.dtype) < _FLOAT32
            else:
                is_rounded = ops.is_cast(node) and _bits(node.dtype) < working
            if is_rounded:
                found.add(at)
    return found


def precision_change(rewrite: Rewrite) -> Aspect | None:
    """Say how the new side's dtypes differ from the old one's, if they do."""
    old_counts, old_floats = _count_dtypes(rewrite.old)
    new_counts, new_floats = _count_dtypes(rewrite.new)
    return (
        _change(rewrite, _activation_dtypes(rewrite.old), _activation_dtypes(rewrite.new))
        or _change(rewrite, old_counts, new_counts)
        or (_change(rewrite, old_floats, new_floats) if old_floats and new_floats else None)
    )


def reinterprets_floats(program: Program) -> bool:
    """Return whether a program views floats as another dtype, or the reverse.

    Another float dtype then gives unrelated results, and not the same ones rounded another way.
    """
    views = ((at, node) for at, node in program.indexed() if ops.reads_bits(node))
    return any(_float_dtypes(program, [Ref(at), *ops.value_refs(node)]) for at, node in views)


def _change(rewrite: Rewrite, old: _Dtypes, new: _Dtypes) -> Aspect | None:
    """Return whether the new dtypes are narrower or wider than the old, if they differ.

    A float32 step on one side is no change if the other has a fused operation that upcasts inside.
    """
    before, after = (set().union(*side.values()) for side in (old, new))
    if before == after:
        # With the same dtypes at hand, an operation that both have may still run in another.
        name = next((n for n in old if n and n in new and old[n] != new[n]), None)
        if name is None:
            return None
        before, after = old[name], new[name]
    for wide, narrow, fused, spelled_out in (
        (before, after, rewrite.new, rewrite.old),
        (after, before, rewrite.old, rewrite.new),
    ):
        if narrow < wide == narrow | {"float32"} and _upcasting(fused) - _upcasting(spelled_out):
            return None
    lost = min(map(_bits, after), default=64) < min(map(_bits, before), default=64)
    lost = lost or max(map(_bits, after), default=0) < max(map(_bits, before), default=0)
    return Aspect.LOWER_PRECISION if lost else Aspect.HIGHER_PRECISION


def _bits(dtype: str) -> int:
    """Return a dtype's binary digits, or 0 for an unknown one, which a stored file can name."""
    return _BITS.get(dtype, 0)


def _upcasting(program: Program) -> set[str]:
    return {row_name(node.op) for node in program.own if facts(node.op).upcasts}


def _name(node: Node) -> str:
    return "" if ops.only_moves(node) else row_name(node.op)


def _float_dtypes(program: Program, values: list[Ref]) -> set[str]:
    return {t.dtype for value in values for t in tensors_in(program.type_of(value)) if t.floating}


def _activation_dtypes(program: Program) -> _Dtypes:
    """Return the dtypes of activations. A wider one in which they are only moved does not count."""
    leaves = {leaf.type.dtype for leaf in program.leaves if leaf.is_activation}
    lossless = max([_FLOAT32, *map(_bits, leaves)])
    results = [result for result in program.results if result.index in program.activations]
    found = defaultdict(set, {"": leaves | _float_dtypes(program, results)})
    for at, node in program.indexed():
        read = [ref for ref in ops.value_refs(node) if ref.index in program.activations]
        if read and _name(node):
            # A comparison rounds its number to the dtype of its operand.
            found[_name(node)] |= _float_dtypes(program, [Ref(at)]) or _float_dtypes(program, read)
        elif read:
            found[""] |= {d for d in _float_dtypes(program, [Ref(at)]) if _bits(d) < lossless}
    return found


def _count_dtypes(program: Program) -> tuple[_Dtypes, _Dtypes]:
    """Return the dtypes of counts, by the operation that made each; and of the floats among them.

    A count is any value but an activation that may grow with the input's size, as a position does.
    bfloat16 holds those only up to 256, which a short test would not show. In the first result,
    float32 stands for any dtype that holds as much.
    """
    makers = {at: "input" for at, leaf in enumerate(program.leaves) if leaf.role is Role.INTEGER}
    counts, floats = defaultdict(set, {"": {"float32"}}), defaultdict[str, set[str]](set)
    for at, node in program.indexed():
        name, made_by = _name(node), [makers[i] for i in producers(node) if i in makers]
        if at in program.activations:
            # Arithmetic casts an integer operand to the dtype of a float one.
            for maker in made_by if name and ops.is_elementwise(node) else ():
                counts[maker].update(map(_at_most_float32, _float_dtypes(program, [Ref(at)])))
        elif made_by or not _stays_small(node) or program.activations & set(producers(node)):
            for index, result in _numbers_set_by(program, at):
                makers[index] = name or next(iter(made_by), row_name(node.op))
                counts[makers[index]].add(_at_most_float32(result.dtype))
                if result.floating:
                    floats[name].add(result.dtype)
    return counts, floats


def _numbers_set_by(program: Program, at: int) -> list[tuple[int, TensorType]]:
    """Return the index and the type of each tensor that a node returns or writes, except flags."""
    values = (Ref(at), *(o for o in ops.written(program.node(at)) if type(o) is Ref))
    return [
        (v.index, t) for v in values for t in tensors_in(program.type_of(v)) if t.dtype != "bool"
    ]


def _stays_small(node: Node) -> bool:
    """Return whether a node is known to give the same numbers for a longer input."""
    known = facts(node.op)
    if node.op == "torch.tensor":
        return all(size == 1 for size in node.shape or ())
    elementwise = ops.is_elementwise(node) and not known.dim
    return elementwise or ops.only_moves(node) or bool(known.fills) or known.uninitialised


def _at_most_float32(dtype: str) -> str:
    return dtype if _bits(dtype) < _FLOAT32 else "float32"
