"""The snapshots of a commit and of the work tree, across submodules and links."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from .file_names import FOLDER, SUFFIX, Standing, standing
from .files import read_bytes, shown
from .folders import real
from .git import ATTRIBUTES, LINK, SUBMODULE, GitError, Repository, TreeEntry

#: As many as Linux follows.
_MOST_LINKS = 40


class Revision:
    """A commit, or with none the work tree. Files are named by their place in the work tree."""

    def __init__(self, repository: Repository, commit: str | None = None) -> None:
        self._trees: dict[Repository, dict[str, TreeEntry]] = {}
        #: The files that git is asked for, with their repository and their name in it.
        self._stored: dict[Path, tuple[Repository, str]] = {}
        self._on_disk: set[Path] = set()
        self._links: set[Path] = set()
        self._sources: set[str] = set()
        self._is_work_tree = commit is None
        #: The commit of each submodule, and those submodules that this clone cannot look into.
        self.submodules: dict[Path, str] = {}
        self.unseen: set[Path] = set()
        self._add(repository, commit)

    def _add(self, repository: Repository, commit: str | None) -> None:
        tree, top = self._trees.setdefault(repository, {}), repository.top
        for name, entry in repository.tree(commit) if commit else repository.index():
            if entry.mode == SUBMODULE:
                self._add_submodule(repository, name, entry.id, commit)
            elif name.endswith(".py"):
                if commit or entry.sparse:
                    self._sources.add(str(top / name))
            elif entry.mode == LINK or name.endswith((SUFFIX, ATTRIBUTES, "pyproject.toml")):
                tree[name] = entry
                if commit or (entry.sparse and not os.path.lexists(top / name)):
                    self._stored[top / name] = repository, name
                    if entry.mode == LINK:
                        self._links.add(top / name)
                else:
                    self._on_disk.add(top / name)
        if not commit:
            added = repository.untracked(f"*{SUFFIX}", f"*{FOLDER}", f"*{FOLDER}/*")
            self._on_disk.update(top / name for name in added)

    def _add_submodule(self, parent: Repository, name: str, at: str, commit: str | None) -> None:
        path, found = parent.top / name, parent.submodule(name, commit or "HEAD")
        self.submodules[path] = at
        if found and not commit and (path / ".git").exists():
            self._add(found, None)
        elif found and found.commit(at):
            self._add(found, at)
        else:
            self.unseen.add(path)

    @cached_property
    def _targets(self) -> dict[Path, str]:
        return {link: os.fsdecode(data) for link, data in self._from_git(self._links).items()}

    def real(self, path: Path) -> Path:
        """Follow the links in a path, as they are in this revision."""
        for _ in range(_MOST_LINKS if self._links else 0):
            link = next((at for at in (*reversed(path.parents), path) if at in self._links), None)
            if link is None:
                break
            target = link.parent / self._targets[link] / path.relative_to(link)
            path = Path(os.path.normpath(target))
        return real(path) if self._is_work_tree else path

    def holds(self, path: Path) -> bool:
        """Whether git knows what a name leads to."""
        place = self.real(path)
        return place in self._stored or place in self._on_disk

    def standing(self, path: Path) -> Standing:
        return standing(path, self._has_source)

    def _has_source(self, file: Path) -> bool:
        return str(file) in self._sources or (self._is_work_tree and os.path.isfile(file))

    def snapshots(self) -> set[Path]:
        """Return the snapshots' names. In a linked folder, those that tests know them by."""
        files = {path for path in (*self._stored, *self._on_disk) if path.name.endswith(SUFFIX)}
        folders = defaultdict(list)
        for file in files:
            folders[file.parent].append(file.name)
        found: set[Path] = set()
        # Each real folder's names: its own, and those through links. The best placed ones count.
        names = {folder: [folder] for folder in folders}
        for name in self._linked_folders(folders):
            place = self.real(name)
            if place not in folders and self._is_work_tree:
                found.update(name.glob(f"*{SUFFIX}"))
            names.get(place, []).append(name)
        for folder, held in folders.items():
            standings = {name: self.standing(name / held[0]) for name in names[folder]}
            best = max(standings.values())
            chosen = [name for name in standings if standings[name] == best]
            found.update(name / file for name in chosen for file in held)
        return found

    def _linked_folders(self, known: Iterable[Path]) -> Iterator[Path]:
        """Yield the folders of test modules that are reached through a link."""
        inside = defaultdict(set)
        for folder in (*known, *self._links):
            inside[folder.parent].add(folder.name)
        for link in sorted(self._links | set(filter(os.path.islink, self._on_disk))):
            if link.parent.name == FOLDER:
                yield link
            elif link.name == FOLDER:
                on_disk = os.listdir(link) if self._is_work_tree and link.is_dir() else ()
                yield from (link / name for name in sorted({*inside[self.real(link)], *on_disk}))

    def is_linked(self, path: Path) -> bool:
        return self.real(path) != path

    def left_off_disk(self) -> dict[Path, bytes]:
        """Return the settings files that a sparse checkout does not write."""
        return self.read(path for path in self._stored if path.name == "pyproject.toml")

    def read(self, paths: Iterable[Path]) -> dict[Path, bytes]:
        """Return the bytes of those that exist."""
        places = {path: self.real(path) for path in paths}
        stored = self._from_git(self._stored.keys() & places.values())
        found = {}
        for path, place in places.items():
            data = stored.get(place)
            if data is None and self._is_work_tree:
                data = read_bytes(path)
            if data is not None:
                found[path] = data
        return found

    def _from_git(self, paths: Iterable[Path]) -> dict[Path, bytes]:
        wanted = defaultdict(list)
        for path in paths:
            repository, name = self._stored[path]
            wanted[repository].append(name)
        return {
            repository.top / name: data
            for repository, names in wanted.items()
            for name, data in repository.read(self._trees[repository], names).items()
        }


def require_submodules(base: Revision, now: Revision, tops: set[Path]) -> set[Path]:
    """Return the submodules to leave out: unchanged ones that this clone cannot look into."""
    unchanged = {p for p in now.unseen if base.submodules.get(p) == now.submodules[p]}
    for path in sorted((base.unseen | now.unseen) - unchanged):
        wanted = any(path.is_relative_to(top) or top.is_relative_to(path) for top in tops)
        before, after = base.submodules.get(path), now.submodules.get(path)
        if wanted and before:
            raise GitError(
                f"the submodule {shown(path)} has changed, but this clone lacks its commit "
                f"{(before if path in base.unseen else after or '')[:10]}, so its snapshots cannot "
                "be compared. Run `git submodule update --init --recursive` and fetch its history, "
                "or name the folders to compare after `--base REV`."
            )
    return unchanged
