"""Breaks the few very long lines of a file, such as a DenseNet's concatenations."""

from __future__ import annotations

import re

#: Up to this length, one operation on one line is easier to read and to diff.
_LONGEST = 200
_WIDTH = 120
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[][(){}]|, ')


def wrapped(code: str) -> str:
    """Return the code with each long line broken after commas that are inside brackets."""
    return "\n".join([_broken(line) if len(line) > _LONGEST else line for line in code.split("\n")])


def _broken(line: str) -> str:
    pieces, start, depth = [], 0, 0
    for token in _TOKEN.finditer(line):
        if token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
        elif token[0] == ", " and depth > 0:
            pieces.append(line[start : token.end()])
            start = token.end()
    margin = " " * (len(line) - len(line.lstrip()) + 8)
    rows = [""]
    for piece in (*pieces, line[start:]):
        if rows[-1] and len(rows[-1] + piece) > _WIDTH:
            rows.append(margin)
        rows[-1] += piece
    return "\n".join(row.rstrip() for row in rows)
