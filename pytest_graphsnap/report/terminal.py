"""The report that a failing test and the command print."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from . import words
from .verdict import Change, Verdict
from .words import count

#: By verbosity: lines in all, lines of one change, and lines of an added or removed module.
_ROOM = {0: (48, 14, 2), 1: (200, 60, 60)}
_STYLES = {"-": "31", "+": "32", "head": "1", "faint": "2"}

Styled = tuple[str, str]


def render(
    diff: Verdict,
    verbosity: int = 0,
    colour: bool = False,
    accept: str = "",
    root: Path | None = None,
    more: str = "-vv",
) -> str:
    total, each, summarised = _ROOM.get(max(verbosity, 0), (10**9,) * 3)
    lines: list[Styled] = [("head", words.headline(diff))]
    lines += [("", diff.results)] * diff.failed
    failing = [change for change in diff.changes if change.failed]
    notes = [f"note: {words.note(change)}" for change in diff.changes if not change.failed]
    remarks = [*diff.remarks, *notes]
    if diff.ignored:
        remarks.append(f"{count(diff.ignored, 'difference')} in ignored modules")
    hidden_lines = max(len(remarks) - total // 5, 0)
    remarks = remarks[: total // 5]
    # With several causes, each gets less room, so that more of them are named.
    each = max(min(each, total // max(len(failing), 1) - 2), 5) if verbosity < 2 else each
    shown = 0
    for change in failing:
        block, hidden = _block(change, each, summarised, root, verbosity > 0)
        if shown and len(lines) + len(block) + len(remarks) > total:
            break
        lines += block
        shown, hidden_lines = shown + 1, hidden_lines + hidden
    if remarks:
        lines += [("", ""), *(("faint", remark) for remark in remarks)]
    left = [count(len(failing) - shown, "more change")] * (shown < len(failing))
    left += [count(hidden_lines, "more line")] * bool(hidden_lines)
    if left:
        lines += [
            ("", ""),
            ("faint", f"not shown: {' and '.join(left)}; see everything with {more}"),
        ]
    if accept:
        lines += [("", ""), ("", f"accept with: {accept}")]
    return "\n".join(paint(words.printable(text), style, colour) for style, text in lines)


def _block(
    change: Change, each: int, summarised: int, root: Path | None, whole: bool
) -> tuple[list[Styled], int]:
    room = each
    if change.title in ("added", "removed") and len(change.lines) > 6:
        leading = next(at for at, line in enumerate((*change.lines, "+")) if line[0] != " ")
        room = max(leading, summarised if whole else 0)
    head = f"{words.heading(change, root, whole)}  [{', '.join(change.kinds)}]"
    body = [(sign, f"  {sign} {text}") for sign, text in change.lines[:room]]
    body += [("", f"    {change.effect}")] * bool(change.effect)
    return [("", ""), ("head", head), *body], max(len(change.lines) - room, 0)


def paint(text: str, style: str, colour: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if colour and style in _STYLES else text


def coloured(lines: Sequence[str]) -> list[str]:
    """Colour a report that was rendered plain."""
    styles = [
        line[2] if line[:4] in ("  - ", "  + ") else "head" * line.endswith("]") for line in lines
    ]
    return [paint(line, style, True) for line, style in zip(lines, ["head", *styles[1:]])]
