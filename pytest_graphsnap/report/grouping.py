"""The one grouper: edits that occur in exactly the same places are one cause.

The places are modules within a snapshot, and snapshots within a run.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

from ..diff.group_by import Item, Key, group_by


def by_cause(
    items: Iterable[Item],
    edit: Callable[[Item], Hashable],
    places: Callable[[Item], Iterable[Key]],
    category: Callable[[Item], Hashable] = lambda _: None,
) -> list[tuple[frozenset[Key], list[list[Item]]]]:
    """Return each cause: its places, and for each of its edits all the items that are that edit.

    Items of different categories, such as failing and passing ones, are never one cause.
    """

    def extent(same: list[Item]) -> tuple[Hashable, frozenset[Key]]:
        return category(same[0]), frozenset(place for item in same for place in places(item))

    edits = group_by(items, lambda item: (category(item), edit(item)))
    return [(where, its) for (_, where), its in group_by(edits.values(), extent).items()]
