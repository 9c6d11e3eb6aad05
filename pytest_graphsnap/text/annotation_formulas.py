"""The formulas in an annotation: bare in a shape, and in braces in a tag or a module's path."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable
from functools import lru_cache

_LONGEST = 200
#: A DTensor's placements, which hold no formula, or a shape.
SHAPE = re.compile(r"\{[^{}]*\}|(?<=\w\[)(?P<sizes>[^\[\]{}]*)(?=\])")
_PLAIN = re.compile(r"[\d? ]*")
_FIELD = re.compile(r"\{([^{}]*)\}")


def type_length(annotation: str) -> int:
    """Return where an annotation's type ends, and its tags or its module begin."""
    return len(annotation.partition("|")[0].partition("@")[0])


def formula(text: str) -> ast.expr:
    """Raises ValueError on what is no expression."""
    try:
        if len(text) <= _LONGEST:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        pass
    raise ValueError(f"{text.strip()[:80]!r} is not a formula")


def worked_out(annotation: str, value_of: Callable[[ast.expr], int]) -> str:
    """Return the annotation with a number for each formula."""
    texts, formulas = _taken_apart(annotation)
    if not formulas:
        return annotation
    parts = [text + str(value_of(_parsed(one))) for text, one in zip(texts, formulas)]
    return "".join(parts) + texts[-1]


_parsed = lru_cache(maxsize=1024)(formula)


@lru_cache(maxsize=4096)
def _taken_apart(annotation: str) -> tuple[list[str], list[str]]:
    """Return the texts around an annotation's formulas, and the formulas between them."""
    end, spans = type_length(annotation), []
    for shape in SHAPE.finditer(annotation, 0, end):
        at = shape.start()
        for size in (shape["sizes"] or "").split(","):
            if not _PLAIN.fullmatch(size):
                spans.append((at, at + len(size), size))
            at += len(size) + 1
    spans += [(*found.span(), found[1]) for found in _FIELD.finditer(annotation, end)]
    starts = [0, *(stop for _, stop, _ in spans)]
    texts = [annotation[a:b] for a, b in zip(starts, [*(span[0] for span in spans), None])]
    return texts, [span[2] for span in spans]
