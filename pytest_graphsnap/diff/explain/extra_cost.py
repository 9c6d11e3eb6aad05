"""Whether a rewrite that computes the same costs much more."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

from ...graph import ops
from ...graph.flops import Shape, flops
from ...graph.types import Type, tensors_in
from ..evidence import Cost
from ..match.side import Side
from .subgraphs import Region

#: A rewrite may add this share to the model's FLOPs, and make its largest tensor this much larger.
MORE_FLOPS, LARGER = 0.1, 2.0
#: Less than this is nothing, however small the model is.
_FEW_FLOPS, _FEW_ELEMENTS = 4096, 1024


class Costs:
    def __init__(self, old: Side, new: Side) -> None:
        self._old, self._new = old, new

    def excess(self, parts: list[tuple[list[Region], tuple[int, int]]]) -> Cost | None:
        """Return what the new sides of some regions add, if that is too much.

        Each part has the FLOPs of a trial, which count where the file does not know a size.
        """
        old = {index for regions, _ in parts for one, _ in regions for index in one.indices}
        new = {index for regions, _ in parts for _, one in regions for index in one.indices}
        before, after = _flops(self._old, old), _flops(self._new, new)
        total = self._total
        if not (_is_static(self._old, old) and _is_static(self._new, new)):
            trials = {frozenset(regions[0][1].indices): n for regions, n in parts if regions}
            total -= before
            before, after = (sum(counts[side] for counts in trials.values()) for side in (0, 1))
            total += before
        added, largest = after - before, _largest(self._new, new)
        slower = added > max(MORE_FLOPS * total, _FEW_FLOPS)
        larger = largest > max(LARGER * self._largest, _FEW_ELEMENTS)
        if not (slower or larger):
            return None
        share, factor = added / max(total, 1), largest / max(self._largest, 1)
        return Cost(share if slower else 0.0, factor if larger else 0.0)

    @cached_property
    def _total(self) -> int:
        return _flops(self._old, self._old.sequence)

    @cached_property
    def _largest(self) -> int:
        sizes = (t.numel for i in self._old.inputs for t in tensors_in(self._old.nodes[i].type))
        return max(_largest(self._old, self._old.sequence), *sizes, 0)


def _shape(result: Type) -> Shape:
    return next((tuple(size or 0 for size in t.shape) for t in tensors_in(result)), ())


def _flops(side: Side, indices: Iterable[int]) -> int:
    nodes = (side.nodes[index] for index in indices)
    return sum(flops(n, _shape(n.type), lambda o: _shape(side.draft.type_of(o))) for n in nodes)


def _is_static(side: Side, indices: Iterable[int]) -> bool:
    return all(t.static for index in indices for t in tensors_in(side.nodes[index].type))


def _largest(side: Side, indices: Iterable[int]) -> int:
    """Return the size of the largest new tensor. A size that depends on values counts as 1."""
    nodes = (side.nodes[index] for index in indices)
    made = (node for node in nodes if not (ops.is_view(node.op) or ops.in_place(node.op)))
    shapes = (t.shape for node in made for t in tensors_in(node.type))
    return max((math.prod(n for n in shape if n is not None) for shape in shapes), default=0)
