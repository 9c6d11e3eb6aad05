"""Finds the numbers that make no difference in any trial, as a window of 4,096 on 16 tokens."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ...graph import ops
from ...graph.facts import Strides, Updates, facts
from ...graph.literals import literal_numbers, with_numbers
from ...graph.node import Node
from ...graph.traversal import producers, reachable
from ...runtime.interpreter import Interpreter
from ...runtime.program import Program
from ...verify.agreement import MASKING
from ...verify.answer import Different, Same
from ...verify.search import verify
from ...verify.trials import plain_trials
from .hints import MOST_NUMBERS
from .looking import FAINT, Look, Looks
from .sides import Rewrite

#: The share by which a float is changed where no step can swallow a smaller difference.
_COARSE = 0.25
#: Integers that are this close may be one limit, as in `i < n` and `i <= n - 1`.
_NEIGHBOURS = 2
#: What an idle integer and an idle float are replaced with, so that they have an effect.
_SMALL_LIMIT, _SMALL_FLOAT = 2, 0.5


@dataclass(frozen=True)
class _Number:
    """A number in the call of one node of one side."""

    side: int
    index: int
    value: int | float

    def is_near(self, other: _Number) -> bool:
        a, b = abs(self.value), abs(other.value)
        if type(a) is int and type(b) is int:
            return abs(a - b) <= _NEIGHBOURS
        return math.isclose(a, b, rel_tol=1e-6)


def idle_number(rewrite: Rewrite, looks: Looks) -> str | None:
    """Return a number that has no effect in the trials, unless both sides use it alike.

    To tell that, it is replaced on both sides by one that is small enough to have an effect.
    """
    numbers = [number for side in (0, 1) for number in _numbers_of(rewrite, side)]
    nudged = {number: _nudged(number, numbers, looks.sides[number.side]) for number in numbers}

    def matters(look: Look, number: _Number) -> bool:
        return any(look.notices(number.side, one, look.relation.rtol) for one in nudged[number])

    idle = looks.unseen(numbers, matters)
    idle = [number for number in idle if not looks.is_sliced_away(number.side, number.index)]
    idle = [number for number in idle if not _is_saturated_fill(number, looks)]
    while idle:
        value, group = idle[0].value, [number for number in idle if number.is_near(idle[0])]
        idle = [number for number in idle if number not in group]
        if not _is_used_alike(group, numbers, looks):
            return f"{value:g}" if type(value) is float else str(value)
    return None


def _is_saturated_fill(number: _Number, looks: Looks) -> bool:
    """Return whether a number is a fill like -1e9 before a softmax, where a small one would show.

    Some trials have values of its size, so they would have told it from an infinity.
    """
    side = looks.sides[number.side]
    if not (facts(side.program.node(number.index).op).selects and type(number.value) is float):
        return False
    small = _replaced(side, {number: _SMALL_FLOAT})
    return looks.first.notices(number.side, small, looks.relation.rtol)


def _numbers_of(rewrite: Rewrite, side: int) -> Iterator[_Number]:
    program, differing = rewrite.sides[side], set(rewrite.differing[side])
    lengths = {size for leaf in program.leaves for size in leaf.type.shape}
    for at, node in program.indexed():
        numbers, known = literal_numbers(node), facts(node.op)
        if len(numbers) > MOST_NUMBERS or known.dropout or _only_reshapes(node):
            continue
        if known.updates is not Updates.NOTHING and not ops.written(node):
            numbers = [n for n in numbers if n != node.kwargs.get("momentum")]
        # Elsewhere, 0 and 1 are how a call says that it does nothing.
        is_threshold = known.compares and at in differing and at in program.varying
        for number in dict.fromkeys(numbers):
            is_length = ops.base_name(node.op) == "arange" and number in lengths
            if (
                abs(number) < MASKING
                and not is_length
                and (abs(number) not in (0, 1) or is_threshold)
            ):
                yield _Number(side, at, number)


def _only_reshapes(node: Node) -> bool:
    """Return whether a node is an `as_strided` whose strides follow from its sizes."""
    sizes = [size or 0 for size in node.shape or ()]
    contiguous = tuple(math.prod(sizes[at + 1 :]) for at in range(len(sizes)))
    is_raw = facts(node.op).strides is Strides.VALUES and "storage_offset" not in node.kwargs
    return is_raw and node.kwargs.get("stride") == contiguous


def _nudged(number: _Number, numbers: Sequence[_Number], side: Interpreter) -> list[Interpreter]:
    """Return versions of a side in which one number is a little smaller or larger."""
    value = number.value
    steps = [1 if type(value) is int else FAINT * (abs(value) or 1)]
    others = (abs(other.value) for other in numbers if other.side != number.side)
    has_rival = any(0 < abs(other - abs(value)) <= _COARSE * abs(value) for other in others)
    if type(value) is float and not has_rival and not _feeds_a_step(side.program, number.index):
        steps.append(_COARSE * value)
    return [_replaced(side, {number: value + sign * step}) for step in steps for sign in (1, -1)]


def _feeds_a_step(program: Program, index: int) -> bool:
    """Return whether a node is upstream of a comparison or a rounding of the leaves' values."""

    def steps(node: Node) -> bool:
        truncates = ops.is_cast(node) and "float" not in str(node.dtype)
        return facts(node.op).steps or facts(node.op).picks or truncates

    def before(at: int) -> list[int]:
        return producers(program.node(at)) if at >= len(program.leaves) else []

    stepping = (at for at, node in program.indexed() if at in program.varying and steps(node))
    return index in reachable(stepping, before)


def _replaced(side: Interpreter, values: dict[_Number, int | float]) -> Interpreter:
    changed: dict[int, Node] = {}
    for number, value in values.items():
        node = changed.get(number.index, side.program.node(number.index))
        changed[number.index] = with_numbers(node, partial(_swapped, number.value, value))
    return replace(side, program=side.program.with_nodes(changed))


def _swapped(old: int | float, new: int | float, number: int | float) -> int | float:
    return new if number == old else number


def _is_used_alike(group: list[_Number], numbers: Sequence[_Number], looks: Looks) -> bool:
    """Return whether idle numbers that are near each other do the same on both sides."""
    sizes = {abs(number.value) for number in group}
    if len({number.side for number in group}) == 1:
        # The other side may name it where it does have an effect.
        named = {abs(number.value) for number in numbers if number.side != group[0].side}
        return all(any(math.isclose(size, n, rel_tol=1e-6) for n in named) for size in sizes)
    whole = all(type(size) is int for size in sizes)

    def small(number: _Number) -> int | float:
        size = abs(number.value) - min(sizes) + _SMALL_LIMIT if whole else _SMALL_FLOAT
        return size if number.value >= 0 else -size

    old, new = (
        _replaced(side, {number: small(number) for number in group if number.side == at})
        for at, side in enumerate(looks.sides)
    )
    aimed = replace(looks.relation, reference=old, other=new)
    answer = verify(aimed, plain_trials(aimed.leaves), quick=True)
    if isinstance(answer, Different):
        return False
    if not whole or len(sizes) == 1:
        return True
    # Two limits that are not equal have to be seen at work.
    return isinstance(answer, Same) and looks.first.notices(0, old, aimed.rtol)
