"""Snapshots that wait for a person's verdict, as `<name>.gsnap.new` beside the stored one."""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import GraphsnapError, SnapshotError
from ..text.parse import parse, preamble
from .file_names import SUFFIX
from .files import read_bytes, shown, write_atomically
from .git import repository_of

PENDING = SUFFIX + ".new"
_PATTERN = f"*{PENDING}"
#: It hides itself too, so `git status` stays clean, and it goes with the last pending file.
_IGNORE = (
    f"# pytest-graphsnap keeps this file while snapshots are pending.\n{_PATTERN}\n/.gitignore\n"
)
_STAMP = re.compile(rb"# pending; replaces (nothing|[0-9a-f]{64})\r?\n")
_AGAIN = "Run its test again, or drop it with `graphsnap reject`."
_CI_VARIABLES = ("CI", "GITHUB_ACTIONS", "GITLAB_CI", "TF_BUILD", "JENKINS_URL", "TEAMCITY_VERSION")


@dataclass(frozen=True)
class Pending:
    #: The snapshot's own path.
    path: Path
    #: What is stored now, and what would take its place.
    old: bytes | None
    new: bytes


def under_ci() -> bool:
    values = (os.environ.get(name, "").strip().lower() for name in _CI_VARIABLES)
    return any(value not in ("", "0", "false", "no", "off") for value in values)


def pending_path(path: Path) -> Path:
    return path.with_name(path.name + ".new")


def write_pending(path: Path, text: str, baseline: bytes | None) -> None:
    """Leave `text` for review. Its first line records the `baseline` that it may replace."""
    write_atomically(pending_path(path), f"# pending; replaces {_id(baseline)}\n{text}".encode())
    _hide(path.parent)


def discard_pending(path: Path) -> None:
    try:
        pending_path(path).unlink()
    except OSError as error:
        if not os.path.lexists(pending_path(path)):
            return
        raise SnapshotError(
            f"cannot remove {shown(pending_path(path))}: {error.strerror}. Remove it by hand."
        ) from None
    folder = path.parent
    with suppress(OSError):
        if not any(folder.glob(_PATTERN)) and _is_ours(folder / ".gitignore"):
            (folder / ".gitignore").unlink()
            if any(folder.glob(_PATTERN)):  # Another xdist worker wrote one meanwhile.
                _hide(folder)


def read_pending(path: Path) -> Pending:
    """Return what waits to replace the snapshot at `path`, unless that has changed since."""
    name, data = shown(pending_path(path)), read_bytes(pending_path(path))
    if data is None:
        raise SnapshotError(f"{name} is gone. Run its test again.")
    stamp = _STAMP.match(data)
    if not stamp:
        raise SnapshotError(f"{name} does not say which snapshot it replaces. {_AGAIN}")
    old = read_bytes(path)
    if stamp[1].decode() != _id(old):
        raise SnapshotError(f"{name} is stale: the stored snapshot has changed since. {_AGAIN}")
    return Pending(path, old, data[stamp.end() :])


def accept(pending: Pending) -> None:
    """Store a pending snapshot, if it and its baseline are still what was looked at."""
    name = shown(pending_path(pending.path))
    if read_pending(pending.path) != pending:
        raise SnapshotError(f"{name} was written again meanwhile. Review it again.")
    parse(pending.new, name)
    kept = b"" if preamble(pending.new) else preamble(pending.old or b"").encode()
    write_atomically(pending.path, kept + pending.new)
    discard_pending(pending.path)


def _id(baseline: bytes | None) -> str:
    """Return a hash of a stored file. Line ends do not count: a checkout may convert them."""
    if baseline is None:
        return "nothing"
    return hashlib.sha256(baseline.replace(b"\r\n", b"\n")).hexdigest()


def _is_ours(file: Path) -> bool:
    return file.read_bytes() == _IGNORE.encode()


def _hide(folder: Path) -> None:
    """Make git ignore the folder's pending files. Failing to is no reason to fail a test."""
    ignore = folder / ".gitignore"
    with suppress(OSError, GraphsnapError):
        if not os.path.lexists(ignore):
            write_atomically(ignore, _IGNORE.encode())
        elif not _is_ours(ignore):
            exclude = repository_of(folder).exclude_file()
            if _PATTERN.encode() not in (read_bytes(exclude) or b"").splitlines():
                exclude.parent.mkdir(exist_ok=True)
                with exclude.open("ab") as file:
                    file.write(f"\n{_PATTERN}\n".encode())
