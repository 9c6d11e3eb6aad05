"""Lists each blind spot once, however many snapshots have it."""

from __future__ import annotations

from collections.abc import Iterable


def by_snapshots(found: Iterable[tuple[str, Iterable[str]]]) -> dict[str, list[str]]:
    """Take each snapshot's path and spots. Return the spots under a path or "12 snapshots"."""
    paths: dict[str, dict[str, None]] = {}
    for path, spots in found:
        for spot in spots:
            paths.setdefault(spot, {})[path] = None
    listed: dict[str, list[str]] = {}
    for spot, (first, *others) in sorted(paths.items(), key=lambda row: -len(row[1])):
        listed.setdefault(f"{len(others) + 1:,} snapshots" if others else first, []).append(spot)
    return listed
