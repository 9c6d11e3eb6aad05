"""The report on one snapshot, which a failing test and the command print."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from ..verdict import Change, Verdict
from ..wording import words
from ..wording.words import count

#: By verbosity: lines in all, and lines of one change.
_ROOM = {0: (48, 14), 1: (200, 60)}
_STYLES = {"-": "31", "+": "32", "head": "1", "faint": "2"}

Styled = tuple[str, str]


@dataclass
class Text:
    """Lines, and what was left out of them."""

    lines: list[Styled] = field(default_factory=list)
    hidden_changes: int = 0
    hidden_lines: int = 0

    def left_out(self, more: str = "-vv") -> list[Styled]:
        hidden = {"more change": self.hidden_changes, "more line": self.hidden_lines}
        left = " and ".join(count(number, noun) for noun, number in hidden.items() if number)
        return [("faint", f"not shown: {left}; see everything with {more}")] * bool(left)


def render(
    diff: Verdict,
    verbosity: int = 0,
    colour: bool = False,
    accept: str = "",
    root: Path | None = None,
    more: str = "-vv",
) -> str:
    remarks = [*diff.warnings, *diff.remarks]
    remarks += [f"{count(diff.ignored, 'difference')} in ignored modules"] * bool(diff.ignored)
    text = body(diff.changes, remarks, verbosity, root)
    lines: list[Styled] = [("head", words.headline(diff)), *[("", diff.results)] * diff.failed]
    lines += text.lines
    if left := text.left_out(more):
        lines += [("", ""), *left]
    if accept:
        lines += [("", ""), ("", f"accept with: {accept}")]
    return joined(lines, colour)


def body(
    changes: Sequence[Change],
    remarks: Sequence[str],
    verbosity: int,
    root: Path | None = None,
    most: int = 10**9,
) -> Text:
    """Tell the changes that fail, in at most `most` lines each; then the remarks and the notes."""
    total, each = _ROOM.get(max(verbosity, 0), (10**9,) * 2)
    failing = [change for change in changes if change.failed]
    remarks = [*remarks, *(f"note: {words.note(c)}" for c in changes if not c.failed)]
    text = Text(hidden_lines=max(len(remarks) - min(total // 5, most), 0))
    remarks = remarks[: min(total // 5, most)]
    # With several causes, each gets less room, so that more of them are named.
    each = max(min(each, total // max(len(failing), 1) - 2), 5) if verbosity < 2 else each
    for at, change in enumerate(failing):
        block, hidden = _block(change, min(each, most), root, verbosity > 0)
        if at and len(text.lines) + len(block) + len(remarks) + 2 > total:
            text.hidden_changes = len(failing) - at
            break
        text.lines += block
        text.hidden_lines += hidden
    if remarks:
        text.lines += [("", ""), *(("faint", remark) for remark in remarks)]
    return text


def _block(change: Change, room: int, root: Path | None, whole: bool) -> tuple[list[Styled], int]:
    shown = list(takewhile(lambda line: line[0] == " ", change.lines))
    if change.title in ("added", "removed") and len(change.lines) > 6 and shown and not whole:
        hidden = len(change.lines) - len(shown)
    else:
        # A table of keys is of use only as a whole.
        room = max(room, _ROOM[0][1]) if change.title == "renamed" else room
        shown, hidden = words.shortened(change.lines, room)
    head = f"{words.heading(change, root, whole)}  [{', '.join(change.kinds)}]"
    lines = [(sign, f"  {sign} {text}") for sign, text in shown]
    lines += [("", f"    {change.effect}")] * bool(change.effect)
    return [("", ""), ("head", head), *lines], hidden


def joined(lines: Sequence[Styled], colour: bool) -> str:
    return "\n".join(paint(words.printable(text), style, colour) for style, text in lines)


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style in _STYLES else text


def coloured(lines: Sequence[str]) -> list[str]:
    """Colour a report that was rendered plain."""
    styles = [
        line[2] if line[:4] in ("  - ", "  + ") else "head" * line.endswith("]") for line in lines
    ]
    return [paint(line, style, True) for line, style in zip(lines, ["head", *styles[1:]])]
