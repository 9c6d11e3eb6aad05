"""Small pieces of wording: counts, lists, paths, and text that is safe to print."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...graph.node import Source

_LONGEST = 200


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def counts(numbers: Mapping[str, int]) -> str:
    """Return "2 more changes and 1 more line". A noun with no positive number is left out."""
    return " and ".join(count(number, noun) for noun, number in numbers.items() if number > 0)


def listed(names: Sequence[str], most: int | None) -> str:
    """Return "a, b and 3 more"."""
    shown = names[:most]
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return ", ".join(shown) + more


def shorten(text: str, most: int = _LONGEST) -> str:
    return text if len(text) <= most else f"{text[: most - 40]} ... {text[-35:]}"


def printable(text: str) -> str:
    """Write control characters as escapes, so that a name cannot move the cursor or end a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def source_path(file: str, root: Path | None = None) -> str:
    """Return a source file as its reader knows it: within its package, or from `root`."""
    for marker in ("site-packages", "dist-packages"):
        if marker in Path(file).parts:
            parts = Path(file).parts
            return "/".join(parts[len(parts) - parts[::-1].index(marker) :])
    base = root or Path(os.getcwd())
    return Path(file).relative_to(base).as_posix() if Path(file).is_relative_to(base) else file


def source_text(source: Source | None) -> str:
    return f"{source_path(source[0])}:{source[1]}" if source else ""
