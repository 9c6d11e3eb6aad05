"""Throwaway copies of a project: at a commit, or as its work tree is now."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import GraphsnapError
from ..store.files import shown
from ..store.folders import real
from ..store.git import NO_ROOM, SUBMODULE, GitError, Repository, without_git_variables
from .command import Command, CommandError
from .confinement import Confinement
from .file_use import FileUse, forget_reads, use_of
from .journal import Entry
from .mirror import MOST_BYTES, MOST_FILES, Mirror, is_environment
from .own_code import check_own_code
from .redirect import VARIABLE, Places

#: An absolute path inside a word: after a separator, a URL's scheme, or an option such as `-o`.
_STARTS = r"""(?:(?<![^\s'"=:,;&|<>(\[{@])|(?<=://)|(?<=^-\w)|(?<=\s-\w))"""
_ROOT, _REST = r"[A-Za-z]:[\\/]|~/|\$HOME/|/(?!/)", r"""[^\s'":,;&|<>)\]}]*"""
#: One that no program sets itself, so that it shows whether the program has set any.
_SEED = 1_618_033


@dataclass(frozen=True)
class Checkout:
    #: The user's work tree.
    top: Path
    mirror: Mirror
    #: What git holds, or would add.
    tracked: frozenset[str]

    @property
    def place(self) -> Path:
        return self.mirror.twin(self.top)

    def left_out(self) -> str:
        """Return a sentence on what was too large to copy, or an empty one."""
        if not self.mirror.left_out:
            return ""
        return (
            f"Left out of the copy, which takes {MOST_BYTES // 2**30} GiB and {MOST_FILES:,} files "
            f"in all: {', '.join(map(shown, self.mirror.left_out))}. If the command needs one, "
            "pass --share PATH; what it writes there then stays."
        )

    def run(self, command: Command) -> tuple[list[Entry], FileUse]:
        """Run in the copy of the current folder, with the same seed for every revision."""
        folder = self.mirror.twin(real(Path.cwd()))
        folder.mkdir(parents=True, exist_ok=True)
        mirror = self.mirror
        places = Places(
            self.top, self.place, mirror.root, mirror.shared, mirror.environments, mirror.linked
        )
        inherited = without_git_variables()
        environment = {name: self._redirected(text) for name, text in inherited.items()}
        environment |= {
            "PWD": str(folder),
            "PYTHONHASHSEED": environment.get("PYTHONHASHSEED", str(_SEED)),
            "UV_NO_SYNC": "1",  # `uv run` would install the copy into the user's environment.
            VARIABLE: places.text(),
        }
        guarded = [self.top, *mirror.linked]
        temporary = mirror.root.parent
        if any(map(temporary.is_relative_to, guarded)) or self.top.is_relative_to(temporary):
            environment["TMPDIR"] = str(mirror.root)  # Its own may be read-only for the command.
        moved = replace(command, words=[self._redirected(word) for word in command.words])
        confinement = Confinement(guarded, [mirror.root, *mirror.shared])
        sees_reads = forget_reads(self.place, self.tracked)
        try:
            entries = moved.run(folder, environment, confinement, _SEED)
        except CommandError as error:
            error.advice = f"{error.advice} {self.left_out()}".rstrip()
            raise
        use = use_of(self.place, self.tracked, sees_reads)
        check_own_code(entries, self.top, self.place, self.tracked)
        return entries, use

    def _redirected(self, text: str) -> str:
        """Return an argument or a variable's value with the project's paths led into the copy."""
        # The project's own path comes first, since it may hold a space.
        top = rf"{re.escape(str(self.top))}(?![\w.+~-])"
        return re.sub(f"{_STARTS}(?:{top}|{_ROOT}){_REST}", lambda path: self._twin(path[0]), text)

    def _twin(self, text: str) -> str:
        """Lead a path into the copy if it passes through the project or what that links to."""
        path = Path(os.path.expanduser(text.replace("$HOME/", "~/")))
        start = next((at for at in (*path.parents[::-1], path) if self._holds(at)), None)
        if start is None:
            return text
        inside = Path(os.path.normpath(real(start) / path.relative_to(start)))
        twin = self.mirror.twin(inside)
        installed = any(map(inside.is_relative_to, self.mirror.environments))
        if not self._is_copied(inside):
            return text
        if installed and (not twin.exists() or "site-packages" in inside.parts):
            return text
        return str(twin) + (text[-1] if text[-1] in "/\\" else "")

    def _holds(self, path: Path) -> bool:
        return path.is_absolute() and self._is_copied(real(path))

    def _is_copied(self, path: Path) -> bool:
        linked = set(self.mirror.linked) - set(self.mirror.left_out)
        return any(map(path.is_relative_to, (self.top, *linked)))


@contextmanager
def checked_out(
    repository: Repository, commit: str | None, shared: Sequence[Path] = ()
) -> Iterator[Checkout]:
    """Copy the project at a commit, or with None as it is now, and remove the copy afterwards."""
    top = repository.top
    with TemporaryDirectory(prefix="graphsnap-", ignore_cleanup_errors=True) as temporary:
        mirror = Mirror(real(Path(temporary)), top)
        try:
            if commit:
                tracked = set(_at_commit(repository, commit, mirror.twin(top)))
            else:
                tracked = set(_as_it_is(repository, mirror))
            repositories = list(_with_submodules(repository))
            held = {each.top / name for each in repositories for name, _ in each.index()}
            for path in shared:
                mirror.share(real(path), held)
            mirror.carry(path for each in repositories for path in _beside_git(each, not commit))
        except OSError as error:
            file = shown(Path(error.filename)) if error.filename else "the project"
            raise GraphsnapError(f"cannot copy {file}: {error.strerror}. {NO_ROOM}") from None
        yield Checkout(top, mirror, frozenset(tracked))


def _at_commit(repository: Repository, commit: str, place: Path) -> Iterator[str]:
    """Write out a commit and those of its submodules. Yield the files' names."""
    repository.write_out(commit, place)
    repository.lend(commit, place)
    for name, entry in repository.tree(commit):
        if entry.mode != SUBMODULE:
            yield name
        elif (inner := repository.submodule(name, commit)) and inner.commit(entry.id):
            yield from (f"{name}/{file}" for file in _at_commit(inner, entry.id, place / name))
        elif (repository.top / name / ".git").exists():
            raise GitError(
                f"the submodule {name} lacks its commit {entry.id[:10]}. Run `git fetch` in it."
            )


def _as_it_is(repository: Repository, mirror: Mirror) -> Iterator[str]:
    """Copy the files that git holds. Yield their names, and those of the files it would add."""
    for each in _with_submodules(repository):
        each.lend("HEAD", mirror.twin(each.top))
        held = [each.top / name for name, entry in each.index() if entry.mode != SUBMODULE]
        for path in filter(os.path.lexists, held):
            mirror.copy(path)
        added = (each.top / name for name in each.untracked() if "site-packages/" not in name)
        for path in filter(os.path.lexists, (*held, *added)):
            yield path.relative_to(repository.top).as_posix()


def _with_submodules(repository: Repository) -> Iterator[Repository]:
    yield repository
    for name, entry in repository.index():
        top = repository.top / name
        if entry.mode == SUBMODULE and (top / ".git").exists():
            yield from _with_submodules(Repository(top, top / ".git"))


def _beside_git(repository: Repository, untracked: bool) -> Iterator[Path]:
    """Yield what git ignores and, if asked, what it would add. An environment counts as one."""
    for name, ignored in repository.beside_the_index():
        path = repository.top / name
        above = (repository.top / folder for folder in (Path(name), *Path(name).parents[:-1]))
        if environment := next(filter(is_environment, above), None):
            yield environment
        elif ignored or untracked:
            yield path
