"""Reads and writes snapshot files."""

from __future__ import annotations

import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from ..errors import SnapshotError
from ..graph.snapshot import Snapshot
from ..text import limits
from ..text.parse import parse

#: Ends the name of a file that is still being written.
PARTIAL = ".gsnap-partial"


def shown(path: Path, start: Path | None = None) -> str:
    """Return a path as the user would type it, in `start` or else the current folder."""
    with suppress(OSError, ValueError):
        return path.absolute().relative_to(start or Path.cwd()).as_posix()
    return str(path)


def read_bytes(path: Path) -> bytes | None:
    """Return a file's bytes, or None if there is no such file. Reads no more than can be parsed."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise SnapshotError(f"{shown(path)} is not a regular file. Move it out of the way.")
        with path.open("rb") as file:
            return file.read(limits.MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise SnapshotError(
            f"cannot read {shown(path)}: {error.strerror}. Check the file."
        ) from None


def load(path: str | os.PathLike[str]) -> Snapshot:
    data = read_bytes(Path(path))
    if data is None:
        raise SnapshotError(
            f"there is no snapshot at {shown(Path(path))}. `pytest --snapshot-update` writes one."
        )
    return parse(data, shown(Path(path)))


def make_folder(folder: Path) -> None:
    """Create a folder, or what a link to it leads to: git checks out no empty folder."""
    Path(os.path.realpath(folder)).mkdir(parents=True, exist_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file whole or not at all. It keeps its permissions; a new one gets the usual."""
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL}")
    try:
        make_folder(path.parent)
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file() and not path.is_symlink():
            partial.chmod(stat.S_IMODE(path.stat().st_mode))
        os.replace(partial, path)
    except OSError as error:
        raise SnapshotError(
            f"cannot write {shown(path)}: {error.strerror}. What was there is untouched. Free some "
            "space or make the folder writable, and run again."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()
