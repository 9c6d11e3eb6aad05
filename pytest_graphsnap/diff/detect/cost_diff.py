"""Compares what modules cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from ...graph.measures import Usage
from ...graph.paths import lineage
from ..measure_differences import Figure, UsageChanged
from ..policy import COST

#: By how much a module's figure may grow. Dropped work is held against the module's peak.
TOLERANCES = {Figure.FLOPS: 0.02, Figure.PEAK: 0.1, Figure.SYNCS: 0.0, Figure.DROPPED: 0.05}


def differences(
    old: Mapping[str, Usage], new: Mapping[str, Usage], moved: Callable[[str], str]
) -> Iterator[UsageChanged]:
    old = {moved(path): usage for path, usage in old.items()}
    for figure in Figure:
        before, after = (
            Counter({path: getattr(usage, figure.value) for path, usage in side.items()})
            for side in (old, new)
        )
        whole = (before[""], after[""]) if "" in new else None
        for kind, low, high in ((COST, old, new), ("inert", new, old)):
            for path in _grown(figure, low, high, new):
                yield UsageChanged(
                    kinds=frozenset({kind}),
                    module=path,
                    figure=figure,
                    before=before[path],
                    after=after[path],
                    whole=whole,
                )


def _grown(
    figure: Figure, low: Mapping[str, Usage], high: Mapping[str, Usage], named: Mapping[str, Usage]
) -> Iterator[str]:
    """Yield the innermost modules of `named` that account for a growth from `low` to `high`.

    Work that has only moved there is no growth. To find what shrank, swap `low` and `high`.
    """

    def growth(path: str) -> int:
        sides = [getattr(side.get(path, Usage()), figure.value) for side in (low, high)]
        return int(sides[1] - sides[0])

    explained: Counter[str] = Counter()
    for path in sorted(named, key=lambda path: (-len(lineage(path)), path)):
        before = low.get(path, Usage())
        base = before.peak if figure is Figure.DROPPED else getattr(before, figure.value)
        if growth(path) - explained[path] <= TOLERANCES[figure] * base:
            continue
        above = [one for one in ("", *lineage(path))[:-1] if one in named]
        if figure is Figure.PEAK:
            # Peaks do not add up. One that the model's own hides may decide at another size.
            callers = [one for one in above if named[one].peak]
            if all(growth(caller) > 0 for caller in callers[-1:]):
                yield path
                for one in above:
                    explained[one] = max(explained[one], growth(path))
        elif all(growth(one) >= growth(path) / 2 for one in above):
            yield path
            for one in above:
                explained[one] += growth(path) - explained[path]
