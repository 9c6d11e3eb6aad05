"""What `graphsnap review` shows of snapshots that are one decision."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..groups import groups_of
from ..record import Record, change_of
from ..verdict import Change
from ..wording import group_wording, words
from .terminal import Styled, body, joined


class Questions:
    """A change that an earlier question showed is named, and not shown again."""

    def __init__(self, verbosity: int, colour: bool) -> None:
        self._verbosity, self._colour = verbosity, colour
        self._shown: dict[Hashable, int] = {}

    def text(self, number: int, records: Sequence[Record]) -> str:
        """The records have the same causes. Each is listed with where it has them."""
        first = records[0]
        if records[1:]:
            lines: list[Styled] = [("", _member(record)) for record in records]
            lines += [("", ""), ("head", group_wording.consequences(records))]
            changes = tuple(change for group in groups_of(records) for change in group.changes)
            remarks = first["warnings"]
        else:
            lines = [("", first["path"]), ("", ""), ("head", first["summary"])]
            lines += [("", line) for line in group_wording.results(first)]
            changes = tuple(map(change_of, first["changes"]))
            remarks = first["remarks"][first["gated"] :]
        text = body([self._abridged(change) for change in changes], remarks, self._verbosity)
        for change in changes[: len(changes) - text.hidden_changes]:
            self._shown = dict.fromkeys(_keys(change), number) | self._shown
        lines += text.lines
        return joined(lines + [("", "")] * bool(text.left_out()) + text.left_out(), self._colour)

    def _abridged(self, change: Change) -> Change:
        earlier = [self._shown.get(key) for key in _keys(change)]
        if self._verbosity > 0 or not any(earlier):
            return change
        fresh = {at for part, seen in zip(change.parts, earlier) if not seen for at in part.lines}
        fresh.update(range(max(at for p in change.parts for at in p.lines) + 1, len(change.lines)))
        known = tuple(line for at, line in enumerate(change.lines) if at not in fresh)
        numbers = ", ".join(map(str, sorted(set(filter(None, earlier)))))
        pointer = f"as in question {numbers}: {words.essence(known)}"
        lines = (*(change.lines[at] for at in sorted(fresh)), (" ", pointer))
        return replace(change, lines=lines) if len(known) > 1 else change


def _keys(change: Change) -> list[Hashable]:
    return [(part.likeness, part.particulars) for part in change.parts]


def _member(record: Record) -> str:
    modules = tuple(dict.fromkeys(m for change in record["changes"] for m in change["modules"]))
    old, new = record["parameters"]["old"], record["parameters"]["new"]
    resized = f"; parameters {old:,} -> {new:,}" if old != new else ""
    return f"{record['path']}  {words.where(Change((), modules, (), True))}{resized}".strip()
