"""Finds the snapshots that a test run has proved to have no test."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from . import names
from .files import PARTIAL

_HEADER = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*#[ \t]*graphsnap[ \t]+\d+\s*$", re.MULTILINE)
#: After this many seconds, a half-written file cannot belong to a run that is still going.
_ABANDONED = 600


def _ours(folder: Path) -> Iterator[Path]:
    if folder.is_symlink():
        return
    for file in sorted(folder.glob("*" + names.SUFFIX)):
        with suppress(OSError):
            if file.is_file() and not file.is_symlink():
                with file.open("rb") as opened:
                    head = opened.read(2**16)
                if _HEADER.search(head):
                    yield file


def find(
    collected: Mapping[Path, set[str]],
    passed: Mapping[Path, set[str]],
    used: set[Path],
    directories: Iterable[Path],
) -> list[Path]:
    """Return the obsolete snapshots.

    `collected` has the stems of all tests of each wholly collected module, and `passed` those of
    the tests that ran to their end, both by snapshot folder. `directories` were collected whole.
    """
    found = []
    ran_as = {(file.parent, names.owner(file), names.rank_part(file)) for file in used}
    for folder in sorted(collected.keys() | passed.keys()):
        for file in _ours(folder):
            test, rank = names.owner(file), names.rank_part(file)
            # Another rank's file is not this process's to judge.
            dropped = test in passed.get(folder, ()) and (
                not rank or (folder, test, rank) in ran_as
            )
            if file not in used and (dropped or test not in collected.get(folder, {test})):
                found.append(file)
    for directory in directories:
        modules = {file.stem for file in directory.iterdir() if file.is_file()}
        for folder in sorted((directory / names.FOLDER).iterdir()):
            if folder.name not in modules:
                found += [file for file in _ours(folder) if file not in used]
    return found


def remove(file: Path) -> None:
    file.unlink(missing_ok=True)
    with suppress(OSError):
        file.parent.rmdir()
        file.parent.parent.rmdir()


def sweep(folder: Path) -> None:
    """Remove what a killed run left half-written."""
    for file in folder.glob(".*" + PARTIAL):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > _ABANDONED:
                file.unlink()
