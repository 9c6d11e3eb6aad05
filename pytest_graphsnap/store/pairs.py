"""Finds the snapshots on two sides, and says which old one each new one continues."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import SnapshotError
from ..text import limits
from . import git
from .files import SUFFIX, read_bytes, shown

#: A removed and an added snapshot are one, renamed, if this share of their lines is the same.
_ALIKE = 0.5


@dataclass(frozen=True)
class Version:
    path: Path
    #: What an error in it is called: its path, or "REV:path".
    name: str
    data: bytes


@dataclass(frozen=True)
class Pair:
    old: Version | None
    new: Version | None
    renamed: bool = False


def walk(folder: Path, suffix: str) -> Iterator[Path]:
    """Yield the files below a folder, except in hidden folders and installed packages."""

    def refuse(error: OSError) -> None:
        raise SnapshotError(f"cannot read {error.filename}: {error.strerror}. Check the folder.")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not _is_foreign(Path(parent, name)))
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(suffix))


def _is_foreign(folder: Path) -> bool:
    hidden = folder.name.startswith(".") or folder.name in ("node_modules", "site-packages")
    return hidden or os.path.exists(folder / "pyvenv.cfg")


def between_paths(old: Path, new: Path) -> list[Pair]:
    """Take two files or two folders. The null device is no file, as `git difftool` has it."""
    for path in (old, new):
        if str(path) != os.devnull and not os.path.exists(path):
            raise SnapshotError(f"there is no file or folder {shown(path)}. Check the path.")
    if old.is_dir() != new.is_dir():
        raise SnapshotError(
            f"only one of {shown(old)} and {shown(new)} is a folder. Give two files or two folders."
        )
    if old.is_dir():
        sides = [{p.relative_to(top): _read(p) for p in walk(top, SUFFIX)} for top in (old, new)]
        pairs = _paired(*({p: v for p, v in side.items() if v} for side in sides))
    else:
        before, after = _read(old), _read(new)
        pairs = [Pair(before, after)] if before or after else []
    if not pairs:
        raise SnapshotError(
            f"there is no {SUFFIX} file in {shown(old)} or {shown(new)}. Check the paths."
        )
    return pairs


def since(revision: str, paths: Sequence[Path]) -> list[Pair]:
    """Pair the work tree's snapshots with those of its merge base with `revision`."""
    root = git.top_level(Path.cwd())
    commit = git.merge_base(root, revision)
    blobs = git.snapshots_at(root, commit)
    # A snapshot that is still there has not been removed, even if git ignores it now.
    present = git.snapshots_in_work_tree(root) | blobs.keys()
    wanted: set[Path] = set()
    for top in paths or [root]:
        whole = top.resolve() if top.is_dir() else top.parent.resolve() / top.name
        if not (below := {path for path in present if path.is_relative_to(whole)}):
            raise SnapshotError(
                f"there is no snapshot in {shown(top)}, now or at {revision}. Check the path, or "
                "write snapshots with `pytest --snapshot-update`."
            )
        wanted |= below
    blobs = {path: blob for path, blob in blobs.items() if path in wanted}
    data = git.read_blobs(root, blobs.values())
    old = {p: Version(p, f"{commit[:10]}:{shown(p)}", data[blob]) for p, blob in blobs.items()}
    new = {path: version for path in wanted if (version := _read(path))}
    return _paired(old, new)


def _read(path: Path) -> Version | None:
    if str(path) == os.devnull:
        return None
    if path.is_fifo():  # As in `<(git show REV:path)`.
        with path.open("rb") as pipe:
            return Version(path, shown(path), pipe.read(limits.MAX_BYTES + 1))
    data = read_bytes(path)
    return None if data is None else Version(path, shown(path), data)


def _paired(old: dict[Path, Version], new: dict[Path, Version]) -> list[Pair]:
    pairs = {path: Pair(old[path], new[path]) for path in old.keys() & new.keys()}
    gone = {path: _lines(old[path]) for path in old.keys() - new.keys()}
    come = {path: _lines(new[path]) for path in new.keys() - old.keys()}
    candidates = [
        (old[a].data != new[b].data, a.name != b.name, -share, a, b)
        for a in gone
        for b in come
        if (share := _share(gone[a], come[b])) >= _ALIKE
    ]
    for *_, a, b in sorted(candidates):
        if a in gone and b in come:
            pairs[b] = Pair(old[a], new[b], renamed=True)
            del gone[a], come[b]
    pairs |= {path: Pair(old[path], None) for path in gone}
    pairs |= {path: Pair(None, new[path]) for path in come}
    return [pairs[path] for path in sorted(pairs)]


def _lines(version: Version) -> set[bytes]:
    """Only state and operations count, since the helpers are the same in every snapshot."""
    lines = version.data.splitlines()
    return {line.strip() for line in lines if b': "' in line and b'"""' not in line}


def _share(a: set[bytes], b: set[bytes]) -> float:
    return 2 * len(a & b) / (len(a) + len(b)) if a or b else 1.0
