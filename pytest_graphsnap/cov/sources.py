"""Finds the files of a package, without importing it."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import SettingsError

_TESTS = ("test_*.py", "*_test.py", "conftest.py")


def files_of(names: Iterable[str], start: Path) -> frozenset[str]:
    """Return the real path of each file. A name is a package, a module, or a path from `start`."""
    found: set[str] = set()
    for name in names:
        files = [file for place in _places(name, start) for file in _python_files(place)]
        if not files:
            raise SettingsError(
                f"--graphsnap-cov={name}: no package, module or folder of that name has Python "
                "source besides tests. Give the name that the tests import, or a path."
            )
        found.update(map(os.path.realpath, files))
    return frozenset(found)


def _places(name: str, start: Path) -> list[Path]:
    top, *below = parts = name.split(".")
    if not all(part.isidentifier() for part in parts):
        return [start / os.path.expanduser(name)]
    imported = [place.joinpath(*below) for place in _homes(top)]
    for candidates in (imported, [start.joinpath(*parts)], [start / name]):
        places = [p for c in candidates for p in (c, c.parent / f"{c.name}.py") if p.exists()]
        if places:
            return places
    return []


def _homes(top: str) -> list[Path]:
    """Return the folders or the file of a top-level name. A dotted one would be imported."""
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # A module that was made by hand.
        return []
    if spec and spec.submodule_search_locations:
        return list(map(Path, spec.submodule_search_locations))
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


def _python_files(place: Path) -> Iterator[Path]:
    if place.suffix == ".py" and place.is_file():
        yield place
    for folder, inner, files in os.walk(place):
        inner[:] = [name for name in inner if _may_hold_source(Path(folder, name))]
        for file in files:
            if file.endswith(".py") and not any(fnmatchcase(file, glob) for glob in _TESTS):
                yield Path(folder, file)


def _may_hold_source(folder: Path) -> bool:
    environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return not (environment or folder.name.startswith(".") or folder.name == "tests")
