"""The report for a pull request or a job summary, in GitHub's Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate

from ...diff.group_by import group_by
from ..across_snapshots import sorted_by_cause
from ..schema import Cause, Change, Report, Run, Single
from ..wording import run_wording
from ..wording.change_wording import about, shortened, where
from ..wording.uncovered import by_snapshots
from ..wording.unreached import Unreached, details, headline
from ..wording.words import count, counts, printable

#: Fits a pull-request comment, which GitHub limits to 65,536 characters.
COMMENT_BYTES = 60_000
#: Tried in turn until the report fits: changes of one snapshot, and lines of one change.
_ROOMS = ((200, 60), (20, 14), (5, 6), (0, 0))
_WIDEST = 500
_MOST_LISTED = 20
_MOST_UNREACHED = 12
_FOR_THE_LAST_LINE = 200


def render(
    reports: Sequence[Report], unreached: Unreached | None = None, most_bytes: int = COMMENT_BYTES
) -> str:
    head = f"## Model graphs: {run_wording.conclusion(reports)}\n\n{run_wording.tally(reports)}\n"
    run = sorted_by_cause(reports)
    spots = run_wording.labelled(by_snapshots(sorted((r.path, r.blind_spots) for r in reports)))
    last = [_coverage(unreached)] if unreached else []
    room = most_bytes - len(head) - sum(map(_size, last)) - _FOR_THE_LAST_LINE
    for most_changes, most_lines in _ROOMS:
        sections = _sections(run, most_changes, most_lines)
        sections += _listing("Not covered by the gate", spots)
        if sum(map(_size, sections)) <= room:
            return "\n".join([head, *sections, *last])
    kept = sum(size <= room for size in accumulate(map(_size, sections)))
    singles = min(len(run.shared) + len(run.singles) - kept, len(run.singles))
    left = counts({"more shared cause": len(run.shared) - kept, "more snapshot": singles})
    left = left or "what passes, or what the gate does not cover"
    return "\n".join([head, *sections[:kept], _not_shown(left), *last])


def _sections(run: Run, most_changes: int, most_lines: int) -> list[str]:
    notes = group_by(run.notes, lambda cause: all(change.is_harmless for change in cause.changes))
    told = [_shared(at, cause, most_changes, most_lines) for at, cause in enumerate(run.shared, 1)]
    told += [_single(single, most_changes, most_lines) for single in run.singles]
    told += [_allowed(cause, most_changes, most_lines) for cause in notes.get(False, ())]
    harmless = run_wording.labelled(run_wording.notes(notes.get(True, ())))
    return [*map("\n".join, told), *_listing("Changes that pass", harmless)]


def code(text: str) -> str:
    """Return text as a code span, in which no markup, link, mention or emoji is live."""
    text = _clipped(printable(text))
    fence = "`" * (_longest_run(text) + 1)
    padding = " " if not text or "`" in text or text != text.strip() else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _block(lines: Sequence[str], language: str = "text") -> str:
    body = "\n".join(_clipped(printable(line)) for line in lines)
    fence = "`" * max(_longest_run(body) + 1, 3)
    return f"{fence}{language}\n{body}\n{fence}\n"


def _longest_run(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _clipped(text: str) -> str:
    over = len(text) - _WIDEST
    return f"{text[:_WIDEST]}... ({count(over, 'more character')})" if over > 0 else text


def _size(section: str) -> int:
    return len(section.encode()) + 1


def _not_shown(what: str) -> str:
    return f"*Not shown: {what}. The HTML and JSON reports have everything.*\n"


def _shared(number: int, cause: Cause, most_changes: int, most_lines: int) -> Iterator[str]:
    yield f"### {run_wording.title(number, cause).capitalize()}\n"
    state = _state(max(cause.reports, key=lambda report: report.failed))
    yield f"{code(run_wording.consequences(cause))}; {state}.\n"
    warnings = run_wording.warnings(cause)
    yield from _changes(cause.changes, warnings, max(most_changes, 1), max(most_lines, 2))
    yield from _names(cause, most_lines)


def _allowed(cause: Cause, most_changes: int, most_lines: int) -> Iterator[str]:
    yield f"### Allowed, in {count(len(cause.reports), 'snapshot')}\n"
    yield from _changes(cause.changes, [], most_changes, most_lines)
    yield from _names(cause, most_lines)


def _names(cause: Cause, most_lines: int) -> Iterator[str]:
    return _lines(list(run_wording.rows_of_names(cause.reports)), most_lines * 5 + 1)


def _lines(lines: Sequence[str], most: int) -> Iterator[str]:
    yield _block(lines[:most])
    if lines[most:]:
        yield _not_shown(count(len(lines) - most, "more line"))


def _state(report: Report) -> str:
    return run_wording.state(report).replace("fails", "**fails**")


def _single(single: Single, most_changes: int, most_lines: int) -> Iterator[str]:
    report = single.report
    yield f"### {code(report.path)}\n"
    facts = report.status.capitalize()
    if report.renamed_from:
        facts += f" from {code(report.renamed_from)}"
    if report.test:
        facts += f" in {code(report.test)}"
    if report.status == "error":
        yield f"{facts}, {_state(report)}:\n"
        yield from _lines(report.summary.splitlines(), _MOST_LISTED)
        return
    yield f"{facts}, {_state(report)}: {code(report.summary)}\n"
    if report.results and most_lines:
        yield _block(report.results)
    yield from _changes(single.changes, run_wording.own_remarks(single), most_changes, most_lines)


def _changes(
    changes: Sequence[Change], remarks: list[str], most_changes: int, most_lines: int
) -> Iterator[str]:
    hidden_lines = len(remarks[most_lines:])
    for change in changes[:most_changes]:
        kinds = ", ".join(change.kinds)
        label = f"**{kinds}**" if change.failed else f"{kinds} (passes)"
        more = f", {code(about(change))}" if about(change) else ""
        yield f"{label} in {code(where(change.modules))}{more}\n"
        lines, hidden = shortened(change.lines, most_lines)
        yield _block([f"{sign} {text}" for sign, text in change.with_effect(lines)], "diff")
        hidden_lines += hidden
    if remarks[:most_lines]:
        yield _block(remarks[:most_lines])
    if left := counts({"more change": len(changes) - most_changes, "more line": hidden_lines}):
        yield _not_shown(left)


def _listing(heading: str, lines: Sequence[str]) -> list[str]:
    return ["\n".join([f"### {heading}\n", *_lines(lines, _MOST_LISTED)])] if lines else []


def _coverage(found: Unreached) -> str:
    lines = details(found, _MOST_UNREACHED)
    heading = "### Coverage: **fails**\n" if found.failed else "### Coverage\n"
    more = [] if lines == details(found) else [_not_shown("the rest")]
    return "\n".join([heading, _block([headline(found), *lines]), *more])
