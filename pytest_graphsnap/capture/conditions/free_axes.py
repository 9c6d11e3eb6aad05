"""Finds which axes of the inputs are free, and which move together, by trying other sizes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from ...graph.conditions import Sizes
from .other_inputs import Axis, Inputs

#: For the first, second... free axis: the sizes to sample, and smaller ones if those are refused.
#: The first is prime, so that it is seldom a width. The others cover each remainder by four.
_SAMPLES = (
    ((3, 2, 5, 4),),
    ((13, 10, 15, 36), (7, 5, 6, 4)),
    ((11, 14, 21, 20), (5, 7, 4, 6)),
    ((17, 19, 12, 22), (7, 4, 6, 5)),
)
_MOST_TRIES = 48
_LARGE = 512
_FEWEST_LAYERS = 4
_CACHE = re.compile(r"cache|past", re.IGNORECASE)


@dataclass(frozen=True)
class Group:
    """Axes of the inputs that have one size, and move together."""

    name: str
    axes: tuple[Axis, ...]
    #: Its size in the test.
    own: int
    #: The sizes to sample it at. Empty if it was accepted only at a size near the test's.
    samples: tuple[int, ...] = ()
    #: Whether only a shorter size than the test's was accepted, as at a full context length.
    capped: bool = False


def far_from(size: int) -> int:
    """Return twice the size, or half of a large even one: an image's attention grows 16 times."""
    return size // 2 if size >= _LARGE and not size % 2 else 2 * size


def shorter_than(size: int) -> int:
    """Return half the size, avoiding 1 where it can: any axis may accept 1 by broadcasting."""
    return 1 if size == 2 else max(size // 2, 2)


@dataclass
class Axes:
    groups: list[Group] = field(default_factory=list)
    refused: list[Axis] = field(default_factory=list)
    untried: list[Axis] = field(default_factory=list)

    def spread(self, sizes: Sizes) -> dict[Axis, int]:
        """Return the size of each axis, given those of the groups."""
        return {a: sizes[g.name] for g in self.groups if g.name in sizes for a in g.axes}


def find_axes(inputs: Inputs, accepts: Callable[[Mapping[Axis, int]], bool]) -> Axes:
    """Return the groups of axes that can take other sizes.

    `accepts` says whether the call runs on `inputs.resized(sizes)`. Shorter sizes are tried last,
    so they change no other group's name.
    """
    search = _Search(inputs, accepts)
    every = [
        Axis(position, dim)
        for position, given in enumerate(inputs.tensors)
        for dim, size in enumerate(given.tensor.shape)
        if size
    ]
    refused, untried = search.sort(every, capped=False)
    search.sort([axis for axis in refused if inputs.size(axis) > 1], capped=True)
    free = {axis for group in search.groups for axis in group.axes}
    return Axes(search.groups, [axis for axis in refused if axis not in free], untried)


class _Search:
    def __init__(self, inputs: Inputs, accepts: Callable[[Mapping[Axis, int]], bool]) -> None:
        self._inputs, self._accepts, self._tries = inputs, accepts, 0
        self.groups: list[Group] = []
        #: The groups that were found stay at their first samples while the next is tried.
        self._held: dict[Axis, int] = {}

    def sort(self, left: list[Axis], capped: bool) -> tuple[list[Axis], list[Axis]]:
        """Add the groups among these axes. Return the refused axes, and those not tried."""
        refused, tried = list[Axis](), set[tuple[Axis, ...]]()
        while left and self._tries < _MOST_TRIES and len(self.groups) < len(_SAMPLES):
            candidates = [axes for axes in _partners(self._inputs, left) if axes not in tried]
            tried.update(candidates)
            if group := self._accepted(left[0], candidates, capped):
                self.groups.append(group)
                done = group.axes
            else:
                done = _in_each_layer(self._inputs, left)
                refused += done
            left = [axis for axis in left if axis not in done]
        return refused, left

    def _accepted(
        self, first: Axis, candidates: list[tuple[Axis, ...]], capped: bool
    ) -> Group | None:
        """Return the first of these sets of axes that runs at another size, as a group.

        With `capped`, only a shorter size is tried.
        """
        own = self._inputs.size(first)
        is_batch = first == Axis(0, 0) and self._inputs.tensors[0].tensor.dim() > 1
        # Below 2 there is only 1, which proves little. But models often branch on a batch of 1.
        if capped and own == 2 and not is_batch:
            return None
        attempts = [((), shorter_than(own))] if capped else self._attempts(first, own)
        for (samples, size), axes in product(attempts, candidates):
            self._tries += 1
            sizes = self._held | dict.fromkeys(axes, size)
            if self._accepts(sizes):
                self._held = sizes if samples else self._held
                return Group(_name(self._inputs, first, self.groups), axes, own, samples, capped)
        return None

    def _attempts(self, first: Axis, own: int) -> list[tuple[tuple[int, ...], int]]:
        """Return each choice of samples, with one of its sizes that is not the test's.

        The n-th free axis takes row n of `_SAMPLES`, or the next if an earlier axis has that one.
        The first row is for the batch, so only a leading axis takes it.
        """
        slot = len(self.groups) or (1 if first.dim else 0)
        if slot + 1 < len(_SAMPLES) and any(g.samples == _SAMPLES[slot][0] for g in self.groups):
            slot += 1
        choices = [(ns, ns[1] if ns[0] == own else ns[0]) for ns in _SAMPLES[slot]]
        return [*choices, ((), far_from(own))]


def _in_each_layer(inputs: Inputs, left: Sequence[Axis]) -> tuple[Axis, ...]:
    """Return the first axis, and the same one in each layer of a cache, which is not tried anew."""

    def place(axis: Axis) -> tuple[object, ...]:
        given = inputs.tensors[axis.tensor]
        return re.split(r"\W", given.name)[0], given.tensor.shape, axis.dim

    alike = tuple(axis for axis in left if place(axis) == place(left[0]))
    return alike if len(alike) >= _FEWEST_LAYERS else alike[:1]


def _partners(inputs: Inputs, left: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    """Return the sets of axes that the first may move with, the smallest first.

    All are of its size: those at its position in nearby inputs, or in all inputs; then those at
    any position, without and with the last axes of floats.
    """
    first, tensors = left[0], inputs.tensors
    equal = [axis for axis in left if inputs.size(axis) == inputs.size(first)]
    aligned = [axis for axis in equal if axis.dim == first.dim]
    # A mask goes with the tensor before it, so that a source and a target of one length can part.
    end = next((at for at, t in enumerate(tensors) if at > first.tensor and not t.is_mask), None)
    near = [axis for axis in aligned if first.dim == 0 or end is None or axis.tensor < end]
    narrow = [axis for axis in equal if axis == first or not _is_features(inputs, axis)]
    return list(dict.fromkeys(map(tuple, (near, aligned, narrow, equal))))


def _is_features(inputs: Inputs, axis: Axis) -> bool:
    given = inputs.tensors[axis.tensor]
    last = axis.dim == given.tensor.dim() - 1
    return last and given.tensor.is_floating_point() and not given.is_mask


def _name(inputs: Inputs, axis: Axis, groups: Sequence[Group]) -> str:
    given = inputs.tensors[axis.tensor]
    tensor = given.tensor
    if axis.dim == 0:
        stem = "batch"
    elif tensor.dim() >= 4 and tensor.is_floating_point() and not _CACHE.search(given.name):
        stem = {1: "width", 2: "height"}.get(tensor.dim() - axis.dim, "channels")
    else:
        stem = "length"
    count = sum(group.name.startswith(stem) for group in groups)
    return f"{stem}_{count + 1}" if count else stem
