"""The report for a pull request or a job summary, in GitHub's Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from .record import Record, about, noteworthy, signed, tally, verdict
from .spots import by_snapshots
from .unreached import Unreached, details, headline
from .words import count, printable

#: Fits a pull-request comment, which GitHub limits to 65,536 characters.
COMMENT_BYTES = 60_000
#: Tried in turn until the report fits: changes of one snapshot, and lines of one change.
_ROOMS = ((200, 60), (20, 14), (5, 6), (0, 0))
_WIDEST = 500
_MOST_UNREACHED = 12
_FOR_THE_LAST_LINE = 200


def render(
    records: Sequence[Record], unreached: Unreached | None = None, most_bytes: int = COMMENT_BYTES
) -> str:
    head = f"## Model graphs: {verdict(records)}\n\n{tally(records)}\n"
    listed = noteworthy(records)
    last = [_coverage(unreached)] if unreached else []
    room = most_bytes - len(head) - sum(map(_size, last)) - _FOR_THE_LAST_LINE
    for most_changes, most_lines in _ROOMS:
        sections = ["\n".join(_section(record, most_changes, most_lines)) for record in listed]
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
        left = len(listed) - len(kept)
        what = count(left, "more snapshot") if left > 0 else "what the gate does not cover"
        kept.append(_not_shown(what))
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


def _section(record: Record, most_changes: int, most_lines: int) -> Iterator[str]:
    state = "accepted" if record["accepted"] else "**fails**" if record["failed"] else "passes"
    yield f"### {code(record['path'])}\n"
    facts = [record["status"].capitalize()]
    if record["renamed_from"]:
        facts.append(f"from {code(record['renamed_from'])}")
    if record["test"]:
        facts.append(f"in {code(record['test'])}")
    if record["status"] == "error":
        yield f"{' '.join(facts)}, {state}:\n"
        yield _block([printable(line) for line in record["summary"].splitlines()[:20]])
        return
    yield f"{' '.join(facts)}, {state}: {code(record['summary'])}\n"
    changes = sorted(record["changes"], key=lambda change: not change["failed"])
    hidden_lines = 0
    for change in changes[:most_changes]:
        kinds = ", ".join(change["kinds"])
        label = f"**{kinds}**" if change["failed"] else f"{kinds} (passes)"
        more = f", {code(about(change))}" if about(change) else ""
        yield f"{label} in {code(change['where'])}{more}\n"
        if change["lines"]:
            yield _block([signed(line) for line in change["lines"][:most_lines]], "diff")
        hidden_lines += max(len(change["lines"]) - most_lines, 0)
    remarks = record["remarks"][:most_lines]
    hidden_lines += len(record["remarks"]) - len(remarks)
    if record["ignored"]:
        remarks.append(f"{count(record['ignored'], 'difference')} in ignored modules")
    if remarks:
        yield _block([printable(remark) for remark in remarks])
    hidden = {"more change": len(changes) - most_changes, "more line": hidden_lines}
    if left := [count(number, noun) for noun, number in hidden.items() if number > 0]:
        yield _not_shown(" and ".join(left))


def _blind_spots(records: Sequence[Record]) -> list[str]:
    found = by_snapshots(sorted((r["path"], r["blind_spots"]) for r in records))
    lines = [printable(f"{name}: {spot}") for name, spots in found.items() for spot in spots]
    more = [_not_shown(count(len(lines) - 20, "more line"))] * (len(lines) > 20)
    section = ["### Not covered by the gate\n", _block(lines[:20]), *more]
    return ["\n".join(section)] if lines else []


def _coverage(found: Unreached) -> str:
    lines = details(found, _MOST_UNREACHED)
    more = [_not_shown("the rest")] * (lines != details(found))
    heading = "### Coverage: **fails**\n" if found.failed else "### Coverage\n"
    return "\n".join([heading, _block([headline(found), *map(printable, lines)]), *more])
