"""Searches folders for snapshots. Links may lead to one file under several names."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import SnapshotError
from .file_names import FOLDER, SUFFIX
from .files import shown


@dataclass
class Found:
    files: list[Path] = field(default_factory=list)
    #: Work trees, submodules and clones below the folder, which were not searched.
    repositories: list[Path] = field(default_factory=list)


def real(path: Path) -> Path:
    """Follow every link. Unlike `Path.resolve`, this does not raise on a loop."""
    return Path(os.path.realpath(path))


def entry(file: Path) -> Path:
    """Follow the links to a file's folder. Replacing or removing the file acts on this name."""
    return real(file.parent) / file.name


def is_work_tree(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def work_tree_of(folder: Path) -> Path | None:
    return next(filter(is_work_tree, (folder, *folder.parents)), None)


def search(top: Path, suffix: str, *, own_tree: bool = False) -> Found:
    """List the files below a folder, except in hidden folders and installed packages.

    Each folder is read once, under a name without links if it has one. `own_tree` keeps out of
    other repositories, and follows only the links through which tests store snapshots.
    """
    found, starts, seen, above = Found(), [top], set[Path](), real(top).parents
    for start in starts:
        stack = [start]
        while stack:
            folder = stack.pop()
            if (place := real(folder)) in seen or place in above:
                continue
            seen.add(place)
            for path in _children(folder):
                if not os.path.isdir(path):
                    if path.name.endswith(suffix):
                        found.files.append(path)
                elif _is_foreign(path):
                    continue
                elif own_tree and is_work_tree(path):
                    found.repositories.append(path)
                elif not path.is_symlink():
                    stack.append(path)
                elif not own_tree or FOLDER in (path.name, folder.name):
                    starts.append(path)
    found.files.sort()
    return found


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise SnapshotError(
            f"cannot read {shown(folder)}: {error.strerror}. Check the folder."
        ) from None


def _is_foreign(folder: Path) -> bool:
    hidden = folder.name.startswith(".") or folder.name in ("node_modules", "site-packages")
    return hidden or os.path.exists(folder / "pyvenv.cfg")


def names_for_tests(project: Path) -> dict[Path, list[Path]]:
    """Return every name under which a test could ask for a snapshot, by its real path."""
    names = defaultdict(list)
    for folder in _snapshot_folders(project):
        for file in folder.glob(f"*/*{SUFFIX}"):
            names[real(file)].append(file)
    return names


def _snapshot_folders(project: Path) -> Iterator[Path]:
    for parent, folders, _ in os.walk(project):
        if FOLDER in folders:
            yield Path(parent, FOLDER)
        folders[:] = [name for name in folders if not _is_foreign(Path(parent, name))]
