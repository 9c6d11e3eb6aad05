"""What no snapshot reaches: as the JSON has it, and in the words that every other format shares."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...cov.reach import FileLines, Member, Neutral, Reach
from ...graph.node import Source
from ...graph.paths import fold, natural
from .words import count, listed, source_path


@dataclass(frozen=True)
class Unreached:
    files: Mapping[str, FileLines]
    reach: Reach
    #: The folder that files are named from.
    root: Path
    fail_under: float | None = None
    #: How many tests with snapshots were collected, and did not pass or did not run.
    unfinished: int = 0
    unreadable: Sequence[str] = ()

    @property
    def lines(self) -> int:
        return sum(len(file.statements) for file in self.files.values())

    @property
    def reached(self) -> int:
        return self.lines - sum(len(file.missing) for file in self.files.values())

    @property
    def percent(self) -> float:
        """Rounded down, so that 100 means every line. With no line, there is nothing to pass."""
        return 10_000 * self.reached // self.lines / 100 if self.lines else 0.0

    @property
    def failed(self) -> bool:
        return self.fail_under is not None and self.percent < self.fail_under

    def name(self, place: Member | Source | str) -> str:
        if isinstance(place, tuple):
            return f"{self.name(place[0])}:{place[1]}"
        return str(place) if isinstance(place, Member) else source_path(place, self.root)

    def idle(self) -> dict[str, list[str]]:
        reach = self.reach
        idle = {"modules": reach.idle_modules, "parameters": reach.idle_parameters}
        return {what: _sorted(map(str, members - reach.used)) for what, members in idle.items()}

    def neutral(self) -> dict[Neutral, list[str]]:
        places: dict[Neutral, list[str]] = defaultdict(list)
        for setting in self.reach.neutral - self.reach.telling:
            places[setting.kind].append(self.name(setting.place))
        return {kind: _sorted(places[kind]) for kind in Neutral if kind in places}


def as_json(found: Unreached) -> dict[str, Any]:
    return {
        "failed": found.failed,
        "fail_under": found.fail_under,
        "percent": found.percent,
        "lines": found.lines,
        "reached": found.reached,
        "unfinished_tests": found.unfinished,
        "files": [
            {"path": found.name(path), "lines": len(f.statements), "missing": sorted(f.missing)}
            for path, f in found.files.items()
        ],
        **found.idle(),
        "settings": [
            {"kind": kind.name.lower(), "place": place}
            for kind, places in found.neutral().items()
            for place in places
        ],
    }


def headline(found: Unreached) -> str:
    said = (
        f"snapshots reach {found.reached:,} of {count(found.lines, 'line')} of model code "
        f"({found.percent:g}%)"
        if found.lines
        else "the package has no lines of model code"
    )
    if found.failed:
        said += f", which fails --graphsnap-cov-fail-under={found.fail_under:g}"
    return said


def details(found: Unreached, most: int | None = None) -> list[str]:
    """Return what is not reached, with at most `most` files, and as many entries in a line."""
    lines = []
    if found.unfinished:
        tests = f"{count(found.unfinished, 'test')} with snapshots did not pass or did not run"
        lines.append(f"{tests}, so a whole run may reach more")
    files = sorted(found.files.items(), key=lambda pair: -len(pair[1].missing))
    files = [(path, file) for path, file in files if file.missing]
    for path, file in files[:most]:
        spans = listed(_spans(file), most and 3 * most)
        lines.append(f"{found.name(path)}: {count(len(file.missing), 'line')} not reached: {spans}")
    if rest := files[len(files[:most]) :]:
        missing = count(sum(len(file.missing) for _, file in rest), "line")
        lines.append(f"and {missing} in {count(len(rest), 'more file')}")
    groups = {f"{what} not reached": fold(names) for what, names in found.idle().items()}
    groups |= {f"{kind} hides mistakes": places for kind, places in found.neutral().items()}
    groups["left out, since Python cannot read them"] = list(map(found.name, found.unreadable))
    return lines + [f"{title}: {listed(names, most)}" for title, names in groups.items() if names]


def _spans(file: FileLines) -> list[str]:
    """Join the missing statements that have none between them which ran."""
    runs = itertools.groupby(file.statements, file.missing.__contains__)
    missing = [list(run) for is_missing, run in runs if is_missing]
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in missing]


def _sorted(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: natural(name.replace(":", ".")))
