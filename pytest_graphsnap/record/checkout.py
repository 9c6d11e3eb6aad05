"""Throwaway copies of a project: at a commit, or as its work tree is now."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from ..store.folders import real
from ..store.git import SUBMODULE, GitError, Repository, without_git_variables
from . import redirect
from .command import Command
from .journal import Entry
from .own_code import check_own_code

#: What git ignores is copied up to this size, and linked beyond it.
MOST_FILES, MOST_BYTES = 2_000, 100 * 2**20
_PATH = re.compile(r"""(?<![^\s'"=:,;&|<>(\[])/[^\s'":,;&|<>)\]]+""")
_CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache")
#: One that no program sets itself, so that it shows whether the program has set any.
_SEED = 1_618_033


@dataclass(frozen=True)
class Checkout:
    #: The user's work tree, and its copy.
    top: Path
    place: Path
    #: What git holds, or would add; and what it ignores and was linked.
    tracked: frozenset[str]
    linked: tuple[str, ...]

    @property
    def shared(self) -> list[str]:
        """What is linked, but for environments, to which a command does not write."""
        return [name for name in self.linked if not _is_environment(self.top / name)]

    def run(self, command: Command) -> list[Entry]:
        """Run in the copy of the current folder, with the same seed for every revision."""
        folder = self.place / real(Path.cwd()).relative_to(self.top)
        folder.mkdir(parents=True, exist_ok=True)
        environment = {
            name: os.pathsep.join(map(self._twin, value.split(os.pathsep)))
            for name, value in without_git_variables().items()
        }
        environment |= {
            "PWD": str(folder),
            "PYTHONHASHSEED": environment.get("PYTHONHASHSEED", str(_SEED)),
            redirect.VARIABLE: json.dumps([str(self.top), str(self.place)]),
        }
        words = [self._led_here(word) for word in command.words]
        entries = replace(command, words=words).run(folder, environment, quiet=True, seed=_SEED)
        check_own_code(entries, self.top, self.place, self.tracked)
        return entries

    def _led_here(self, word: str) -> str:
        """A path may be a whole word, an option's value, or a part of a shell's line."""
        whole = "=".join(map(self._twin, word.split("=", 1)))
        return _PATH.sub(lambda path: self._twin(path[0]), word) if whole == word else whole

    def _twin(self, text: str) -> str:
        """Lead a path into the copy, unless it ends in what is only linked there."""
        if not os.path.isabs(text):
            return text
        path = real(Path(text).parent) / Path(text).name
        path = path if path.is_relative_to(self.top) else real(path)
        if not path.is_relative_to(self.top) or not os.path.exists(Path(text).parent):
            return text
        name = path.relative_to(self.top)
        outside = not real(path).is_relative_to(self.top) or any(
            map(name.is_relative_to, self.linked)
        )
        return text if outside else str(self.place / name)


@contextmanager
def checked_out(repository: Repository, commit: str | None) -> Iterator[Checkout]:
    """With no commit, copy the work tree, so that the command changes nothing there either."""
    with TemporaryDirectory(prefix="graphsnap-", ignore_cleanup_errors=True) as temporary:
        place = real(Path(temporary)) / (repository.top.name or "project")
        fill = _at_commit(repository, commit, place) if commit else _as_it_is(repository, place)
        tracked = frozenset(fill)
        linked = tuple(_carry_ignored(repository, place, Path(temporary)))
        yield Checkout(repository.top, place, tracked, linked)


def _at_commit(repository: Repository, commit: str, place: Path) -> Iterator[str]:
    repository.lend(commit, place)
    repository.write_out(commit, place)
    for name, entry in repository.tree(commit):
        if entry.mode != SUBMODULE:
            yield name
        elif (inner := repository.submodule(name, commit)) and inner.commit(entry.id):
            yield from (f"{name}/{file}" for file in _at_commit(inner, entry.id, place / name))
        elif (repository.top / name / ".git").exists():
            raise GitError(
                f"the submodule {name} lacks its commit {entry.id[:10]}. Run `git fetch` in it."
            )


def _as_it_is(repository: Repository, place: Path) -> Iterator[str]:
    repository.lend("HEAD", place)
    for name in {*dict(repository.index()), *repository.untracked()}:
        source, name = repository.top / name, name.rstrip("/")
        if source.is_symlink() or source.is_file():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, place / name, follow_symlinks=False)
            yield name
        elif (source / ".git").exists():
            inner = Repository(source, source / ".git")
            yield from (f"{name}/{file}" for file in _as_it_is(inner, place / name))


def _carry_ignored(repository: Repository, place: Path, temporary: Path) -> Iterator[str]:
    """Give the copy the data, weights and built files that git ignores. Yield what is linked."""
    for name in _ignored(repository):
        source, target = repository.top / name, place / name
        if source.name in _CACHES or os.path.lexists(target) or temporary.is_relative_to(source):
            continue
        if not real(target.parent).is_relative_to(place) or target.parent.is_file():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_symlink() or _is_environment(source) or not _is_small(source):
            target.symlink_to(real(source), source.is_dir())
            yield name
        elif source.is_dir():
            shutil.copytree(source, target, symlinks=True, ignore=shutil.ignore_patterns(*_CACHES))
        else:
            shutil.copy2(source, target)


def _ignored(repository: Repository) -> Iterator[str]:
    yield from (name.rstrip("/") for name in repository.ignored())
    for name, entry in repository.index():
        if entry.mode == SUBMODULE and (repository.top / name / ".git").exists():
            inner = Repository(repository.top / name, repository.top / name / ".git")
            yield from (f"{name}/{file}" for file in _ignored(inner))


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _is_small(source: Path) -> bool:
    paths = [source, *islice(source.rglob("*"), MOST_FILES)]
    plain = all(path.is_symlink() or path.is_file() or path.is_dir() for path in paths)
    return (
        plain and len(paths) <= MOST_FILES and sum(p.lstat().st_size for p in paths) <= MOST_BYTES
    )
