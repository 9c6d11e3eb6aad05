"""Which of several identical modules went where, as far as their names say.

By their turn in the run alone, a swap of two of them would pass for a rename.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ...graph.paths import is_index
from ..group_by import group_by

#: The product of two numbers of names above which only equal ones are looked for.
_MOST_COMPARED = 10_000


def namesakes(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pair old and new paths of identical modules, which are given in the order of the run."""
    before, after = group_by(old, _indices), group_by(new, _indices)
    if before.keys() - {""} != after.keys() - {""}:
        yield from _by_name(old, new).items()
        return
    for indices, paths in before.items():
        others = after.get(indices, [])
        found = _by_name(paths, others)
        yield from found.items()
        taken = set(found.values())
        if indices and len(paths) == len(others):  # The rest stay in their layer.
            yield from zip(
                (p for p in paths if p not in found), (p for p in others if p not in taken)
            )


def _by_name(old: Sequence[str], new: Sequence[str]) -> dict[str, str]:
    before, after, found = group_by(old, _name), group_by(new, _name), dict[str, str]()

    def pair(names: list[tuple[str, str]]) -> None:
        for was, now in names:
            paths = before.pop(was), after.pop(now)
            found.update(zip(*paths) if len(paths[0]) == len(paths[1]) else ())

    pair([(name, name) for name in before if name in after])
    if len(before) * len(after) <= _MOST_COMPARED:
        akin = [(was, now) for was in before for now in after if _akin(was, now)]
        olds, news = Counter(was for was, _ in akin), Counter(now for _, now in akin)
        pair([(was, now) for was, now in akin if olds[was] == news[now] == 1])
    return found


def _akin(a: str, b: str) -> bool:
    """Return whether two names are related, as `q_proj` and `query`, or `norm` and `norm_1`."""
    x, y = (set(re.findall("[a-z]+|[0-9]+", name.lower())) for name in (a, b))
    return x <= y or y <= x or any(u.startswith(v) or v.startswith(u) for u in x - y for v in y - x)


def _indices(path: str) -> str:
    return ".".join(filter(is_index, path.split(".")))


def _name(path: str) -> str:
    return next((part for part in reversed(path.split(".")) if not is_index(part)), "")
