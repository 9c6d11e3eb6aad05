"""Breaks the few very long lines of a file, such as a constant's values or a long concatenation.

It adds only line breaks, parentheses and quotes, so Python parses the result as it did the line.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from .folding.lines import STRING

#: Up to this length, one operation on one line is easier to read and to diff.
_LONGEST = 200
_WIDTH = 120
_INDENT = " " * 4
_TOKEN = re.compile(rf"{STRING}|[][(){{}}]|, ")
_LITERAL = re.compile(rf"(f?)({STRING})")
#: The targets of an assignment or the results of a block, which have no parentheses of their own.
_BARE_TUPLE = re.compile(r"^( +)(\w+(?:, \w+)+)(?= = )|^( +return )(\w+, .*)")
#: A row of STATE: up to its numbers, the size of its last axis, and the numbers.
_CONSTANT = re.compile(r"(\w+ \w+\[(?:\d+, )+([1-9]\d{0,8})\].* values \[)(.+)")
#: Where a string may be broken, best first. None can be a part of an escape.
_SEPARATORS = ("; ", ", ", " ", ",", ".")


def wrapped(text: str) -> str:
    """Return the text with each long line broken: after commas, and if need be within strings."""
    lines = text.split("\n")
    if max(map(len, lines)) <= _LONGEST:
        return text
    return "\n".join([_broken(line) if len(line) > _LONGEST else line for line in lines])


def _broken(line: str) -> str:
    if (bare := _BARE_TUPLE.match(line)) and len(bare[2] or bare[4]) > _WIDTH:
        line = f"{bare[1] or bare[3]}({bare[2] or bare[4]}){line[bare.end() :]}"
    margin = _margin(line) + 2 * _INDENT
    rows = [row.rstrip() for row in _filled(_between_commas(line), _WIDTH, margin)]
    return "\n".join([_with_strings_broken(row) if len(row) > _LONGEST else row for row in rows])


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _between_commas(line: str) -> list[str]:
    """Split a line after each comma that is inside brackets."""
    pieces, start, depth = [], 0, 0
    for token in _TOKEN.finditer(line):
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        elif token[0] == ", " and depth > 0:
            pieces.append(line[start : token.end()])
            start = token.end()
    return [*pieces, line[start:]]


def _filled(pieces: Iterable[str], width: int, margin: str = "") -> list[str]:
    """Join the pieces into rows of at most this width. Each row but the first gets the margin."""
    rows = [""]
    for piece in pieces:
        if rows[-1] and len(rows[-1] + piece) > width:
            rows.append(margin)
        rows[-1] += piece
    return rows


def _with_strings_broken(row: str) -> str:
    """Write each long string as adjacent literals in parentheses, one on each line."""
    margin = _margin(row)
    width = max(_WIDTH - len(f'{margin}{_INDENT}""'), _WIDTH // 2)

    def literals(found: re.Match[str]) -> str:
        if found[1] or len(parts := _parts(found[2][1:-1], width)) == 1:
            return found[0]
        return "(\n" + "".join(f'{margin}{_INDENT}"{part}"\n' for part in parts) + margin + ")"

    return _LITERAL.sub(literals, row)


def _parts(text: str, width: int) -> list[str]:
    """Split a string into parts of at most this width, as far as it has separators."""
    if len(text) <= width:
        return [text]
    if constant := _CONSTANT.fullmatch(text):  # Its rows stay together.
        count, numbers = int(constant[2]), _after_each(", ", constant[3])
        rows = ["".join(numbers[at : at + count]) for at in range(0, len(numbers), count)]
        pieces = [constant[1], *_filled(rows, width)]
    else:
        separator = next((one for one in _SEPARATORS if one in text.removesuffix(one)), None)
        if not separator:
            return [text]
        pieces = _filled(_after_each(separator, text), width)
    return [part for piece in pieces for part in _parts(piece, width)]


def _after_each(separator: str, text: str) -> list[str]:
    *pieces, last = text.split(separator)
    return [piece + separator for piece in pieces] + ([last] if last else [])
