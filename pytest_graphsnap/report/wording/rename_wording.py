"""Words for other names: one rename as a line, a reorganised model as a table of its keys."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ...diff import differences as d
from ...diff.compare import Comparison
from ...diff.group_by import group_by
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
from .finding import Finding, Order, remarks
from .state_wording import tensors_below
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
    """Return whether it takes more than one rename, repeated in layers or not, to tell."""
    moves = set()
    for one in judged:
        if pair := renaming(one.difference):
            modules = pair if isinstance(one.difference, d.ModuleRenamed) else map(parent_of, pair)
            moves.add(tuple(map(without_indices, modules)))
    return len(moves) > 1


def reorganisation(renames: list[Judged], moves: list[Judged], comparison: Comparison) -> Finding:
    """Return a table of old and new keys. `moves` are the operations that went along with them."""
    keys = _renamed_keys(renames, comparison)
    sides = (side.graph.state.items() for side in (comparison.old, comparison.new))
    totals = (tensors_below(p for p, entry in side if entry.kind != "const") for side in sides)
    patterns = group_by(_rows(keys, *totals), lambda row: tuple(map(without_indices, row)))
    table = [row for same in patterns.values() for row in _folded(same)]
    width = max((len(was) for was, _ in table), default=0)
    moved = f", and {count(len(moves), 'operation')} moved with them" if moves else ""
    head = f"{count(len(keys), 'checkpoint key')} renamed{moved}:"
    lines = remarks([head, *(f"{was:<{width}}  ->  {now}" for was, now in table)])
    homes = {one.difference.module for one in renames}
    first, *others = sorted((p for p in homes if homes.isdisjoint(lineage(p)[:-1])), key=natural)
    return Finding(
        tuple(renames),
        first,
        lines,
        Order.RENAMES,
        title="renamed",
        counted=tuple(moves),
        theme=tuple(sorted(patterns)),
        further=tuple(others),
    )


def _renamed_keys(renames: list[Judged], comparison: Comparison) -> dict[str, str]:
    pairs = dict(filter(None, (renaming(one.difference) for one in renames)))
    keys = {
        path: pairs.get(path) or comparison.modules(path)
        for path, entry in comparison.old.graph.state.items()
        if entry.kind != "const" and not pairs.keys().isdisjoint(lineage(path))
    }
    state = comparison.new.graph.state
    return {was: now for was, now in keys.items() if was != now and now in state}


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
    """Yield the modules above two keys, innermost first, while the paths below them are equal."""
    while last_part(was) == last_part(now) and parent_of(was) and parent_of(now):
        was, now = parent_of(was), parent_of(now)
        yield was, now


def _folded(rows: list[_Pair]) -> Iterator[_Pair]:
    """Fold rows into two patterns wherever those list the old and the new layers in step."""
    pending = [rows]
    while pending:
        rows = pending.pop()
        before, after = (list(side) for side in zip(*rows))
        was, now = fold(before), fold(after)
        if len(was) == len(now) == 1 and after == sorted(after, key=natural):
            yield was[0], now[0]
        else:
            pending += reversed(_split(rows, len(lineage(common_parent(before)))))


def _split(rows: list[_Pair], depth: int) -> list[list[_Pair]]:
    return list(group_by(rows, lambda row: row[0].split(".")[depth]).values())
