"""The report for a pull request or a job summary, in GitHub's Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ...diff.policy import NOTED
from ..groups import Group, Single, by_cause
from ..record import Record, tally, verdict
from ..verdict import Change, ordered_kinds
from ..wording import group_wording
from ..wording.spots import by_snapshots
from ..wording.unreached import Unreached, details, headline
from ..wording.words import about, count, printable, shortened, where

#: Fits a pull-request comment, which GitHub limits to 65,536 characters.
COMMENT_BYTES = 60_000
#: Tried in turn until the report fits: changes of one snapshot, and lines of one change.
_ROOMS = ((200, 60), (20, 14), (5, 6), (0, 0))
_WIDEST = 500
_MOST_LISTED = 20
_MOST_UNREACHED = 12
_FOR_THE_LAST_LINE = 200


def render(
    records: Sequence[Record], unreached: Unreached | None = None, most_bytes: int = COMMENT_BYTES
) -> str:
    head = f"## Model graphs: {verdict(records)}\n\n{tally(records)}\n"
    run = by_cause(records)
    harmless = [g for g in run.notes if set(ordered_kinds(g.changes)).issubset(NOTED)]
    allowed = [g for g in run.notes if not set(ordered_kinds(g.changes)).issubset(NOTED)]
    last = [_coverage(unreached)] if unreached else []
    room = most_bytes - len(head) - sum(map(_size, last)) - _FOR_THE_LAST_LINE
    for most_changes, most_lines in _ROOMS:
        told = [_shared(at, g, most_changes, most_lines) for at, g in enumerate(run.shared, 1)]
        told += [_single(single, most_changes, most_lines) for single in run.singles]
        sections = ["\n".join(section) for section in told]
        sections += ["\n".join(_allowed(group, most_changes, most_lines)) for group in allowed]
        sections += _listing("Changes that pass", group_wording.note_lines(harmless))
        sections += _blind_spots(records)
        if sum(map(_size, sections)) <= room:
            break
    kept = []
    for section in sections:
        room -= _size(section)
        if room < 0:
            break
        kept.append(section)
    if len(kept) < len(sections):
        left = {
            "more shared cause": len(run.shared) - len(kept),
            "more snapshot": min(len(told) - len(kept), len(run.singles)),
        }
        what = " and ".join(count(number, noun) for noun, number in left.items() if number > 0)
        kept.append(_not_shown(what or "what passes, or what the gate does not cover"))
    return "\n".join([head, *kept, *last])


def code(text: str) -> str:
    """Return text as a code span, in which no markup, link, mention or emoji is live."""
    text = _clipped(printable(text))
    fence = "`" * (_longest_run(text) + 1)
    padding = " " * (not text or "`" in text or text != text.strip())
    return f"{fence}{padding}{text}{padding}{fence}"


def _block(lines: Sequence[str], language: str = "text") -> str:
    body = "\n".join(map(_clipped, lines))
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


def _shared(number: int, group: Group, most_changes: int, most_lines: int) -> Iterator[str]:
    yield f"### {group_wording.title(number, group).capitalize()}\n"
    state = _state(max(group.records, key=lambda record: record["failed"]))
    yield f"{group_wording.consequences(group.records).capitalize()}; {state}.\n"
    warnings = group_wording.warnings(group)
    yield from _changes(group.changes, warnings, max(most_changes, 1), max(most_lines, 2))
    yield from _names(group, most_lines)


def _allowed(group: Group, most_changes: int, most_lines: int) -> Iterator[str]:
    yield f"### Allowed, in {count(len(group.records), 'snapshot')}\n"
    yield from _changes(group.changes, [], most_changes, most_lines)
    yield from _names(group, most_lines)


def _names(group: Group, most_lines: int) -> Iterator[str]:
    rows = [printable(row) for row in group_wording.rows_of_names(group.records)]
    yield _block(rows[: most_lines * 5 + 1])
    if hidden := len(rows[most_lines * 5 + 1 :]):
        yield _not_shown(f"{count(hidden, 'more line')} of snapshots")


def _state(record: Record) -> str:
    return "accepted" if record["accepted"] else "**fails**" if record["failed"] else "passes"


def _single(single: Single, most_changes: int, most_lines: int) -> Iterator[str]:
    record = single.record
    yield f"### {code(record['path'])}\n"
    facts = [record["status"].capitalize()]
    if record["renamed_from"]:
        facts.append(f"from {code(record['renamed_from'])}")
    if record["test"]:
        facts.append(f"in {code(record['test'])}")
    if record["status"] == "error":
        yield f"{' '.join(facts)}, {_state(record)}:\n"
        yield _block([printable(line) for line in record["summary"].splitlines()[:20]])
        return
    yield f"{' '.join(facts)}, {_state(record)}: {code(record['summary'])}\n"
    remarks = [*group_wording.results(record), *group_wording.remarks(single)]
    yield from _changes(single.changes, remarks, most_changes, most_lines)


def _changes(
    changes: Sequence[Change], remarks: list[str], most_changes: int, most_lines: int
) -> Iterator[str]:
    hidden_lines = len(remarks[most_lines:])
    for change in changes[:most_changes]:
        kinds = ", ".join(change.kinds)
        label = f"**{kinds}**" if change.failed else f"{kinds} (passes)"
        more = f", {code(about(change))}" if about(change) else ""
        yield f"{label} in {code(where(change))}{more}\n"
        lines, hidden = shortened(change.lines, most_lines)
        lines += [(" ", change.effect)] * bool(change.effect)
        if lines:
            yield _block([f"{sign} {printable(text)}" for sign, text in lines], "diff")
        hidden_lines += hidden
    if remarks[:most_lines]:
        yield _block([printable(remark) for remark in remarks[:most_lines]])
    left = {"more change": len(changes) - most_changes, "more line": hidden_lines}
    if texts := [count(number, noun) for noun, number in left.items() if number > 0]:
        yield _not_shown(" and ".join(texts))


def _listing(heading: str, lines: Sequence[str]) -> list[str]:
    more = [_not_shown(count(len(lines) - _MOST_LISTED, "more line"))] * bool(lines[_MOST_LISTED:])
    block = _block([printable(line) for line in lines[:_MOST_LISTED]])
    return ["\n".join([f"### {heading}\n", block, *more])] if lines else []


def _blind_spots(records: Sequence[Record]) -> list[str]:
    found = by_snapshots(sorted((r["path"], r["blind_spots"]) for r in records))
    lines = [f"{name}: {spot}" for name, spots in found.items() for spot in spots]
    return _listing("Not covered by the gate", lines)


def _coverage(found: Unreached) -> str:
    lines = details(found, _MOST_UNREACHED)
    more = [_not_shown("the rest")] * (lines != details(found))
    heading = "### Coverage: **fails**\n" if found.failed else "### Coverage\n"
    return "\n".join([heading, _block([headline(found), *map(printable, lines)]), *more])
