"""Compares torch.compile's graph breaks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from ...graph.measures import Break, Compilation
from ...graph.paths import without_indices
from ..match.module_map import GONE
from ..measure_differences import BreakCameOrWent, GraphCountChanged, MeasureDifference
from ..policy import COST

#: A break is an old one if any of these is equal, so neither a reworded line nor a reworded
#: reason is a change.
_LIKENESSES: tuple[Callable[[Break], Hashable], ...] = (
    lambda one: (without_indices(one.module), one.code),
    lambda one: (without_indices(one.module), one.reason),
    lambda one: one.code,
)


def differences(
    old: Compilation, new: Compilation, moved: Callable[[str], str]
) -> Iterator[MeasureDifference]:
    gone = [replace(one, module=moved(one.module)) for one in old.breaks]
    added = list(new.breaks)
    for likeness in _LIKENESSES:
        gone, added = _without(gone, added, likeness), _without(added, gone, likeness)
    more, less = frozenset({COST}), frozenset({"inert"})
    for one in added:
        yield BreakCameOrWent(kinds=more, module=one.module, place=one, added=True)
    for one in gone:
        yield BreakCameOrWent(kinds=less, module=one.module.lstrip(GONE), place=one, added=False)
    # An old break may now be met in more layers.
    if not added and (new.graphs > old.graphs > 0 or (new.graphs < old.graphs and not gone)):
        kinds = more if new.graphs > old.graphs else less
        yield GraphCountChanged(kinds=kinds, before=old.graphs, after=new.graphs)


def _without(
    some: list[Break], others: list[Break], likeness: Callable[[Break], Hashable]
) -> list[Break]:
    left, found = Counter(map(likeness, others)), []
    for one in some:
        left[likeness(one)] -= 1
        if left[likeness(one)] < 0:
            found.append(one)
    return found
