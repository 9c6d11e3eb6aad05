"""Copies and links files in the way that each system allows."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from pathlib import Path

_FICLONE = 0x40049409  # From linux/fs.h.
_PRIVILEGE_NOT_HELD = 1314


def copy_file(source: Path, target: Path) -> None:
    """Copy a file with its mode and times, and copy-on-write where the disk has that."""
    if not _cloned(source, target):
        shutil.copyfile(source, target)
    shutil.copystat(source, target)


def _cloned(source: Path, target: Path) -> bool:
    if sys.platform == "darwin":
        return not ctypes.CDLL(None).clonefile(bytes(source), bytes(target), 0)
    if sys.platform != "linux":
        return False
    import fcntl

    with source.open("rb") as old, target.open("wb") as new:
        try:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        except OSError:
            return False
    return True


def link(name: Path, target: Path) -> None:
    """Make a symbolic link. Where Windows forbids that, make a junction or a hard link."""
    whole = Path(os.path.normpath(name.parent / target))
    try:
        name.symlink_to(target, whole.is_dir())
    except OSError as error:
        if getattr(error, "winerror", None) != _PRIVILEGE_NOT_HELD:
            raise
        if whole.is_file():
            name.hardlink_to(whole)
        elif sys.platform == "win32" and whole.is_dir():
            import _winapi

            _winapi.CreateJunction(str(whole), str(name))
