"""Finds which axes of the inputs are free, and which move together, by trying other sizes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from .inputs import Axis, Inputs

#: For the first, second... free axis: the sizes to record, and smaller ones if those are refused.
#: The first is prime, so that it is seldom a width. The others cover each remainder by four.
_LADDERS = (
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
    """Axes that move together."""

    name: str
    axes: tuple[Axis, ...]
    #: Its size in the test.
    own: int
    #: Empty if it was accepted only at a size near the test's.
    ladder: tuple[int, ...]


def far_from(size: int) -> int:
    """Twice the sides of a large image would take sixteen times the work of attention."""
    return size // 2 if size >= _LARGE and not size % 2 else 2 * size


@dataclass
class Axes:
    groups: list[Group] = field(default_factory=list)
    refused: list[Axis] = field(default_factory=list)
    untried: list[Axis] = field(default_factory=list)

    def spread(self, sizes: Mapping[str, int]) -> dict[Axis, int]:
        return {a: sizes[g.name] for g in self.groups if g.name in sizes for a in g.axes}


def find_axes(inputs: Inputs, accepts: Callable[[Mapping[Axis, int]], bool]) -> Axes:
    found, held, tries = Axes(), dict[Axis, int](), 0
    left = [
        Axis(position, dim)
        for position, given in enumerate(inputs.tensors)
        for dim, size in enumerate(given.tensor.shape)
        if size
    ]
    tried: set[tuple[Axis, ...]] = set()
    while left:
        if tries >= _MOST_TRIES or len(found.groups) == len(_LADDERS):
            found.untried = left
            break
        for axes, ladder, size in _attempts(inputs, left, found.groups, tried):
            tries += 1
            if accepts(held | dict.fromkeys(axes, size)):
                name = _name(inputs, axes[0], found.groups)
                found.groups.append(Group(name, axes, inputs.size(axes[0]), ladder))
                held |= dict.fromkeys(axes if ladder else (), size)
                left = [axis for axis in left if axis not in axes]
                break
        else:
            refused = _layers(inputs, left)
            found.refused += refused
            left = [axis for axis in left if axis not in refused]
    return found


def _layers(inputs: Inputs, left: Sequence[Axis]) -> list[Axis]:
    """Return the first axis, and the same one in each layer of a cache, which is not tried anew."""

    def place(axis: Axis) -> tuple[object, ...]:
        given = inputs.tensors[axis.tensor]
        return re.split(r"\W", given.name)[0], given.tensor.shape, axis.dim

    alike = [axis for axis in left if place(axis) == place(left[0])]
    return alike if len(alike) >= _FEWEST_LAYERS else alike[:1]


def _attempts(
    inputs: Inputs, left: Sequence[Axis], groups: Sequence[Group], tried: set[tuple[Axis, ...]]
) -> Iterator[tuple[tuple[Axis, ...], tuple[int, ...], int]]:
    own = inputs.size(left[0])
    candidates = [axes for axes in _partners(inputs, left) if axes not in tried]
    tried.update(candidates)
    slot = len(groups) or int(left[0].dim > 0)
    taken = {group.ladder for group in groups}
    slot += _LADDERS[slot][0] in taken and slot + 1 < len(_LADDERS)
    for ladder in _LADDERS[slot]:
        for axes in candidates:
            yield axes, ladder, ladder[ladder[0] == own]
    for axes in candidates:
        yield axes, (), far_from(own)


def _partners(inputs: Inputs, left: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    """Return the sets of axes that the first may move with, the smallest first."""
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
