"""Compares the distributions that parameters start from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from ...graph.paths import parent_of, without_indices
from ...graph.starts import Form, Start, Trait, difference, limit_for, merged, stacks_differ
from ..group_by import group_by
from ..measure_differences import StartChanged
from ..policy import INIT


def differences(
    old: Mapping[str, Start], new: Mapping[str, Start], to_new: Mapping[str, str]
) -> Iterator[StartChanged]:
    """Compare the parameters that both sides have. The others differ in the table of state."""
    pairs = {to_new[p]: start for p, start in old.items() if to_new.get(p) in new}
    limit = limit_for(sum(start.form is Form.RANDOM for start in pairs.values()))
    traits = {path: difference(before, new[path], limit) for path, before in pairs.items()}
    afters = dict(new)
    for paths in _stacks(pairs, new):
        later = [new[path] for path in paths]
        few = 0 < sum(traits[path] is not None for path in paths) <= len(paths) // 8
        if not few and stacks_differ([pairs[path] for path in paths], later, limit):
            traits |= {path: traits[path] or Trait.SPREAD for path in paths}
            afters |= dict.fromkeys(paths, merged(later))
    for path, trait in traits.items():
        if trait:
            yield StartChanged(
                kinds=frozenset({INIT}),
                module=parent_of(path),
                path=path,
                trait=trait,
                before=pairs[path],
                after=afters[path],
            )


def _stacks(old: Mapping[str, Start], new: Mapping[str, Start]) -> Iterator[list[str]]:
    """Yield the parameters of each old row for several layers, if the new rows fit inside it."""
    rows = group_by((path for path in old if old[path].pooled is not None), old.__getitem__)
    sizes = Counter(new.values())
    for paths in rows.values():
        later = [new[path] for path in paths]
        pooled = {start for start in later if start.pooled is not None}
        fits = sum(sizes[start] for start in pooled) == sum(start in pooled for start in later)
        if fits and all(start.form is Form.RANDOM for start in later):
            yield paths


def settled(old: Mapping[str, Start], new: Mapping[str, Start]) -> dict[str, Start]:
    """Return the new starts, with the old rows of each stack that still holds as a whole."""
    changed = [one.path for one in differences(old, new, {path: path for path in old})]
    stale = set(map(without_indices, (*changed, *(old.keys() ^ new.keys()))))
    return {p: start if without_indices(p) in stale else old[p] for p, start in new.items()}
