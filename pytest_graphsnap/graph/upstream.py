"""Searches back from a node only as far as it takes, so that a large graph costs no more."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, Literal, TypeVar

Place = TypeVar("Place", bound=Hashable)


class Upstream(Generic[Place]):
    """The places that lead back to a source. `step` gives True for one, or else where to go on."""

    def __init__(self, step: Callable[[Place], Literal[True] | Iterable[Place]]) -> None:
        self._step = step
        self._known: dict[Place, bool] = {}

    def __contains__(self, start: Place) -> bool:
        known, path = self._known, list[Place]()
        ways: list[Iterator[Place]] = [iter([start])]
        while ways:
            place = next(ways[-1], None)
            if place is None:
                ways.pop()
                del path[-1:]
            elif known.get(place) is not False:
                path.append(place)
                further = True if place in known else self._step(place)
                if further is True:
                    known.update(dict.fromkeys(path, True))
                    return True
                known[place] = False
                ways.append(iter(further))
        return False
