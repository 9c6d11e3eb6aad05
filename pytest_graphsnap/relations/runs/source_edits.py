"""Which lines differ between two revisions, and where each old line is now."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher

from ...graph.node import Source

_WORD = re.compile(r"[A-Za-z][A-Za-z0-9]+")
_DECLARATIONS = (ast.Global, ast.Nonlocal, ast.Pass)


@dataclass(frozen=True)
class Edit:
    """A changed line. A removed one has the number of a new line beside its place."""

    file: str
    line: int
    #: The line before and after. Both are empty unless the file is Python, since it may be data.
    before: str
    after: str
    #: The lines of its statement in the old and the new file. If one of them runs, the edit does.
    old_lines: range
    new_lines: range
    words: frozenset[str]

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_code(self) -> bool:
        return self.file.endswith(".py")


class SourceEdits:
    def __init__(self, old: Mapping[str, str], new: Mapping[str, str]) -> None:
        """Each mapping has a revision's files by name."""
        self._texts = old, new
        self._moved: dict[str, dict[int, int]] = {}
        self._at: tuple[dict[Source, Edit], dict[Source, Edit]] = {}, {}
        self.all: list[Edit] = []
        for file in sorted({*old, *new}):
            if old.get(file) != new.get(file):
                self.all += self._compare(file, old.get(file, ""), new.get(file, ""))
        for edit in reversed(self.all):
            self._at[0].update(((edit.file, line), edit) for line in edit.old_lines)
            self._at[1].update(((edit.file, line), edit) for line in edit.new_lines)

    def _compare(self, file: str, old: str, new: str) -> Iterator[Edit]:
        is_code, moved = file.endswith(".py"), self._moved.setdefault(file, {})
        was, now = old.split("\n"), new.split("\n")
        old_spans, new_spans = (_statements(text, is_code) for text in (old, new))
        for kind, a, a_end, b, b_end in SequenceMatcher(None, was, now).get_opcodes():
            if kind == "equal":
                moved.update(zip(range(a + 1, a_end + 1), range(b + 1, b_end + 1)))
                continue
            olds = [line for line in range(a + 1, a_end + 1) if line in old_spans]
            news = [line for line in range(b + 1, b_end + 1) if line in new_spans]
            for at in range(max(len(olds), len(news))):
                i, j = (lines[at] if at < len(lines) else 0 for lines in (olds, news))
                before, after = was[i - 1].strip() if i else "", now[j - 1].strip() if j else ""
                yield Edit(
                    file,
                    j or (news[-1] if news else b + 1),
                    before if is_code else "",
                    after if is_code else "",
                    old_spans.get(i, range(0)),
                    new_spans.get(j, range(0)),
                    words_in(f"{before} {after}"),
                )

    def on(self, stack: Iterable[Source], is_new: bool) -> list[Edit]:
        """Return the edits that these lines of one revision are part of."""
        return [edit for line in stack if (edit := self._at[is_new].get(line))]

    def renumbered(self, line: Source, is_new: bool) -> Source:
        """Return the place of an unchanged line in the new revision."""
        file, number = line
        return line if is_new else (file, self._moved.get(file, {}).get(number, number))

    def text(self, line: Source, is_new: bool) -> str:
        lines = self._texts[is_new].get(line[0], "").split("\n")
        return lines[line[1] - 1].strip() if 0 < line[1] <= len(lines) else ""


def words_in(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.lower()))


def _statements(text: str, is_code: bool) -> dict[int, range]:
    """Return the lines that hold code, each with those of its statement or its block's header."""
    lines = dict(enumerate((line.strip() for line in text.split("\n")), 1))
    written = [number for number, line in lines.items() if line and not line.startswith("#")]
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text) if is_code else None
    except (SyntaxError, ValueError):
        tree = None
    if tree is None:
        return {number: range(number, number + 1) for number in written}
    spans: dict[int, range] = {}
    for node in ast.walk(tree):
        if not isinstance(node, ast.stmt | ast.ExceptHandler) or isinstance(node, _DECLARATIONS):
            continue
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # A docstring.
            continue
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        body = getattr(node, "body", None)
        last = max(node.lineno, body[0].lineno - 1) if body else node.end_lineno or node.lineno
        spans |= dict.fromkeys(span := range(first, last + 1), span)
    return {number: spans[number] for number in written if number in spans}
