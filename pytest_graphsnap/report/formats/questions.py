"""What `graphsnap review` shows of snapshots that are one decision."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..across_snapshots import causes_of, edit_of
from ..schema import Change, Report
from ..wording import run_wording
from ..wording.change_wording import essence, where
from .terminal import BLANK, body, head, joined, plain


class Questions:
    """Words one question after another. An edit that an earlier one showed is only named."""

    def __init__(self, verbosity: int, colour: bool) -> None:
        self._verbosity, self._colour = verbosity, colour
        #: The number of the question that showed each edit.
        self._shown: dict[Hashable, int] = {}

    def text(self, number: int, reports: Sequence[Report]) -> str:
        """The reports have the same causes. Each is listed with where it has them."""
        first = reports[0]
        if reports[1:] and (causes := causes_of(reports)):
            lines = [*plain(map(_member, reports)), BLANK]
            lines += [("head", run_wording.consequences(cause)) for cause in causes[:1]]
            changes = [change for cause in causes for change in cause.changes]
            remarks = list(first.warnings)
        else:
            lines = [*plain(report.path for report in reports), BLANK, *head(first)]
            changes, remarks = list(first.changes), run_wording.remarks(first)
        text = body([self._abridged(change) for change in changes], remarks, self._verbosity)
        for change in changes[: len(changes) - text.hidden_changes]:
            self._shown = dict.fromkeys(_keys(change), number) | self._shown
        return joined(lines + text.finished(), self._colour)

    def _abridged(self, change: Change) -> Change:
        earlier = [self._shown.get(key) for key in _keys(change)]
        known = [line for part, seen in zip(change.parts, earlier) if seen for line in part.lines]
        if self._verbosity > 0 or len(known) < 2:
            return change
        numbers = ", ".join(map(str, sorted(set(filter(None, earlier)))))
        pointer = f"as in question {numbers}: {essence(known)}"
        fresh = tuple(part for part, seen in zip(change.parts, earlier) if not seen)
        return replace(change, parts=fresh, variants=(*change.variants, pointer))


def _keys(change: Change) -> list[Hashable]:
    return [(edit_of(change, part), part.particulars) for part in change.parts]


def _member(report: Report) -> str:
    modules = (module for change in report.changes for module in change.modules)
    old, new = report.parameters
    resized = f"; parameters {old:,} -> {new:,}" if old != new else ""
    return f"{report.path}  {where(modules)}{resized}".strip()
