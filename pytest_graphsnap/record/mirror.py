"""A temporary folder that stands for the root of the disk, and the copies of files in it.

`/home/me/project` is copied to `ROOT/home/me/project`, so a relative path such as `../data` stays
inside the mirror. So does every link, except those that the user asked for with `--share`.
"""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from pathlib import Path

from ..store.folders import real
from .file_system import copy_file, link

#: The total that is copied of what git does not hold.
MOST_FILES, MOST_BYTES = 20_000, 2 * 2**30
CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache")
_LARGEST_SCRIPT = 2**16


class Mirror:
    def __init__(self, root: Path, project: Path) -> None:
        self.root, self._project = root, project
        #: The user's paths that are linked, that were too large, and that are Python environments.
        self.shared: list[Path] = []
        self.left_out: list[Path] = []
        self.environments: list[Path] = []
        #: The files and folders outside the project that its links lead to.
        self.linked: list[Path] = []
        self._files_left = MOST_FILES
        self._bytes_left = min(MOST_BYTES, shutil.disk_usage(root).free // 2)
        #: The links that are still to be made, each with the text of the original.
        self._links: dict[Path, str] = {}

    def twin(self, path: Path) -> Path:
        """Return the place in the mirror of an absolute path."""
        return self.root.joinpath(path.drive.strip(":\\"), *path.parts[1:])

    def share(self, path: Path, tracked: Set[Path]) -> None:
        """Link to a file or folder. Where git holds a part of it, link only to the other parts."""
        twin = self.twin(path)
        if path in tracked or path.name == ".git" or path == self.root:
            return
        if twin.is_dir() and not twin.is_symlink() and path.is_dir():
            for child in path.iterdir():
                self.share(child, tracked)
        elif self._make_room(twin):
            link(twin, path)
            self.shared.append(path)

    def carry(self, paths: Iterable[Path]) -> None:
        """Copy `paths`, then the targets of their links outside the project, until none is new.

        The smallest go first, each whole or not at all. Last, each link is made to lead to its
        target's twin.
        """
        for each in list(_links_below(self.root, set(map(self.twin, self.shared)))):
            self._links[each] = os.readlink(each)
            each.unlink()
        wanted, seen = set(paths), set[Path]()
        while True:
            seen |= wanted
            contents = {path: self._contents(path, seen) for path in sorted(wanted)}
            for path in sorted(contents, key=lambda path: sum(contents[path].values())):
                self._copy_whole(path, contents[path])
            targets = {each: self._target(each) for each in self._links}
            outside = {path for path in targets.values() if not path.is_relative_to(self._project)}
            if not (wanted := outside - seen):
                break
        self.linked = sorted(path for path in outside if path.is_dir() or path.is_file())
        for each, target in targets.items():
            inwards = Path(os.path.relpath(self.twin(target), each.parent))
            link(each, target if target.is_char_device() else inwards)  # Such as /dev/null.

    def _target(self, twin: Path) -> Path:
        """Return where a link's original leads. Inside the project, the revision's links decide."""
        folders = twin.parent.relative_to(self.root).parts
        drive, folders = (f"{folders[0]}:/", folders[1:]) if os.name == "nt" else ("/", folders)
        path = Path(drive, *folders, self._links[twin])
        plain = Path(os.path.normpath(path))
        return plain if plain.is_relative_to(self._project) else real(path)

    def _contents(self, path: Path, others: Set[Path]) -> dict[Path, int]:
        """Return the size of each file below a path, apart from `others`. Stop at too many."""
        found: dict[Path, int] = {}
        stack = [path]
        while stack and len(found) <= self._files_left:
            each = stack.pop()
            if each.name in CACHES or each in (self.root, self._project, *self.shared):
                continue
            if each.is_symlink() or each.is_file():
                found[each] = 0 if os.path.lexists(self.twin(each)) else each.lstat().st_size
            elif each.is_dir() and os.access(each, os.R_OK | os.X_OK):
                found[each] = 0
                stack += () if is_environment(each) else sorted(set(each.iterdir()) - others)
        return found

    def _copy_whole(self, path: Path, sizes: dict[Path, int]) -> None:
        if len(sizes) > self._files_left or sum(sizes.values()) > self._bytes_left:
            self.left_out.append(path)
            if path.is_dir() and self._make_room(self.twin(path)):
                self.twin(path).mkdir()  # The command may only want to write there.
            return
        self._files_left -= len(sizes)
        self._bytes_left -= sum(sizes.values())
        for each in sizes:
            self.copy(each)

    def copy(self, path: Path) -> None:
        """Copy one file or link, or make one folder, unless its place is taken."""
        twin = self.twin(path)
        if not self._make_room(twin):
            return
        if path.is_symlink():
            self._links[twin] = os.readlink(path)
        elif is_environment(path):
            self._layer_over(path)
        elif path.is_dir():
            twin.mkdir()
        elif os.access(path, os.R_OK):
            copy_file(path, twin)

    def _make_room(self, twin: Path) -> bool:
        """Make the folders above a free place. Return False if a file or a link is in the way."""
        if os.path.lexists(twin) or real(twin.parent) != twin.parent:
            return False
        if not self._links.keys().isdisjoint((twin, *twin.parents)):
            return False
        with suppress(FileExistsError, NotADirectoryError):
            twin.parent.mkdir(parents=True, exist_ok=True)
        return twin.parent.is_dir()

    def _layer_over(self, environment: Path) -> None:
        """Make an empty virtual environment that imports from the user's, for installers to use."""
        self.environments.append(environment)
        if not (environment / "pyvenv.cfg").exists():  # conda's cannot be layered.
            self.left_out.append(environment)
            return
        twin = self.twin(environment)
        self.copy(environment / "pyvenv.cfg")
        for pattern in ("lib/*/site-packages", "Lib/site-packages"):
            for packages in environment.glob(pattern):
                self.twin(packages).mkdir(parents=True, exist_ok=True)
                line = f"import site; site.addsitedir({str(packages)!a})\n"
                (self.twin(packages) / "graphsnap.pth").write_text(line)
        for program in (*environment.glob("bin/*"), *environment.glob("Scripts/*")):
            new = self.twin(program)
            new.parent.mkdir(exist_ok=True)
            if program.is_symlink() or not program.is_file():
                link(new, real(program))
                continue
            copy_file(program, new)
            if sys.platform != "win32" and program.stat().st_size < _LARGEST_SCRIPT:
                text = program.read_bytes()  # A script names its environment's Python.
                if b"\0" not in text:
                    new.write_bytes(text.replace(bytes(environment), bytes(twin)))


def is_environment(folder: Path) -> bool:
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _links_below(folder: Path, skipped: Set[Path]) -> Iterator[Path]:
    for entry in os.scandir(folder):
        if (path := Path(entry.path)) in skipped:
            continue
        if entry.is_symlink():
            yield path
        elif entry.is_dir():
            yield from _links_below(path, skipped)
