"""Finds the snapshots on two sides, and says which old one each new one continues."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import SnapshotError
from ..text import limits
from . import folders, git
from .file_names import SUFFIX, Standing, standing
from .files import read_bytes, shown
from .pyproject import SettingsFinder
from .renames import Version, renames
from .revisions import Revision, require_submodules


@dataclass(frozen=True)
class Pair:
    old: Version | None
    new: Version | None
    renamed: bool = False


def between_paths(old: Path, new: Path) -> list[Pair]:
    """Pair two files or two folders. The null device means no file, as in `git difftool`."""
    for path in (old, new):
        if str(path) != os.devnull and not os.path.exists(path):
            raise SnapshotError(f"there is no file or folder {shown(path)}. Check the path.")
    if old.is_dir() != new.is_dir():
        raise SnapshotError(
            f"only one of {shown(old)} and {shown(new)} is a folder. Give two files or two folders."
        )
    if old.is_dir():
        pairs = _between_folders(old, new)
    else:
        before, after = _read(old), _read(new)
        pairs = [Pair(before, after)] if before or after else []
    if not pairs:
        raise SnapshotError(
            f"there is no {SUFFIX} file in {shown(old)} or {shown(new)}. Check the paths."
        )
    return pairs


def _between_folders(*tops: Path) -> list[Pair]:
    # Each name is tried on both sides, since a linked folder is listed under one name only.
    names = {file.relative_to(top) for top in tops for file in folders.search(top, SUFFIX).files}
    old, new = (_side(top, names) for top in tops)
    # The new side may be a copy of the snapshots without the tests.
    most = max([Standing.PLACED, *(file.standing for file in new.values())])
    return paired({n: replace(v, standing=min(v.standing, most)) for n, v in old.items()}, new)


def _side(top: Path, names: set[Path]) -> dict[Path, Version]:
    return {
        name: replace(file, standing=standing(name, lambda module: os.path.isfile(top / module)))
        for name in names
        if (file := _read(top / name))
    }


def since(revision: str, paths: Sequence[Path]) -> tuple[list[Pair], SettingsFinder]:
    """Pair the work tree's snapshots with those of its merge base, and give their settings."""
    repository = git.repository_of(Path.cwd())
    commit = repository.merge_base(revision)
    base, now = Revision(repository, commit), Revision(repository)
    tops = {top: _spellings(top) for top in paths or [repository.top]}
    left_out = require_submodules(base, now, set().union(*tops.values()))
    before = base.snapshots()
    # A snapshot that is still there has not been removed, even if git ignores it now.
    present = {name for name in before | now.snapshots() if left_out.isdisjoint(name.parents)}
    wanted: set[Path] = set()
    for top, spellings in tops.items():
        if not (below := {name for name in present if _is_below(name, now.real(name), spellings)}):
            raise SnapshotError(
                f"there is no snapshot in {shown(top)}, now or at {revision}. Check the path, or "
                "write snapshots with `pytest --snapshot-update`."
            )
        wanted |= below
    old = {
        name: Version(name, f"{commit[:10]}:{shown(name)}", data, base.standing(name))
        for name, data in base.read(wanted).items()
    }
    new = {
        name: Version(name, shown(name), data, now.standing(name))
        for name, data in now.read(wanted).items()
    }
    for name in sorted(wanted - old.keys()):
        if name in before or (base.is_linked(name) and name in new and not now.holds(name)):
            raise git.GitError(
                f"{shown(name)} is a link to a place that git does not hold, so it has no version "
                f"at {revision}. Commit what it leads to, or compare two copies with "
                "`graphsnap diff OLD NEW`."
            )
    return paired(old, new), SettingsFinder(now.left_off_disk())


def _spellings(top: Path) -> set[Path]:
    """Return a path with all, some and none of its links followed."""
    whole = Path(os.path.abspath(top))
    return {folders.real(at) / whole.relative_to(at) for at in (whole, *whole.parents)}


def _is_below(name: Path, place: Path, tops: set[Path]) -> bool:
    return not tops.isdisjoint((name, *name.parents, *place.parents))


def _read(path: Path) -> Version | None:
    if str(path) == os.devnull:
        return None
    if path.is_fifo():  # As in `<(git show REV:path)`.
        with path.open("rb") as pipe:
            return Version(path, shown(path), pipe.read(limits.MAX_BYTES + 1))
    data = read_bytes(path)
    return None if data is None else Version(path, shown(path), data)


def paired(old: dict[Path, Version], new: dict[Path, Version]) -> list[Pair]:
    gone = {path: old[path] for path in old.keys() - new.keys()}
    come = {path: new[path] for path in new.keys() - old.keys()}
    pairs = {path: Pair(old.get(path), new.get(path)) for path in old.keys() | new.keys()}
    for before, after in renames(gone, come).items():
        del pairs[before]
        pairs[after] = Pair(old[before], new[after], renamed=True)
    return [pairs[path] for path in sorted(pairs)]
