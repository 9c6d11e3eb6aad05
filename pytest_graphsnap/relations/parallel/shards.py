"""Finds which elements of the reference's weights a rank holds, and compares what it has for them.

Random float64 weights have no two equal elements, so an element's value says where it came from,
however it was sliced, fused, transposed, flattened or padded.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isclose

import torch
from torch import Tensor

from ...verify.live.closeness import Closeness, comparable, factor_between
from ...verify.live.disagreement import Cause, Compared, Unequal

_ROUGHLY = Closeness(1e-3, of_largest=True)


@dataclass(frozen=True)
class Piece:
    """What one rank has for some elements of one of the reference's tensors."""

    rank: int
    #: Positions in the reference's tensor, when that is flat.
    index: Tensor
    #: None if the rank has nothing for them.
    values: Tensor | None
    #: The steps of the rank's trace that made the values.
    steps: tuple[int, ...] = ()
    #: False for a weight that the rank keeps and does not compute with.
    used: bool = True


def flat(tensor: Tensor) -> Tensor:
    return comparable(tensor).flatten()


def unrounded(rounded: Tensor, exact: Sequence[Tensor]) -> Tensor:
    """Return the flat tensor that another is a rounded copy of, or an empty one if none is."""
    alike = [each for each in exact if len(each) == len(rounded)]
    every = len(rounded) // 64 + 1
    nearest = min(alike, key=lambda t: float((t[::every] - rounded[::every]).norm()), default=None)
    if nearest is None or (nearest - rounded).norm() > nearest.norm() / 100:
        return torch.empty(0)
    return nearest


