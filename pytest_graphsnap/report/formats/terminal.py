"""The report on one snapshot, which a failing test and the command print."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from ..hunks import LONG_MODULE
from ..schema import Change, Report
from ..wording import run_wording
from ..wording.change_wording import about, note, shortened, where
from ..wording.finding import ADDED, REMOVED
from ..wording.words import counts, printable

UNLIMITED = 10**9
#: By verbosity: lines in all, and lines of one change.
_ROOM = {0: (48, 14), 1: (200, 60)}
#: However many changes there are, each gets so many lines.
_FEWEST_LINES = 5
_STYLES = {"-": "31", "+": "32", "head": "1", "faint": "2"}

#: A key of `_STYLES` or "", and a line.
Styled = tuple[str, str]
BLANK: Styled = ("", "")


@dataclass
class Text:
    """Lines, and what was left out of them."""

    lines: list[Styled] = field(default_factory=list)
    hidden_changes: int = 0
    hidden_lines: int = 0

    def finished(self, more: str = "-vv") -> list[Styled]:
        """Return the lines, and then how many were left out and how to see them."""
        left = counts({"more change": self.hidden_changes, "more line": self.hidden_lines})
        if not left:
            return self.lines
        return [*self.lines, BLANK, ("faint", f"not shown: {left}; see everything with {more}")]


def render(report: Report, verbosity: int = 0, accept: str = "", more: str = "-vv") -> str:
    """`accept` is the command that accepts the change, and `more` what shows all of it."""
    text = body(report.changes, run_wording.remarks(report), verbosity)
    lines = [*head(report), *text.finished(more)]
    if accept:
        lines += [BLANK, ("", f"accept with: {accept}")]
    return joined(lines, colour=False)


def head(report: Report) -> list[Styled]:
    """Return the headline, and what happens to the results."""
    return [("head" if report.changes else "", report.summary), *plain(report.results)]


def plain(lines: Iterable[str]) -> list[Styled]:
    return [("", line) for line in lines]


def body(
    changes: Sequence[Change], remarks: Sequence[str], verbosity: int, most: int = UNLIMITED
) -> Text:
    """Tell the changes that fail, in at most `most` lines each; then the remarks and the notes."""
    total, each = _ROOM.get(max(verbosity, 0), (UNLIMITED, UNLIMITED))
    failing = [change for change in changes if change.failed]
    remarks = [*remarks, *(f"note: {note(change)}" for change in changes if not change.failed)]
    shown = remarks[: min(total // 5, most)]
    text = Text(hidden_lines=len(remarks) - len(shown))
    # With several causes, each gets less room, so that more of them are named.
    each = min(max(min(each, total // max(len(failing), 1) - 2), _FEWEST_LINES), most)
    for at, change in enumerate(failing):
        block, hidden = _block(change, each, verbosity > 0)
        if at and len(text.lines) + len(block) + len(shown) + 2 > total:
            text.hidden_changes = len(failing) - at
            break
        text.lines += block
        text.hidden_lines += hidden
    if shown:
        text.lines += [BLANK, *(("faint", remark) for remark in shown)]
    return text


def _block(change: Change, room: int, whole: bool) -> tuple[list[Styled], int]:
    """Return the lines of one change, and how many are left out."""
    shown = list(takewhile(lambda line: line[0] == " ", change.lines))
    if change.title in (ADDED, REMOVED) and change.lines[LONG_MODULE:] and shown and not whole:
        hidden = len(change.lines) - len(shown)
    else:
        # A table of keys is of use only as a whole.
        room = max(room, _ROOM[0][1]) if change.title == "renamed" else room
        shown, hidden = shortened(change.lines, room)
    heading = f"{where(change.modules, whole)}  {about(change)}".strip()
    lines = [BLANK, ("head", f"{heading}  [{', '.join(change.kinds)}]")]
    lines += [(sign, f"  {sign} {text}") for sign, text in change.with_effect(shown)]
    return lines, hidden


def joined(lines: Sequence[Styled], colour: bool) -> str:
    return "\n".join(paint(printable(text), style, colour) for style, text in lines)


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style in _STYLES else text


def coloured(lines: Sequence[str]) -> list[str]:
    """Colour a report that was rendered plain."""

    def style(line: str) -> str:
        if line.startswith(("  - ", "  + ")):
            return line[2]
        return "head" if line is lines[0] or line.endswith("]") else ""

    return [paint(line, style(line), True) for line in lines]
