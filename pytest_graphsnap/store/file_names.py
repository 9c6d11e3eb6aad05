"""Where a test's snapshots go. No two tests share a file, on any disk."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path

FOLDER = "__graphs__"
SUFFIX = ".gsnap"

_KEPT = re.compile(r"[a-z0-9_][a-z0-9_.-]*(\[[a-z0-9_.-]*\])?")
#: Windows reserves these whatever follows the first dot.
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
_LONGEST_KEPT, _LONGEST_SLUG = 100, 60


def folder_of(module: Path) -> Path:
    return module.parent / FOLDER / module.stem


def safe(text: str) -> str:
    """Return `text` if every file system keeps it apart from all others; else a slug and a hash."""
    if len(text) <= _LONGEST_KEPT and _KEPT.fullmatch(text) and not _RESERVED.match(text):
        return text
    letters = unicodedata.normalize("NFKD", text).lower()
    slug = re.sub(r"[^a-z0-9_]+", "-", letters).strip("-")[:_LONGEST_SLUG]
    return f"{slug}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:12]}"


def file_name(stem: str, name: str | None, unnamed: int, rank: int | None) -> str:
    """Return "stem@name=rank1.gsnap", or "stem+2.gsnap" for a test's second unnamed snapshot.

    `unnamed` counts its earlier unnamed ones. No stem holds "@", "+" or "=".
    """
    which = f"@{safe(name)}" if name is not None else f"+{unnamed + 1}" if unnamed else ""
    return f"{stem}{which}{'' if rank is None else f'=rank{rank}'}{SUFFIX}"


def owner(file: Path) -> str:
    """Return the stem of the test that a snapshot file belongs to."""
    return re.split(r"[@+=]", file.name.removesuffix(SUFFIX))[0]


def rank_part(file: Path) -> str:
    return file.name.partition("=")[2]


class Standing(IntEnum):
    """Whether a snapshot file lies where a test would look for it."""

    #: No test looks for a file here.
    STRAY = 0
    #: It is in the folder of a test module, but there is no such module.
    PLACED = 1
    #: That module exists.
    OWNED = 2


def standing(file: Path, exists: Callable[[Path], bool]) -> Standing:
    folder = file.parent
    if folder.parent.name != FOLDER:
        return Standing.STRAY
    module = folder.parent.with_name(f"{folder.name}.py")
    return Standing.OWNED if exists(module) else Standing.PLACED
