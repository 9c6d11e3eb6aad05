"""Disturb and look: checks that trials which agree could have disagreed.

Each finder here returns the name of what the trials were blind to, or None if they saw all.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from ...graph import ops
from ...graph.facts import facts, row_name
from ...graph.literals import literal_numbers
from ...graph.node import Node
from ...graph.traversal import producers, reachable
from ...graph.types import TensorType, tensors_in
from ...graph.values import Ref
from ...runtime.calls import resolved
from ...runtime.interpreter import Interpreter
from ...runtime.program import Program
from ...verify.answer import Reason, Unknown
from ...verify.computation import Raised
from ...verify.relation import Relation, Tried
from .hints import MOST_NUMBERS
from .idle_numbers import idle_number
from .looking import Look, Looks
from .shorten import dims_of
from .sides import Rewrite

#: A clamp with a bound this near to 0 may keep a rounded value in the domain of `sqrt` or `acos`.
_NEAR = 1e3
#: What a finder returns for a condition or a table, which has no name that a report could give.
_UNNAMED = ""


def blind_spot(
    rewrite: Rewrite, sides: Sequence[Interpreter], relation: Relation, tried: Tried
) -> Unknown | None:
    """Return `Unknown` if the trials could not have seen some difference between the sides."""
    looks = Looks(relation, sides, tried)
    try:
        for find in (
            idle_number,
            one_way_condition,
            idle_result,
            idle_clamp,
            other_table,
            idle_axis,
        ):
            if (subject := find(rewrite, looks)) is not None:
                return Unknown(Reason.BLIND, subject)
    except Raised as raised:
        return Unknown(Reason.CANNOT_RUN, raised.subject)
    return None


def _differing(rewrite: Rewrite) -> Iterator[tuple[int, int, Node]]:
    """Yield the side, the index and the node of each differing call that depends on a leaf."""
    for side, (program, indices) in enumerate(zip(rewrite.sides, rewrite.differing)):
        yield from ((side, at, program.node(at)) for at in indices if at in program.varying)


def one_way_condition(rewrite: Rewrite, looks: Looks) -> str | None:
    """Find a condition that a differing node acts on, and that was always true or always false.

    One that cannot go the other way, by its range or by the model's own checks, is no blind spot.
    """
    read = [
        (side, ref)
        for side, _, node in _differing(rewrite)
        if node.dtype != "bool"
        for ref in ops.value_refs(node)
    ]
    for side, program in enumerate(rewrite.sides):
        read += [(side, ref) for ref in program.results if ref.index in rewrite.differing[side]]
    outcomes: dict[tuple[int, Ref], set[bool]] = {}
    for side, ref in read:
        program = rewrite.sides[side]
        result = program.type_of(ref)
        is_flag = (
            isinstance(result, TensorType) and result.dtype == "bool" and 0 not in result.shape
        )
        if is_flag and ref.index in program.varying and ref.index >= len(program.leaves):
            outcomes[side, ref] = set()

    def goes_both_ways(look: Look, condition: tuple[int, Ref]) -> bool:
        value = resolved(condition[1], look.clean[condition[0]].run.values)
        outcomes[condition].update(value.unique().tolist())
        return len(outcomes[condition]) == 2

    possible = [
        (side, ref) for side, ref in outcomes if not _is_out_of_range(rewrite.sides[side], ref)
    ]
    one_way = looks.unseen(possible, goes_both_ways)
    return None if all(looks.is_assumed(*condition) for condition in one_way) else _UNNAMED


def _is_out_of_range(program: Program, condition: Ref) -> bool:
    """Return whether a condition holds indices against the length of their own axis.

    No index that `topk` picks among 8 experts is `>= 8`, whatever the input.
    """

    def holds_indices_against_length(test: Node | None) -> bool:
        if test is None or not facts(test.op).compares or len(refs := ops.value_refs(test)) != 1:
            return False
        if any(tensor.floating for tensor in tensors_in(program.type_of(refs[0]))):
            return False
        lengths = (_picked_among(program, pick) for pick in _sources(program, refs[0]))
        return all([length] == literal_numbers(test) for length in lengths)

    return all(map(holds_indices_against_length, _sources(program, condition)))


def _picked_among(program: Program, node: Node | None) -> int | None:
    """Return the length of the axis along which a node picks, if it does."""
    if node is None or not facts(node.op).picks or type(dim := node.kwargs.get("dim")) is not int:
        return None
    scores = program.type_of(node.args[0])
    shape = scores.shape if isinstance(scores, TensorType) else ()
    return shape[dim % len(shape)] if shape else None


def _sources(program: Program, value: Ref) -> list[Node | None]:
    """Return the nodes that computed a value's elements, before any view, sort or `cat`.

    None stands for a leaf.
    """

    def moved_from(ref: Ref) -> list[Ref]:
        if ref.index < len(program.leaves):
            return []
        known = facts((node := program.node(ref.index)).op)
        is_sorted = known.picks and ref.item == (0,)
        moves = is_sorted or known.regroups or known.reorders or row_name(node.op) == "cat"
        return ops.value_refs(node) if moves else []

    ends = (ref.index for ref in reachable([value], moved_from) if not moved_from(ref))
    return [program.node(at) if at >= len(program.leaves) else None for at in ends]


def idle_result(rewrite: Rewrite, looks: Looks) -> str | None:
    """Find a differing node whose result can be disturbed without changing a bit of the results.

    What cancels in exact arithmetic, as a maximum before a softmax, still changes the rounding.
    """

    def matters(look: Look, place: tuple[int, int]) -> bool:
        if look.notices(place[0], looks.disturbed(*place), 0.0):
            return True
        return look is looks.first and looks.is_sliced_away(*place)

    evident = [looks.first.sensitive_to(side, set(rewrite.differing[side])) for side in (0, 1)]
    places = [
        (side, at)
        for side, at, node in _differing(rewrite)
        if not ops.written(node) and any(0 not in t.shape for t in tensors_in(node.type))
        if at not in evident[side] and not _is_only_tested_for_infinity(rewrite.sides[side], at)
    ]
    idle = looks.unseen(places, matters)
    return next((rewrite.sides[side].node(at).op for side, at in idle), None)


def _is_only_tested_for_infinity(program: Program, index: int) -> bool:
    """Return whether a node is like the `abs` of `x.abs() == inf`, whose digits do not matter."""
    readers = [node for node in program.own if index in producers(node)]
    is_exact = facts(program.node(index).op).bounds
    return is_exact and bool(readers) and all(map(ops.tests_non_finite, readers))


def idle_clamp(rewrite: Rewrite, looks: Looks) -> str | None:
    """Find a clamp that is gone and never acted, so that it was there for what rounding does."""

    def acts(look: Look, place: tuple[int, int]) -> bool:
        side, at = place
        values = look.clean[side].run.values
        before = resolved(rewrite.sides[side].node(at).operands[0], values)
        return bool(torch.logical_and(values[at] != before, ~values[at].isnan()).any())

    clamps = [
        (side, at)
        for side, at, node in _differing(rewrite)
        if facts(node.op).bounds and len(node.operands) == 1 and not ops.written(node)
        if all(abs(number) <= _NEAR for number in literal_numbers(node))
    ]
    idle = looks.unseen(clamps, acts) if any(side == 0 for side, _ in clamps) else []
    lost = [at for side, at in idle if side == 0]
    kept = [at for side, at in idle if side == 1]
    return rewrite.old.node(lost[0]).op if len(lost) > len(kept) else None


def other_table(rewrite: Rewrite, looks: Looks) -> str | None:
    """Find a table with other entries on each side, which need not be those that trials read.

    Their order and signs may differ only if nothing looks entries up by the leaves' values.
    """

    def tables(program: Program) -> set[tuple[float, ...]]:
        found = (literal_numbers(node) for node in program.own if node.op == "torch.tensor")
        return {tuple(table) for table in found if len(table) > MOST_NUMBERS}

    old, new = map(tables, rewrite.sides)
    if not old or not new or old == new:
        return None
    before, after = ({abs(number) for table in side for number in table} for side in (old, new))
    return _UNNAMED if before != after or any(map(_looks_up, rewrite.sides)) else None


def _looks_up(program: Program) -> bool:
    """Return whether a node reads both a constant, and integers or flags that vary."""
    for node in program.own:
        operands = ops.value_refs(node)
        varying = [ref for ref in operands if ref.index in program.varying]
        types = (tensor for ref in varying for tensor in tensors_in(program.type_of(ref)))
        if len(varying) < len(operands) and not all(tensor.floating for tensor in types):
            return True
    return False


def idle_axis(rewrite: Rewrite, looks: Looks) -> str | None:
    """Find an operation that only one side runs along an axis of size 1, as `sum` for `mean`."""
    old, new = (
        {row_name(node.op): node.op for node in program.own if _is_along_one(program, node)}
        for program in rewrite.sides
    )
    return next(((old | new)[name] for name in sorted(old.keys() ^ new.keys())), None)


def _is_along_one(program: Program, node: Node) -> bool:
    source = program.type_of(node.args[0]) if node.args else None
    if not isinstance(source, TensorType) or not source.shape:
        return False
    dims = dims_of(node) or range(len(source.shape) if facts(node.op).reduces else 0)
    # An operation that only repeats or picks elements does the same along a longer axis.
    repeats = ops.is_view(node.op) or (ops.only_moves(node) and node.shape != source.shape)
    return not repeats and {source.shape[dim % len(source.shape)] for dim in dims} == {1}
