"""Tells which of a checkout's files a command has read, by their access times.

That sees every reader, a shell or compiled code too. Where the disk keeps no such times, every file
counts as read.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..store.folders import real

_LARGEST_TEXT = 2**20


@dataclass(frozen=True)
class FileUse:
    #: The files that were read, and the folders that were listed. None if that is not known.
    read: frozenset[str] | None
    #: The text of each Python file, and of each other small file that was read.
    texts: dict[str, str]

    def may_notice(self, name: str, is_added_or_removed: bool, words: Iterable[str]) -> bool:
        """Return whether a change to a file may change what a command of these words does."""
        if self.read is None or name in self.read:
            return True
        path = PurePosixPath(name)
        is_used_submodule = any(each.startswith(f"{name}/") for each in self.read)
        if is_used_submodule or name.endswith(".gitattributes"):
            return True
        if not is_added_or_removed:
            return False
        # No access time tells that the program has asked whether a file exists.
        texts = (text for file, text in self.texts.items() if file in self.read)
        if path.stem in ("conftest", "__init__") or any(path.stem in t for t in (*words, *texts)):
            return True
        # It may be found by a pattern, if a folder above it was listed and its like were read.
        listed = next((str(each) for each in path.parents if str(each) in self.read), None)
        siblings = (PurePosixPath(each) for each in self.read if each != listed)
        return listed is not None and any(
            each.suffix == path.suffix and each.is_relative_to(listed) for each in siblings
        )


def forget_reads(place: Path, names: Iterable[str]) -> bool:
    """Set the access times of files and their folders to 0. Return whether reading moves them."""
    probe = place / ".git" / "HEAD"
    for path in (probe, *(place / name for name in _with_folders(names))):
        with suppress(OSError):
            if real(path).is_relative_to(place):  # What is shared is the user's own.
                os.utime(path, ns=(0, path.stat().st_mtime_ns))
    probe.read_bytes()
    return os.name != "nt" and probe.stat().st_atime_ns > 0  # Windows moves them an hour late.


def use_of(place: Path, names: Iterable[str], is_known: bool) -> FileUse:
    every = _with_folders(names)
    read = {name for name in every if not _is_untouched(place / name)} if is_known else every
    texts = {}
    for name in (name for name in every if name.endswith(".py") or (is_known and name in read)):
        with suppress(OSError):
            if (place / name).stat().st_size <= _LARGEST_TEXT:
                texts[name] = (place / name).read_text("utf-8", "replace")
    return FileUse(frozenset(read) if is_known else None, texts)


def _is_untouched(path: Path) -> bool:
    """Return whether a file was not read. A link counts as read, as it may lead outside git."""
    with suppress(OSError):
        return not path.is_symlink() and path.stat().st_atime_ns == 0
    return False


def _with_folders(names: Iterable[str]) -> set[str]:
    return {str(at) for name in names for at in (name, *PurePosixPath(name).parents)}
