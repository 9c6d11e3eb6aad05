"""Words for other names: one rename as a line, a reorganised model as a table of its keys."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ...diff import differences as d
from ...diff.compare import Comparison
from ...diff.judge import Judged
from ...graph.paths import (
    common_parent,
    fold,
    join,
    last_part,
    lineage,
    natural,
    parent_of,
    relative,
    without_indices,
)
from .finding import Finding
from .words import count

_MOST_TENSORS = 2
#: An old path and a new one.
_Pair = tuple[str, str]


def renaming(one: d.Difference) -> _Pair | None:
    if isinstance(one, d.ModuleRenamed):
        return one.before, one.module
    if isinstance(one, d.TensorChanged) and one.trait is d.Trait.NAME and "state" in one.kinds:
        return one.old_path, one.path
    return None


def is_reorganised(judged: Iterable[Judged]) -> bool:
    """Whether it takes more than one rename, repeated in layers or not, to tell."""
    moves = {
        tuple(map(without_indices, pair if of_module else map(parent_of, pair)))
        for one in judged
        if (pair := renaming(one.difference))
        for of_module in [isinstance(one.difference, d.ModuleRenamed)]
    }
    return len(moves) > 1


def reorganisation(renames: list[Judged], moves: list[Judged], comparison: Comparison) -> Finding:
    """`moves` are of the operations that went along into other modules."""
    pairs = dict(filter(None, (renaming(one.difference) for one in renames)))
    old, new = comparison.old.graph.state, comparison.new.graph.state
    keys = {
        path: pairs.get(path) or comparison.modules(path)
        for path, entry in old.items()
        if entry.kind != "const" and not pairs.keys().isdisjoint(lineage(path))
    }
    keys = {was: now for was, now in keys.items() if was != now and now in new}
    totals = (Counter(_above(p for p, e in s.items() if e.kind != "const")) for s in (old, new))
    rows = list(_rows(keys, *totals))
    table = [row for same in _by_pattern(rows) for row in _folded(same)]
    width = max((len(was) for was, _ in table), default=0)
    lines = [(" ", f"{was:<{width}}  ->  {now}") for was, now in table]
    moved = f", and {count(len(moves), 'operation')} moved with them" * bool(moves)
    lines.insert(0, (" ", f"{count(len(keys), 'checkpoint key')} renamed{moved}:"))
    homes = {one.difference.module for one in renames}
    outermost = sorted((p for p in homes if homes.isdisjoint(lineage(p)[:-1])), key=natural)
    likeness = tuple(sorted({(without_indices(was), without_indices(now)) for was, now in rows}))
    return Finding(
        (*renames, *moves), outermost[0], tuple(lines), "reorganised", -1,
        title="renamed", likeness=likeness, further=tuple(outermost[1:]),
    )  # fmt: skip


def _above(paths: Iterable[str]) -> Iterator[str]:
    return (above for path in paths for above in lineage(parent_of(path)))


def _rows(keys: Mapping[str, str], old: Counter[str], new: Counter[str]) -> Iterator[_Pair]:
    """Make one row of a module whose keys all went to one other module, under the same names."""
    went = Counter(pair for key in keys.items() for pair in _parents(*key))
    below: dict[_Pair, list[str]] = defaultdict(list)
    for was, now in sorted(keys.items(), key=lambda pair: natural(pair[0])):
        whole = [(a, b) for a, b in _parents(was, now) if went[a, b] == old[a] == new[b]]
        home = whole[-1] if whole else (was, now)
        below[home].append(relative(was, home[0]))
    for (was, now), names in below.items():
        listed = len(names) <= _MOST_TENSORS and not any("." in name for name in names)
        end = "*" if not listed else "{" + ",".join(names) + "}" if names[1:] else names[0]
        yield join(was, end), join(now, end)


def _parents(was: str, now: str) -> Iterator[_Pair]:
    while last_part(was) == last_part(now) and parent_of(was) and parent_of(now):
        was, now = parent_of(was), parent_of(now)
        yield was, now


def _by_pattern(rows: list[_Pair]) -> Iterable[list[_Pair]]:
    alike: dict[_Pair, list[_Pair]] = defaultdict(list)
    for was, now in rows:
        alike[without_indices(was), without_indices(now)].append((was, now))
    return alike.values()


def _folded(rows: list[_Pair]) -> Iterator[_Pair]:
    """Two patterns stand for rows only if they list the old and the new layers in step."""
    pending = [rows]
    while pending:
        rows = pending.pop()
        before, after = (list(side) for side in zip(*rows))
        was, now = fold(before), fold(after)
        if len(was) == len(now) == 1 and after == sorted(after, key=natural):
            yield was[0], now[0]
            continue
        depth = len(lineage(common_parent(before)))
        parts: dict[str, list[_Pair]] = defaultdict(list)
        for row in rows:
            parts[row[0].split(".")[depth]].append(row)
        pending += reversed(parts.values())
