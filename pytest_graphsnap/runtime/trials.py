"""Hostile values for a question's leaves. They are seeded, and never the model's own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ..canonical.layouts import may_copy
from ..graph.facts import Strides, facts
from ..graph.node import Node
from ..graph.ops import written
from ..graph.types import tensors_in
from ..verify.answer import Case
from .question import Leaf, Question, Role
from .steps import handles_non_finite, is_piecewise, literal_numbers, token_tests

_MOST_NAMED = 8
_MASKS = (Case.FULL_MASK, Case.LEFT_PADDING, Case.HOLES, Case.EMPTY_ROW, Case.EMPTY_MASK)
#: Activations do not get further than this, unless the code itself watches for it.
_PLAUSIBLE = 1e15


@dataclass(frozen=True)
class Trial:
    case: Case
    magnitude: float = 0.0
    #: Whether elements sit exactly on kinks and ties, where gradients are a matter of convention.
    on_kinks: bool = False
    #: Whether the magnitude is the weights', and not the activations'.
    of_weights: bool = False
    #: Keeps roots and logarithms real.
    positive: bool = False
    #: For the leaves that the case is not about: a kind of mask, and a bound for integers.
    mask: Case = Case.ORDINARY
    bound: int = 2
    seed: int = 0
    #: Which special number comes first, so that a leaf too small for all of them gets each in turn.
    turn: int = 0
    #: How much of an integer leaf is the named number, as where it is padding.
    share: float = 0.0
    #: A leaf that has ordinary values whatever the case.
    but_for: int | None = None


def trials_for(question: Question) -> list[Trial]:
    """Return the trials in the order in which a witness is easiest to understand."""
    roles = {leaf.role for leaf in question.leaves}
    own = (*question.old.nodes, *question.new.nodes)
    named = _named_numbers(question)
    few = any(leaf.type.numel < 12 for leaf in question.leaves) and any(map(is_piecewise, own))
    turns = range(6 if few else 1)
    found = [Trial(Case.ORDINARY)] * len(turns)
    if Role.MASK in roles:
        found += [Trial(case) for case in (*_MASKS, Case.HOLES)]
    if Role.INTEGER in roles:
        found += [Trial(Case.OTHER_INTEGERS, size) for size in (0, 1, 2, 3)]
    if roles & {Role.ACTIVATION, Role.WEIGHT}:
        sizes = {abs(number) for number in named if number and not 0.1 <= abs(number) <= 10}
        sizes |= {math.sqrt(size) for size in sizes if size < 1e-20}
        sizes |= {1e-15, 1e-7, 1e-3, 30, 1e3, 1e6}
        found += [Trial(Case.ORDINARY, positive=True), Trial(Case.STRIDED)]
        if question.about_strides or _sees_strides(own):
            # Where operands lie differently, the first has its way.
            found += [Trial(Case.STRIDED, but_for=at) for at in range(len(question.leaves))]
        found += [Trial(Case.SMALL, size) for size in sorted(sizes, reverse=True) if size < 1]
        found += [Trial(Case.LARGE, size) for size in sorted(sizes) if size > 1]
        found += [Trial(Case.ZEROS, size, on_kinks=True) for size in (2, 1, 0)]
        found += [Trial(Case.OFFSET, 1e3), Trial(Case.MIXED), Trial(Case.MIXED)]
        if any(map(handles_non_finite, own)):
            found += [Trial(Case.NOT_FINITE, on_kinks=True, turn=turn) for turn in turns[:3]]
    if any(leaf.masked_out for leaf in question.leaves):
        found += [Trial(Case.MASKED_OUT, turn=turn) for turn in range(3)]
    if Role.WEIGHT in roles and len(roles) > 1:
        found += [Trial(Case.SMALL, 1e-6, of_weights=True), Trial(Case.LARGE, 30, of_weights=True)]
    if roles - {Role.MASK}:
        found += [Trial(Case.NAMED, number, True, turn=turn) for number in named for turn in turns]
    if Role.INTEGER in roles:
        found += [Trial(Case.NAMED, n, True, share=share) for n in named for share in (0.5, 1.0)]
        found += [Trial(Case.OTHER_INTEGERS, size) for size in (1e3, 1e6, 1e9)]
        found += [Trial(Case.NEGATIVE, 1), Trial(Case.NEGATIVE, 1e3)]
    return found


def _named_numbers(question: Question) -> list[float]:
    """Return the numbers that the region names, first those that only one side does."""
    sides: list[dict[float, None]] = []
    for program in question.sides:
        steps = any(map(is_piecewise, program.nodes))
        numbers = (
            float(number)
            for node in program.nodes
            if len(numbers_of := literal_numbers(node)) <= 4 and not _only_moves(node.op)
            for number in numbers_of
            if abs(number) <= _PLAUSIBLE or (steps and node.op not in _FILLS and _bounds(node.op))
        )
        sides.append(
            dict.fromkeys(number for number in numbers if number and (steps or number != 1))
        )
    both = [*sides[0], *sides[1]]
    # A mask that both sides share may come from a comparison with a special token.
    tokens = [float(n) for at in token_tests(question) for n in _compared_with(question, at) if n]
    own = list(dict.fromkeys(sorted(both, key=both.count)))[:_MOST_NAMED]
    return list(dict.fromkeys([*own, *tokens[:_MOST_NAMED]]))


def _compared_with(question: Question, at: int) -> list[int | float]:
    node = question.shared[at]
    table = question.node_at(question.old, node.args[-1])
    return literal_numbers(table if table and table.op == "torch.tensor" else node)


_FILLS = ("torch.where", "torch.masked_fill", "Tensor.masked_fill_")


def _only_moves(op: str) -> bool:
    return op in ("getitem", "torch.arange")


def _bounds(op: str) -> bool:
    return op not in ("torch.mul", "torch.add", "torch.tensor", "torch.full")


def integer_bounds(question: Question) -> Iterator[int]:
    """Yield what integers might have to stay below in order to be indices, the largest first."""
    types = [leaf.type for leaf in question.leaves]
    types += [t for node in question.nodes() for t in tensors_in(node.type)]
    sizes = {size for t in types for size in t.shape if size and size > 2}
    yield from sorted(sizes, reverse=True)[-12:]
    yield from (2, 1)


def _sees_strides(nodes: Sequence[Node]) -> bool:
    if any(facts(node.op).strides is Strides.VALUES for node in nodes):
        return True
    return any(may_copy(node.op) for node in nodes) and any(map(written, nodes))


def values_for(question: Question, trial: Trial) -> list[torch.Tensor]:
    """Floats come as float64, and hold what their own dtype can, unless a number is named."""
    generator = torch.Generator().manual_seed(trial.seed)
    make = {Role.MASK: _mask, Role.INTEGER: _integers}
    plain = replace(trial, case=Case.ORDINARY)
    return [
        make.get(leaf.role, _floats)(leaf, plain if at == trial.but_for else trial, generator)
        for at, leaf in enumerate(question.leaves)
    ]


def _floats(leaf: Leaf, trial: Trial, generator: torch.Generator) -> torch.Tensor:
    shape, case, size = _shape(leaf), trial.case, trial.magnitude
    dtype = getattr(torch, leaf.type.dtype)
    values = torch.randn(shape, generator=generator, dtype=torch.float32).double()
    chosen = (leaf.role is Role.WEIGHT) == trial.of_weights
    if leaf.role is Role.WEIGHT and len(shape) > 1:
        values /= math.sqrt(max(shape[-1], 1))
    if case in (Case.SMALL, Case.LARGE) and chosen:
        values *= size
    elif case is Case.OFFSET and chosen:
        values += size
    elif case is Case.MIXED and chosen:
        values *= 10.0 ** _draw(-6, 4, (*shape[:-1], 1) if shape else (), generator).double()
    elif case is Case.ZEROS and (chosen or size):
        # Halves are where rounding ties.
        values = _draw(-int(size**2), int(size**2) + 1, shape, generator).double() / max(size, 1)
    values = values.clamp(-1e300, 1e300).to(dtype).double()
    if size <= _PLAUSIBLE:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    if case is Case.NAMED and chosen:
        near = [size, -size, size * (1 + 1e-6), size * (1 - 1e-6), size * 1.1, size * 0.9]
        values = _sprinkled(values, near, trial, generator)
    elif case is Case.NOT_FINITE and chosen:
        values = _sprinkled(values, [math.nan, math.inf, -math.inf], trial, generator)
    elif case is Case.MASKED_OUT and leaf.masked_out:
        values = _sprinkled(values, [-math.inf], trial, generator)
        if trial.turn and shape:  # A whole row of the batch, as where its mask is empty.
            values[-1:] = -math.inf
    if case is Case.STRIDED and len(shape) > 1:
        values = values.transpose(0, -1).contiguous().transpose(0, -1)
    return (
        values.abs().div(2).tanh()
        if trial.positive and not size
        else (values.abs() if trial.positive else values)
    )


def _integers(leaf: Leaf, trial: Trial, generator: torch.Generator) -> torch.Tensor:
    shape, case, size = _shape(leaf), trial.case, int(min(abs(trial.magnitude), 2**40))
    values = _draw(0, leaf.below or trial.bound, shape, generator)
    if case is Case.OTHER_INTEGERS and size == 0 and shape:
        values = (torch.arange(shape[-1]) % (leaf.below or trial.bound)).expand(shape).clone()
    elif case is Case.OTHER_INTEGERS:
        values = _draw(0, max(size, 1), shape, generator)
    elif case is Case.NEGATIVE:
        values = _sprinkled(values, [-size, -size - 1, -100], trial, generator)
    elif case is Case.NAMED:
        exact = int(math.copysign(size, trial.magnitude))
        if trial.share:
            values[torch.rand(shape, generator=generator) < trial.share] = exact
        else:
            values = _sprinkled(values, [exact, exact - 1, exact + 1], trial, generator)
    return (values % leaf.below if leaf.below else values).to(getattr(torch, leaf.type.dtype))


def _mask(leaf: Leaf, trial: Trial, generator: torch.Generator) -> torch.Tensor:
    """The first row is full, and the others are padded; on the right unless the case says so."""
    shape, case = _shape(leaf), trial.case if trial.case in _MASKS else trial.mask
    case = Case.EMPTY_ROW if trial.case is Case.MASKED_OUT and trial.turn == 2 else case
    length, rows = shape[-1] if shape else 1, math.prod(shape[:-1])
    lengths = _draw(1, max(length, 2), (rows, 1), generator)
    lengths[: int(rows > 1)] = length
    values = torch.arange(length) < lengths
    if case is Case.FULL_MASK:
        values[:] = True
    elif case is Case.LEFT_PADDING:
        values = values.flip(-1)
    elif case is Case.HOLES:
        values = _draw(0, 2, (rows, length), generator) > 0
        values[:, :1] |= ~values.any(-1, keepdim=True)
    elif case is Case.EMPTY_ROW:
        values[-1:] = False
    elif case is Case.EMPTY_MASK:
        values[:] = False
    return values.reshape(shape).to(getattr(torch, leaf.type.dtype))


def _shape(leaf: Leaf) -> tuple[int, ...]:
    return tuple(size or 0 for size in leaf.type.shape)


def _draw(low: int, high: int, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=generator)


def _sprinkled(
    values: torch.Tensor, numbers: list[float] | list[int], trial: Trial, generator: torch.Generator
) -> torch.Tensor:
    """Put the numbers in place of half the elements, each at least once if there is room."""
    count = values.numel()
    slots = (torch.randperm(count, generator=generator).reshape(values.shape) + trial.turn) % (
        2 * len(numbers)
    )
    chosen = torch.tensor(numbers, dtype=values.dtype)[slots % len(numbers)]
    return torch.where(slots < len(numbers), chosen, values)
