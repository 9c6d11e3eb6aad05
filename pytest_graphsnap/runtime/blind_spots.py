"""Finds what the trials could not have seen, so that their agreement proves nothing about it.

A window of 4,096 tokens and one of 2,048 give the same mask on 16 tokens.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..graph import ops
from ..graph.facts import Aliases, facts
from ..graph.node import Node
from ..graph.ops import base_name
from ..graph.types import TensorType
from ..graph.values import Ref
from .question import Program, Question
from .steps import is_comparison, literal_numbers, with_numbers

#: From here on a number stands for "masked", and any other as large would do.
_MASKING = 1e30
#: A longer literal is a table, whose rows need not all be read.
_LONGEST = 4
#: A float comparison is explored by this many elements a trial, or by a miss of this share.
_MANY, _FINE = 32, 1e-4
#: With a bound this near to 0, these keep a rounded value in the domain of `sqrt` or `acos`.
_GUARDS, _NEAR = ops.words("clamp clamp_min clamp_max hardtanh relu abs"), 1e3


@dataclass
class _Watched:
    """What the trials did to one comparison."""

    of_floats: bool
    #: How far each element was from the threshold in the first trial, in order of size.
    first: torch.Tensor
    outcomes: set[bool] = field(default_factory=set)
    #: For integers, the fewest steps to the other outcome; for floats, the nearest relative miss.
    nearest: float = math.inf

    def is_explored(self) -> bool:
        if not self.of_floats:  # A threshold at the very end of the range has been seen too.
            return len(self.outcomes) == 2 or not self.nearest
        return len(self.outcomes) == 2 and (len(self.first) >= _MANY or self.nearest < _FINE)

    def is_like(self, other: _Watched) -> bool:
        if not (self.of_floats and other.of_floats):
            return self.of_floats == other.of_floats and self.nearest == other.nearest
        a, b = self.first.unique(), other.first.unique()
        return a.shape == b.shape and torch.allclose(a, b, rtol=1e-9, atol=0)


class Comparisons:
    """Watches one side's comparisons, whose results say little of what they compared."""

    def __init__(self, program: Program) -> None:
        self._nodes = program.nodes
        self.watched: dict[int, _Watched] = {}
        #: The clamps that have not yet changed a value.
        self.idle = {at: node for at, node in enumerate(program.nodes) if _is_guard(node)}

    def __call__(self, at: int, args: Any, result: Any) -> None:
        node, known = self._nodes[at], self.watched.get(at)
        if at in self.idle and bool((result != args[0]).logical_and(~result.isnan()).any()):
            del self.idle[at]
        if not is_comparison(node) or (known and known.is_explored()):
            return
        result = torch.as_tensor(result)
        a, b = (torch.as_tensor(arg).detach() for arg in args)
        gaps = (a.double() - b.double()).abs().nan_to_num(math.inf, math.inf).flatten()
        if not len(gaps):
            return
        of_floats = a.is_floating_point() or b.is_floating_point()
        known = known or self.watched.setdefault(at, _Watched(of_floats, gaps))
        known.outcomes.update({bool(result.any()), bool(result.all())})
        if of_floats:
            sizes = torch.maximum(a.double().abs(), b.double().abs()).flatten()
            misses = torch.where((gaps > 0) & gaps.isfinite(), gaps / sizes, math.inf)
            # Only a tie can tell whether a threshold of 0 is met.
            nearest = 0.0 if not (b.any() or gaps.all()) else float(misses.min())
        else:
            holds_at_a_tie = base_name(node.op) in ("ge", "le", "eq")
            nearest = float(gaps.min()) - (bool(result.any()) != holds_at_a_tie)
        known.nearest = min(known.nearest, nearest)


def unexplored_threshold(old: Comparisons, new: Comparisons) -> bool:
    """Whether a comparison was tried too little, and the other side has none at the same place."""
    return any(
        not one.is_explored() and not any(map(one.is_like, theirs.watched.values()))
        for mine, theirs in ((old, new), (new, old))
        for one in mine.watched.values()
    )


