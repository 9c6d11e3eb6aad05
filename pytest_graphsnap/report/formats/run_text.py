"""The report on many snapshots, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..groups import Group, Run, Single, by_cause
from ..record import Record, tally, verdict
from ..wording import group_wording
from ..wording.spots import by_snapshots
from ..wording.words import count
from .terminal import Styled, Text, body, joined

#: Where snapshots share causes, each change gets fewer lines until the report is no longer.
_MOST_LINES = 140
_ROOMS = (14, 8, 6, 4)
_LISTED = {
    "removed": "; a removal always fails, since nothing checks this model any more",
    "added": "",
}
_MOST_APART = 3
_MOST_NOTES = 10
_MOST_ROWS_OF_NAMES = 20


def render(records: Sequence[Record], verbosity: int = 0, colour: bool = False) -> str:
    """Return what `graphsnap diff` prints."""
    lines = causes(by_cause(records), verbosity)
    found = by_snapshots((record["path"], record["blind_spots"]) for record in records)
    spots = [f"not covered: {name}: {spot}" for name, its in found.items() for spot in its]
    lines += [("", line) for line in (*spots, *[""] * bool(spots))]
    return joined([*lines, ("", f"{tally(records)}; {verdict(records)}")], colour) + "\n"


def causes(run: Run, verbosity: int) -> list[Styled]:
    """Return the sections, each with an empty line at its end."""
    for most in _ROOMS if (run.shared or run.notes) and verbosity < 1 else (10**9,):
        sections = [_shared(at, group, verbosity, most) for at, group in enumerate(run.shared, 1)]
        sections += _singles(run.singles, verbosity, most)
        sections += [_notes(run.notes, verbosity)] if run.notes else []
        if sum(len(section.lines) + 1 for section in sections) <= _MOST_LINES:
            break
    whole = Text(
        [line for section in sections for line in (*section.lines, ("", ""))],
        sum(section.hidden_changes for section in sections),
        sum(section.hidden_lines for section in sections),
    )
    return whole.lines + [line for left in whole.left_out() for line in (left, ("", ""))]


def _shared(number: int, group: Group, verbosity: int, most: int) -> Text:
    text = body(group.changes, group_wording.warnings(group), verbosity, most=most)
    head = f"=== {group_wording.title(number, group)}: {group_wording.consequences(group.records)}"
    rows = list(group_wording.rows_of_names(group.records))
    if verbosity < 1 and rows[_MOST_ROWS_OF_NAMES:]:
        text.hidden_lines += len(rows) - _MOST_ROWS_OF_NAMES
        rows[_MOST_ROWS_OF_NAMES:] = ["  ..."]
    text.lines[:0] = [("head", head), *(("faint", row) for row in rows)]
    return text


def _singles(singles: Sequence[Single], verbosity: int, most: int) -> Iterator[Text]:
    """Many that were added, or removed, are only named."""
    listed = {s: [one.record for one in singles if one.record["status"] == s] for s in _LISTED}
    listed = {s: its for s, its in listed.items() if its[_MOST_APART:] and verbosity < 1}
    yield from (_single(s, verbosity, most) for s in singles if s.record["status"] not in listed)
    for status, records in listed.items():
        head = f"=== {count(len(records), 'snapshot')} {status}{_LISTED[status]}"
        yield Text([("head", head), *(("", row) for row in group_wording.rows_of_names(records))])


def _single(single: Single, verbosity: int, most: int) -> Text:
    record = single.record
    origin = record["renamed_from"]
    head = f"=== {record['path']} ({f'renamed from {origin}' if origin else record['status']})"
    summary = record["summary"] + _LISTED.get(record["status"], "")
    text = body(single.changes, group_wording.remarks(single), verbosity, most=most)
    results = [("", line) for line in group_wording.results(record)]
    text.lines[:0] = [("head", head), ("head" * bool(record["changes"]), summary), *results]
    if record["accepted"]:
        below = [(style, f"  {line}") for style, line in text.lines[1:] if line]
        text.lines = [("", f"updated {record['path']}"), *below]
    return text


def _notes(groups: Sequence[Group], verbosity: int) -> Text:
    lines = group_wording.note_lines(groups, verbosity > 0)
    shown = lines if verbosity > 0 else lines[:_MOST_NOTES]
    styled = [("head", "=== changes that pass"), *(("faint", line) for line in shown)]
    return Text(styled, hidden_changes=len(lines) - len(shown))
