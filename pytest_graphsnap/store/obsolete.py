"""Finds the snapshots that a test run has proved to have no test."""

from __future__ import annotations

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from . import file_names, folders
from .files import PARTIAL

_HEADER = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*#[ \t]*graphsnap[ \t]+\d+\s*$", re.MULTILINE)
#: After this many seconds, a half-written file cannot belong to a run that is still going.
_ABANDONED = 600


def _ours(folder: Path) -> Iterator[Path]:
    """Yield the files that are safe to remove: no links, and each with a snapshot's header."""
    if folder.is_symlink():
        return
    for file in sorted(folder.glob("*" + file_names.SUFFIX)):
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
    root: Path,
) -> list[Path]:
    """Return the obsolete snapshots.

    `collected` has the stems of all tests of each wholly collected module, and `passed` those of
    the tests that ran to their end, both by snapshot folder. `directories` were collected whole.
    `root` is pytest's root folder.
    """
    found = []
    ran_as = {(file.parent, file_names.owner(file), file_names.rank_part(file)) for file in used}
    for folder in sorted(collected.keys() | passed.keys()):
        for file in _ours(folder):
            test, rank = file_names.owner(file), file_names.rank_part(file)
            # Another rank's file is not this process's to judge.
            dropped = test in passed.get(folder, ()) and (
                not rank or (folder, test, rank) in ran_as
            )
            if file not in used and (dropped or test not in collected.get(folder, {test})):
                found.append(file)
    for directory in directories:
        modules = _modules_in(directory)
        for folder in sorted((directory / file_names.FOLDER).iterdir()):
            if folder.name not in modules:
                found += [file for file in _ours(folder) if file not in used]
    return _under_every_name(found, used, root) if found else []


def _modules_in(directory: Path) -> set[str]:
    return {file.stem for file in directory.iterdir() if file.is_file()}


def _under_every_name(unused: list[Path], used: set[Path], root: Path) -> list[Path]:
    """Return the unused files that no other test, run or not, can reach through a link."""
    project = folders.real(folders.work_tree_of(root) or root)
    other_names, modules_in = folders.names_for_tests(project), cache(_modules_in)
    proved, live = set(map(_from_real_directory, unused)), set(map(folders.real, used))

    def may_be_asked_for(name: Path) -> bool:
        return name not in proved and name.parent.name in modules_in(name.parents[2])

    found: dict[Path, Path] = {}
    for file in unused:
        place = folders.real(file)
        # Outside the project, there is no telling who else links to it.
        outside = place != _from_real_directory(file) and not place.is_relative_to(project)
        if not (outside or place in live or any(map(may_be_asked_for, other_names.get(place, ())))):
            found.setdefault(place, file)
    return list(found.values())


def _from_real_directory(file: Path) -> Path:
    directory = file.parents[2]
    return folders.real(directory) / file.relative_to(directory)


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
