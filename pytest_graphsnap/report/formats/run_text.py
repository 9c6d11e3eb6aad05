"""The report on many snapshots, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..across_snapshots import sorted_by_cause
from ..schema import Cause, Report, Run, Single
from ..wording import run_wording
from ..wording.uncovered import by_snapshots
from ..wording.words import count
from .terminal import BLANK, UNLIMITED, Styled, Text, body, head, joined, plain

#: Where snapshots share causes, each change gets fewer lines until the report is no longer.
_MOST_LINES = 140
_ROOMS = (14, 8, 6, 4)
#: More than so many snapshots of these statuses are only named.
_MOST_APART = 3
_LISTED = {
    "removed": "; a removal always fails, since nothing checks this model any more",
    "added": "",
}
_MOST_NOTES = 10
_MOST_ROWS_OF_NAMES = 20


def render(reports: Sequence[Report], verbosity: int = 0, colour: bool = False) -> str:
    """Return what `graphsnap diff` prints."""
    spots = run_wording.labelled(by_snapshots((r.path, r.blind_spots) for r in reports))
    sections = (
        causes(sorted_by_cause(reports), verbosity),
        plain(f"not covered: {s}" for s in spots),
    )
    lines = [line for section in sections if section for line in (*section, BLANK)]
    lines.append(("", f"{run_wording.tally(reports)}; {run_wording.conclusion(reports)}"))
    return joined(lines, colour) + "\n"


def causes(run: Run, verbosity: int) -> list[Styled]:
    """Return a section for each shared cause, for each single snapshot, and for the notes."""
    for most in _ROOMS if (run.shared or run.notes) and verbosity < 1 else (UNLIMITED,):
        sections = [_shared(at, cause, verbosity, most) for at, cause in enumerate(run.shared, 1)]
        sections += _singles(run.singles, verbosity, most)
        if run.notes:
            sections.append(_notes(run.notes, verbosity))
        if sum(len(section.lines) + 1 for section in sections) <= _MOST_LINES:
            break
    return Text(
        [line for section in sections for line in (*section.lines, BLANK)][:-1],
        sum(section.hidden_changes for section in sections),
        sum(section.hidden_lines for section in sections),
    ).finished()


def _shared(number: int, cause: Cause, verbosity: int, most: int) -> Text:
    text = body(cause.changes, run_wording.warnings(cause), verbosity, most)
    title = f"=== {run_wording.title(number, cause)}: {run_wording.consequences(cause)}"
    rows = list(run_wording.rows_of_names(cause.reports))
    if verbosity < 1 and rows[_MOST_ROWS_OF_NAMES:]:
        text.hidden_lines += len(rows) - _MOST_ROWS_OF_NAMES
        rows[_MOST_ROWS_OF_NAMES:] = ["  ..."]
    text.lines[:0] = [("head", title), *(("faint", row) for row in rows)]
    return text


def _singles(singles: Sequence[Single], verbosity: int, most: int) -> Iterator[Text]:
    def heading(one: Single) -> str:
        """An added call that fails has a reason to tell, so it is never only named."""
        return "" if one.report.failed and one.report.status == "added" else one.report.status

    listed = {s: [one.report for one in singles if heading(one) == s] for s in _LISTED}
    listed = {status: its for status, its in listed.items() if its[_MOST_APART:] and verbosity < 1}
    yield from (_single(one, verbosity, most) for one in singles if heading(one) not in listed)
    for status, reports in listed.items():
        title = f"=== {count(len(reports), 'snapshot')} {status}{_LISTED[status]}"
        yield Text([("head", title), *plain(run_wording.rows_of_names(reports))])


def _single(single: Single, verbosity: int, most: int) -> Text:
    report = single.report
    text = body(single.changes, run_wording.own_remarks(single), verbosity, most)
    text.lines[:0] = head(replace(report, summary=report.summary + _LISTED.get(report.status, "")))
    if report.accepted:
        below = [(style, f"  {line}") for style, line in text.lines if line]
        text.lines = [("", f"updated {report.path}"), *below]
    else:
        status = f"renamed from {report.renamed_from}" if report.renamed_from else report.status
        text.lines.insert(0, ("head", f"=== {report.path} ({status})"))
    return text


def _notes(notes: Sequence[Cause], verbosity: int) -> Text:
    lines = run_wording.labelled(run_wording.notes(notes, verbosity > 0))
    shown = lines if verbosity > 0 else lines[:_MOST_NOTES]
    styled = [("head", "=== changes that pass"), *(("faint", line) for line in shown)]
    return Text(styled, hidden_changes=len(lines) - len(shown))
