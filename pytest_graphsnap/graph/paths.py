"""Dotted module paths, and the `layers.{0..11}.act` patterns that stand for many of them."""

from __future__ import annotations

import itertools
import math
import re
import string
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import quote, unquote

_SPECIAL = re.compile(r"[%{}/@|\s\x00-\x20\x7f]")
_RANGE = re.compile(r"(\d{1,9})(?:\.\.(\d{1,9})(?:\.\.([1-9]\d{0,8}))?)?", re.ASCII)
#: Two such as `fc1` and `fc2` are different layers rather than a stack, and are not folded.
_FEWEST_NAMED = 3
_Parts = tuple[str, ...]
#: The inverse of `escape`.
unescape = unquote


@lru_cache(maxsize=1024)
def is_index(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 10 and str(int(part)) == part


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def last_part(path: str) -> str:
    return path.rpartition(".")[2]


def within(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(parent + ".")


def relative(path: str, parent: str) -> str:
    """Return the part of `path` below `parent`, which must contain it."""
    return path[len(parent) + 1 :] if parent else path


def lineage(path: str) -> list[str]:
    """Return "a", "a.b", "a.b.c" for "a.b.c"."""
    found = []
    while path:
        found.append(path)
        path = path.rpartition(".")[0]
    return found[::-1]


def with_parents(paths: Iterable[str]) -> set[str]:
    """Return these paths and all their ancestors, except the root."""
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition(".")[0]
    return found


def common_parent(paths: Iterable[str]) -> str:
    columns = zip(*(path.split(".") for path in paths))
    return ".".join(c[0] for c in itertools.takewhile(lambda c: len(set(c)) == 1, columns))


def without_indices(path: str) -> str:
    return ".".join(["*" if is_index(part) else part for part in path.split(".")])


def natural(path: str) -> tuple[tuple[int, str], ...]:
    """A sort key that puts layers.2 before layers.10."""
    return tuple(map(_natural_part, path.split(".")))


@lru_cache(maxsize=4096)
def _natural_part(part: str) -> tuple[int, str]:
    return (int(part), "") if is_index(part) else (10**9, part)


def matches(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob names `path` or a module above it."""
    above = lineage(path) or [""]
    return any(p == glob or fnmatchcase(p, glob) for glob in globs for p in above)


def covers(path: str, globs: Iterable[str]) -> bool:
    """Whether a glob names this module or one above it. The root is never covered, even by `*`."""
    return bool(path) and matches(path, globs)


def escape(path: str) -> str:
    """Percent-encode the characters that mean something in a pattern or an annotation."""
    return _SPECIAL.sub(_percent, path) if path else path


def _percent(match: re.Match[str]) -> str:
    return quote(match[0], safe="")


def fold(paths: Iterable[str], numbered_names: bool = False) -> list[str]:
    """Return few patterns that expand to exactly these paths. It does not escape them.

    With `numbered_names`, `layer_0`, `layer_1` and `layer_2` also become `layer_{0..2}`.
    """
    if len(paths := list(dict.fromkeys(paths))) < 2:
        return paths
    rows = [tuple(path.split(".")) for path in paths]
    columns = list(itertools.zip_longest(*rows, fillvalue=""))
    for at in reversed(range(len(columns))):
        numbered = {
            part: found
            for part in set(columns[at])
            if (found := _name_and_number(part)) and (numbered_names or not found[0])
        }
        if numbered:
            rows = _fold_column(rows, at, numbered)
    return [".".join(row) for row in rows]


@lru_cache(maxsize=4096)
def _name_and_number(part: str) -> tuple[str, int] | None:
    """Return ("layer_", 3) for "layer_3", and ("", 3) for "3". An escape's digits are no number."""
    name = part.rstrip(string.digits)
    number = part[len(name) :]
    return (name, int(number)) if is_index(number) and "%" not in name else None


def _fold_column(
    rows: list[_Parts], at: int, numbered: Mapping[str, tuple[str, int]]
) -> list[_Parts]:
    """Merge the rows that differ only in the number of their part `at`."""
    groups: dict[tuple[_Parts, str, _Parts | None], list[int]] = {}
    for row in rows:
        if at < len(row) and row[at] in numbered:
            name, number = numbered[row[at]]
            groups.setdefault((row[:at], name, row[at + 1 :]), []).append(number)
        else:
            groups[row, "", None] = []
    folded = []
    for (head, name, tail), numbers in groups.items():
        if tail is None:
            folded.append(head)
        elif name and len(numbers) < _FEWEST_NAMED:
            folded += [(*head, f"{name}{number}", *tail) for number in numbers]
        else:
            folded.append((*head, name + _index_set(sorted(set(numbers))), *tail))
    return folded


def _index_set(indices: list[int]) -> str:
    if len(indices) == 1:
        return str(indices[0])
    if indices[-1] - indices[0] == len(indices) - 1:
        return f"{{{indices[0]}..{indices[-1]}}}"
    step = indices[1] - indices[0]
    if step > 1 and len(indices) > 3 and all(b - a == step for a, b in itertools.pairwise(indices)):
        return f"{{{indices[0]}..{indices[-1]}..{step}}}"
    runs = [
        [index for _, index in run]
        for _, run in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    ]
    return "{" + ",".join(f"{r[0]}..{r[-1]}" if len(r) > 1 else str(r[0]) for r in runs) + "}"


def extent(pattern: str) -> tuple[int, str]:
    """Return how many paths a pattern stands for, and the longest one, without expanding it."""
    pieces = re.split(r"\{([^{}]*)\}", pattern)
    sets = [_ranges(piece) for piece in pieces[1::2]]
    pieces[1::2] = [str(max(indices[-1] for indices in ranges)) for ranges in sets]
    return math.prod(sum(map(len, ranges)) for ranges in sets), unescape("".join(pieces))


def expand(pattern: str) -> list[str]:
    """Return the paths of an escaped pattern."""
    pieces = re.split(r"\{([^{}]*)\}", pattern)
    sets = [_ranges(piece) for piece in pieces[1::2]]
    texts = [unescape(piece) for piece in pieces[::2]]
    return [
        texts[0] + "".join(f"{index}{text}" for index, text in zip(indices, texts[1:]))
        for indices in itertools.product(*(itertools.chain(*ranges) for ranges in sets))
    ]


def _ranges(text: str) -> list[range]:
    ranges = []
    for piece in text.split(","):
        match = _RANGE.fullmatch(piece)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{{{text}}} is not a set of indices")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return ranges
