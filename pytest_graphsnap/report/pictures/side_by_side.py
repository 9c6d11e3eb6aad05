"""Two snapshots' code, side by side."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import TypedDict

from ..wording.words import count

MOST_ROWS = 1500
_CONTEXT = 3
#: difflib is quadratic, so a larger stretch with no line to hold on to is shown as replaced.
_MOST_PAIRS = 250_000
_WIDEST = 400

#: A line's index before and after; None where it has no counterpart.
Pair = tuple[int | None, int | None]


class Cell(TypedDict):
    number: int
    #: The text before the part that differs, that part, and the text after it.
    parts: list[str]


class Row(TypedDict):
    old: Cell | None
    new: Cell | None
    differs: bool
    #: Set in a row that stands for lines that are left out.
    skipped: str


def side_by_side(old_code: str, new_code: str) -> list[Row]:
    old, new = old_code.splitlines(), new_code.splitlines()
    pairs = list(_aligned(old, new))
    differs = [i is None or j is None or old[i] != new[j] for i, j in pairs]
    rows: list[Row] = []
    hidden = 0
    for at, (i, j) in enumerate(pairs):
        if not any(differs[max(at - _CONTEXT, 0) : at + _CONTEXT + 1]):
            hidden += 1
            continue
        if len(rows) >= MOST_ROWS:
            left = count(sum(differs[at:]), "more line")
            return [*rows, _skipped(f"Not shown: {left} that differ. `git diff` has them all.")]
        if hidden:
            rows.append(_skipped(count(hidden, "equal line")))
        hidden = 0
        before, after = (None if i is None else old[i]), (None if j is None else new[j])
        cells = _cell(i, before, after), _cell(j, after, before)
        rows.append(Row(old=cells[0], new=cells[1], differs=differs[at], skipped=""))
    return [*rows, _skipped(count(hidden, "equal line"))] if hidden else rows


def _skipped(text: str) -> Row:
    return Row(old=None, new=None, differs=False, skipped=text)


def _cell(index: int | None, text: str | None, other: str | None) -> Cell | None:
    if index is None or text is None:
        return None
    start = len(text) if other is None else _shared(text, other)
    end = len(text) - _shared(text[start:][::-1], (other or "")[start:][::-1])
    parts = (text[:start], text[start:end], text[end:])
    return Cell(number=index + 1, parts=[_clipped(part) for part in parts])


def _clipped(text: str) -> str:
    half, over = _WIDEST // 2, len(text) - _WIDEST
    return f"{text[:half]} ...({count(over, 'character')})... {text[-half:]}" if over > 40 else text


def _shared(a: str, b: str) -> int:
    """Return the length of the common beginning."""
    return next((at for at, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _aligned(old: Sequence[str], new: Sequence[str]) -> Iterator[Pair]:
    i = j = 0
    for next_i, next_j in (*_anchors(old, new), (len(old), len(new))):
        blocks = [(0, next_i - i, 0, next_j - j)]
        if 1 < (next_i - i) * (next_j - j) <= _MOST_PAIRS:
            matcher = SequenceMatcher(None, old[i:next_i], new[j:next_j], autojunk=False)
            blocks = [opcode[1:] for opcode in matcher.get_opcodes()]
        for a, b, c, d in blocks:
            yield from zip_longest(range(i + a, i + b), range(j + c, j + d))
        if next_i < len(old):
            yield next_i, next_j
        i, j = next_i + 1, next_j + 1


def _anchors(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """Return the most lines that occur once in each text and keep their order."""
    in_old, in_new = Counter(old), Counter(new)
    place = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    ends: list[int] = []
    previous: dict[int, int | None] = {}
    source: dict[int, int] = {}
    for i, line in enumerate(old):
        if (j := place.get(line)) is not None:
            length = bisect_left(ends, j)
            previous[j], source[j] = ends[length - 1] if length else None, i
            ends[length : length + 1] = [j]
    chain = []
    last = ends[-1] if ends else None
    while last is not None:
        chain.append((source[last], last))
        last = previous[last]
    return chain[::-1]