class Origins:
    """Looks elements up in the reference's weights."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._names = list(weights)
        parts = [flat(weight).double() for weight in weights.values()]
        self._starts = torch.tensor([0, *map(len, parts)]).cumsum(0)
        self._sorted, self._order = torch.cat([*parts, torch.tensor([torch.inf])]).sort()
        # Among millions of elements two may be equal after all, and weights may share memory.
        equal = self._sorted[1:] == self._sorted[:-1]
        self._duplicates = torch.zeros(len(self._order), dtype=torch.bool)
        self._duplicates[self._order[1:][equal]] = True
        self._duplicates[self._order[:-1][equal]] = True

    def ambiguous(self, name: str) -> Tensor:
        """Return which of a weight's elements cannot be told from another."""
        at = self._names.index(name)
        return self._duplicates[self._starts[at] : self._starts[at + 1]]

    def of(self, held: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield (a weight's name, flat positions in `held`, flat positions in that weight)."""
        values = flat(held).double()
        at = torch.searchsorted(self._sorted, values).clamp_(max=len(self._sorted) - 1)
        found = (
            (self._sorted[at] == values) & values.isfinite() & ~self._duplicates[self._order[at]]
        )
        places = found.nonzero().flatten()
        origins = self._order[at[places]]
        owners = torch.bucketize(origins, self._starts, right=True) - 1
        for owner in owners.unique().tolist():
            own = owners == owner
            yield self._names[owner], places[own], origins[own] - self._starts[owner]


@dataclass(frozen=True)
class TensorOnRanks:
    """One of the reference's tensors, and what the ranks have for it."""

    what: Compared
    name: str
    #: Flat. Zeros where the reference has no such gradient or update.
    expected: Tensor
    pieces: Sequence[Piece]
    #: Which elements need no holder.
    excused: Tensor | None = None

    def wrong(self, closeness: Closeness, slack: float) -> Unequal | None:
        """Return None if the pieces match the tensor and cover it. Otherwise give the cause."""
        pieces = [piece for piece in self._counted() if len(piece.index)]
        pairs = [self._sides(piece) for piece in pieces]
        joined = [torch.cat(side) for side in zip(*pairs)]
        if not pairs or (amount := closeness.gap(joined[0], joined[1], slack)) is None:
            return self._not_held(pieces, closeness, slack)
        differing = [p for p, pair in zip(pieces, pairs) if closeness.gap(*pair, slack)] or pieces
        ranks = tuple(sorted({piece.rank for piece in differing}))
        found = Unequal(self.what, self.name, Cause.OTHER_VALUES, amount, ranks=ranks)
        if all(piece.values is None for piece in differing):
            return replace(found, cause=Cause.MISSING)
        if not self.expected.any() and self.what is not Compared.RESULT:
            return replace(found, cause=Cause.EXTRA)
        if not self.expected.is_floating_point():
            return found
        return self._scaled(found, differing) or self._unreduced(found, pieces, closeness, slack)

    def _scaled(self, found: Unequal, differing: list[Piece]) -> Unequal | None:
        """Give the factor as the cause, if each of these pieces is a multiple of the right one."""
        factors = [factor_between(*self._sides(piece)) or 0.0 for piece in differing]
        if not all(factors):
            return None
        by_piece = zip(differing, factors)
        alike = {piece.rank for piece, own in by_piece if isclose(own, factors[0], rel_tol=1e-6)}
        return replace(found, cause=Cause.SCALED, ranks=tuple(sorted(alike)), factor=factors[0])

    def _counted(self) -> Iterator[Piece]:
        """Yield the pieces to compare: those with values, and used ones that should have some.

        A rank that has an element twice, as with a master copy, needs values for only one.
        """
        has: dict[int, Tensor] = defaultdict(self._no_elements)
        for piece in self.pieces:
            if piece.values is not None:
                has[piece.rank][piece.index] = True
                yield piece
        for piece in self.pieces:
            if piece.values is None and piece.used:
                yield replace(piece, index=piece.index[~has[piece.rank][piece.index]])

    def _no_elements(self) -> Tensor:
        return torch.zeros(len(self.expected), dtype=torch.bool)

    def _sides(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Return the expected values and the piece's, but for where the reference has NaN."""
        expected = self.expected[piece.index]
        values = torch.zeros_like(expected) if piece.values is None else piece.values
        return expected[~expected.isnan()], values[~expected.isnan()]

    def _not_held(self, counted: list[Piece], closeness: Closeness, slack: float) -> Unequal | None:
        """Return NOT_HELD if no rank computes with some element.

        One whose expected value is zero, as in an expert without tokens, need only be stored.
        """
        computed = self._no_elements() if self.excused is None else self.excused.clone()
        stored = computed.clone()
        for mask, pieces in ((computed, counted), (stored, self.pieces)):
            for piece in pieces:
                mask[piece.index] = True
        rest = self.expected[~computed].nan_to_num()
        zero = closeness.gap(rest, torch.zeros_like(rest), slack) is None
        if zero and (stored.all() or not self.expected.any()):
            return None
        return Unequal(self.what, self.name, Cause.NOT_HELD, len(rest) / len(computed))

    def _unreduced(
        self, found: Unequal, pieces: list[Piece], closeness: Closeness, slack: float
    ) -> Unequal:
        """Say so if a sum or a mean over the ranks is all that is missing."""
        total, holders = torch.zeros_like(self.expected), torch.zeros_like(self.expected)
        for piece in pieces:
            holders[piece.index] += 1
            if piece.values is not None:
                total.index_add_(0, piece.index, piece.values.to(total.dtype))
        mean = replace(self, expected=total / holders)
        if not any(_ROUGHLY.gap(*mean._sides(piece)) for piece in pieces):
            return found  # Replicas that are alike are not parts of a sum.
        expected, total, holders = (each[holders > 0] for each in (self.expected, total, holders))
        if closeness.gap(expected, total, slack) is None:
            own = torch.cat([piece.index for piece in pieces if piece.rank == pieces[0].rank])
            twice = len(own.unique()) < len(own)
            return replace(found, cause=Cause.UNTIED if twice else Cause.PARTIAL_SUM)
        if closeness.gap(expected, total / holders, slack) is None:
            return replace(found, cause=Cause.NOT_AVERAGED)
        if factor := factor_between(expected, total):
            return replace(found, cause=Cause.PARTIAL_SUM, factor=factor)
        return found