def _is_guard(node: Node) -> bool:
    near = all(abs(number) <= _NEAR for number in literal_numbers(node))
    floats = isinstance(node.type, TensorType) and node.type.floating
    return base_name(node.op) in _GUARDS and len(node.operands) == 1 and near and floats


def lost_guard(old: Comparisons, new: Comparisons) -> Node | None:
    """Return a clamp that is gone and did nothing, so that it was there for what rounding does."""
    return next(iter(old.idle.values())) if len(old.idle) > len(new.idle) else None


def other_tables(question: Question) -> bool:
    """Whether a table has other rows, which need not be those that these inputs read."""
    sides = (
        {
            abs(number)
            for n in program.nodes
            if len(numbers := literal_numbers(n)) > _LONGEST and n.op == "torch.tensor"
            for number in numbers
        }
        for program in question.sides
    )
    old, new = sides
    return bool(old and new) and old != new


def idle_number(question: Question, matters: Callable[[Program], bool]) -> int | float | None:
    """Return a number that only one side names, and that can be changed with no effect."""
    lengths = {size for leaf in question.leaves for size in leaf.type.shape}
    for program, other in (question.sides, question.sides[::-1]):
        known = {abs(number) for node in other.nodes for number in literal_numbers(node)}
        for at, node in enumerate(program.nodes):
            numbers = [] if _is_dead_write(question, program, at) else literal_numbers(node)
            for number in dict.fromkeys(numbers if len(numbers) <= _LONGEST else ()):
                size = abs(number)
                if size in (0, 1) or size >= _MASKING or facts(node.op).dropout:
                    continue
                if node.op == "torch.arange" and number in lengths:
                    continue
                if any(math.isclose(size, one, rel_tol=1e-6) for one in known):
                    continue
                if not any(map(matters, _nudged(program, at, number))):
                    return number
    return None


def _is_dead_write(question: Question, program: Program, at: int) -> bool:
    """One part of a tuple brings along the writes to its other parts, which nothing here reads."""
    targets = ops.written(program.nodes[at])
    if not targets or not all(isinstance(target, Ref) and target.item for target in targets):
        return False
    read = {*program.results, *(o for node in program.nodes[at + 1 :] for o in node.operands)}
    makers = (question.node_at(program, target) for target in targets)
    fresh = all(node and not ops.aliased(node) for node in makers)
    return fresh and read.isdisjoint([*targets, Ref(question.start + at)])


def _nudged(program: Program, at: int, number: int | float) -> Iterator[Program]:
    whole = type(number) is int
    for other in (
        (number - 1, number + 1) if whole else (number * (1 - _FINE), number * (1 + _FINE))
    ):
        node = with_numbers(program.nodes[at], lambda n, to=other: to if n == number else n)  # type: ignore[misc]
        yield replace(program, nodes=(*program.nodes[:at], node, *program.nodes[at + 1 :]))


def idle_axis(question: Question) -> Node | None:
    """Return an operation that only one side runs along an axis of size 1, as `sum` for `mean`."""
    sides = [
        {base_name(node.op): node for node in program.nodes if _along_one(question, program, node)}
        for program in question.sides
    ]
    return next(
        ({**sides[0], **sides[1]}[name] for name in sorted(sides[0].keys() ^ sides[1].keys())), None
    )


def _along_one(question: Question, program: Program, node: Node) -> bool:
    dim = node.kwargs.get("dim", node.kwargs.get("dims"))
    source = question.type_of(program, node.args[0]) if node.args else None
    if type(dim) is not int or not isinstance(source, TensorType) or not source.shape:
        return False
    moves = facts(node.op).aliases is not Aliases.NONE or base_name(node.op) in _WIDENS
    return not moves and source.shape[dim % len(source.shape)] == 1


_WIDENS = ("repeat_interleave", "gather", "index_select", "take_along_dim")
