"""Asks git about a repository, without touching its work tree or its index."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..errors import GraphsnapError
from .files import read_bytes, shown

LINK, SUBMODULE = "120000", "160000"
ATTRIBUTES = ".gitattributes"
#: A shallow clone is single-branch by default, so a plain `git fetch` brings no other branch.
_BRANCHES = 'origin "+refs/heads/*:refs/remotes/origin/*"'
_DEEPEN = (
    f"Fetch the history with `git fetch --unshallow {_BRANCHES}`, and name a branch as "
    "origin/BRANCH. On GitHub Actions give actions/checkout `fetch-depth: 0`, and on GitLab set "
    "`GIT_DEPTH: 0`."
)
NO_ROOM = "Free some space in the temporary folder, or name another in TMPDIR."
#: What to do about a failed checkout, by what git says of it.
_REMEDIES = {
    "No space|too large|size limit|quota|unable to write": NO_ROOM,
    "filter": f"Install the filters that {ATTRIBUTES} names.",
    "promisor|unable to read|bad object": "This clone lacks objects. Check that `git fetch` works.",
}
#: Git exports these to hooks. They hold for one repository, and often for one folder only.
_INHERITED = (
    "GIT_DIR GIT_WORK_TREE GIT_IMPLICIT_WORK_TREE GIT_COMMON_DIR GIT_INDEX_FILE GIT_PREFIX "
    "GIT_LITERAL_PATHSPECS GIT_GLOB_PATHSPECS GIT_NOGLOB_PATHSPECS GIT_ICASE_PATHSPECS"
).split()
#: A scratch index is one plain file that nothing watches.
_SCRATCH = (
    "core.sparseCheckout=false core.splitIndex=false core.fsmonitor=false "
    f"core.hooksPath={os.devnull}"
).split()

Done = subprocess.CompletedProcess[bytes]


class GitError(GraphsnapError):
    """Git cannot answer."""


@dataclass(frozen=True, slots=True)
class TreeEntry:
    """A row of a commit's tree or of the index."""

    mode: str
    id: str
    #: Whether a sparse checkout may leave it off the disk.
    sparse: bool = False


@dataclass(frozen=True, slots=True)
class Commit:
    id: str
    parent: str | None
    subject: str


def without_git_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _INHERITED}


def _git(folder: Path, words: Iterable[str], stdin: bytes = b"", **variables: str) -> Done:
    kept = without_git_variables()
    try:
        return subprocess.run(
            ["git", *words], cwd=folder, input=stdin, capture_output=True, env=kept | variables
        )
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}. Put git on PATH.") from None


def _failure(command: str, folder: Path, done: Done) -> str:
    said = " ".join(done.stderr.decode(errors="replace").split()).rstrip(".")
    if done.returncode < 0:
        said = signal.strsignal(-done.returncode) or said
    return f"`git {command}` failed in {shown(folder)}: {said}."


def _line(output: bytes) -> str:
    return os.fsdecode(output).rstrip("\r\n")


def _rows(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def repository_of(folder: Path) -> Repository:
    """Find the repository that holds a folder.

    With GIT_DIR alone, as in a hook, git takes any folder for the top of the work tree. So the
    variables come first only where they also say where the work tree is.
    """
    named = {name: os.environ[name] for name in ("GIT_DIR", "GIT_WORK_TREE") if name in os.environ}
    located = named.get("GIT_WORK_TREE", ".") != "."
    for variables in (named, {}) if located else ({}, named):
        done = _git(
            folder, ("rev-parse", "--absolute-git-dir", "--show-toplevel"), b"", **variables
        )
        if not done.returncode:
            store, _, top = _line(done.stdout).partition("\n")
            return Repository(Path(top).resolve(), Path(store))
    raise GitError(
        f"{_failure('rev-parse', folder, done)} --base needs a git work tree; without one, use "
        "`graphsnap diff OLD NEW`."
    )


@dataclass(frozen=True)
class Repository:
    #: The top of the work tree. That of a submodule need not exist.
    top: Path
    git_dir: Path

    def _run(self, *words: str, stdin: bytes = b"", **variables: str) -> Done:
        folder = self.top if self.top.is_dir() else self.git_dir
        places = {"GIT_DIR": str(self.git_dir), "GIT_WORK_TREE": str(folder)}
        return _git(folder, words, stdin, **places | variables)

    def _output(self, *words: str, **variables: str) -> bytes:
        done = self._run(*words, stdin=b"", **variables)
        if done.returncode:
            raise GitError(_failure(words[0], self.top, done))
        return done.stdout

    def _own_path(self, name: str) -> Path:
        return self.top / _line(self._output("rev-parse", "--git-path", name))

    def exclude_file(self) -> Path:
        """Return the clone's own list of ignored files, which is never committed."""
        return self._own_path("info/exclude")

    def commit(self, revision: str) -> str | None:
        words = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
        return _line(self._run(*words).stdout) or None

    def _is_shallow(self) -> bool:
        return _line(self._output("rev-parse", "--is-shallow-repository")) == "true"

    def merge_base(self, revision: str) -> str:
        """Return the commit where HEAD and `revision` parted."""
        shallow, commit = self._is_shallow(), self.commit(revision)
        if commit is None:
            remedy = f"Check the name, or run `git fetch {_BRANCHES}` and write origin/BRANCH."
            if shallow:
                remedy = f"This clone is shallow. {_DEEPEN}"
            raise GitError(f"git does not know the revision {revision!r}. {remedy}")
        head = self.commit("HEAD")
        if head is None:
            raise GitError("the current branch has no commit yet. Commit first.")
        base = _line(self._run("merge-base", commit, head).stdout)
        if shallow and (not base or self._cut_short(commit, head, base)):
            raise GitError(
                f"this clone is too shallow to find where HEAD and {revision} parted. {_DEEPEN}"
            )
        if not base:
            raise GitError(
                f"HEAD and {revision} have no commit in common. Name the branch that this one is "
                "from."
            )
        return base

    def _cut_short(self, commit: str, head: str, base: str) -> bool:
        """Whether a later common ancestor than `base` could lie in the history that is missing."""
        if base in (commit, head):
            return False
        return bool(self._output("rev-list", "--max-parents=0", commit, head, f"^{base}", "--"))

    def tree(self, commit: str) -> Iterator[tuple[str, TreeEntry]]:
        for row in _rows(self._output("ls-tree", "-r", "-z", "--full-tree", commit)):
            about, _, name = row.partition("\t")
            mode, _, blob = about.split()
            yield name, TreeEntry(mode, blob)

    def index(self) -> Iterator[tuple[str, TreeEntry]]:
        for row in _rows(self._output("ls-files", "-z", "--stage", "-t")):
            about, _, name = row.partition("\t")
            status, mode, blob, _ = about.split()
            yield name, TreeEntry(mode, blob, sparse=status == "S")

    def untracked(self, *patterns: str) -> list[str]:
        """Return the files that git would add."""
        return _rows(self._output("ls-files", "-z", "-o", "--exclude-standard", "--", *patterns))

    def beside_the_index(self) -> list[tuple[str, bool]]:
        """Return the files and whole folders that git does not hold, and if it ignores each."""
        words = ("status", "-z", "--ignored=matching", "--untracked-files=normal", "--no-renames")
        rows = _rows(self._output("--no-optional-locks", *words, "--ignore-submodules"))
        return [(row[3:], row[0] == "!") for row in rows if row.startswith(("!! ", "?? "))]

    def history(self, span: str) -> list[Commit]:
        """Return the commits of a range along its first parents, the oldest first."""
        words = ("rev-list", "--reverse", "--first-parent", "--format=%H%x00%P%x00%s")
        done = self._run(*words, "--end-of-options", span, "--")
        lines = done.stdout.decode(errors="replace").split("\n")
        rows = (line.split("\0") for line in lines if "\0" in line)
        commits = [
            Commit(name, above.partition(" ")[0] or None, text) for name, above, text in rows
        ]
        cut_short = ".." in span and commits and not commits[0].parent
        if (done.returncode or cut_short) and self._is_shallow():
            raise GitError(f"this clone is too shallow to hold the range {span!r}. {_DEEPEN}")
        if done.returncode:
            raise GitError(f"git does not know the range {span!r}. Write it as in `main~20..main`.")
        return commits

    def changed(self, old: str, new: str) -> list[tuple[str, bool]]:
        """Return the paths that differ in two commits, and whether each came or went."""
        rows = _rows(self._output("diff-tree", "-r", "-z", "--no-renames", old, new, "--"))
        return [(name, not about.endswith("M")) for about, name in zip(rows[::2], rows[1::2])]

    def lend(self, commit: str, place: Path) -> None:
        """Make a repository that borrows these objects and refs, for programs that ask git.

        Unlike a linked work tree, it leaves no trace here.
        """
        place.mkdir(parents=True, exist_ok=True)
        other, head = Repository(place, place / ".git"), self.commit(commit)
        form = _line(self._output("rev-parse", "--show-object-format"))
        # The refs are written as files below, whatever format the user's settings ask for.
        init = ("init", "--quiet", "--template=", f"--object-format={form}")
        other._output(*init, GIT_DEFAULT_REF_FORMAT="files")
        objects = os.fsencode(self._own_path("objects"))
        (other.git_dir / "objects/info/alternates").write_bytes(objects + b"\n")
        refs = self._output("for-each-ref", "--format=%(objectname) %(refname)")
        (other.git_dir / "packed-refs").write_bytes(refs)
        if shallow := read_bytes(self._own_path("shallow")):
            (other.git_dir / "shallow").write_bytes(shallow)
        if head:
            (other.git_dir / "HEAD").write_text(f"{head}\n")
            self._output("ls-tree", "-r", "-d", head)  # A treeless clone fetches the trees now.
            other._scratch(other.git_dir / "index", [], "read-tree", head)

    def write_out(self, commit: str, place: Path) -> None:
        """Write a commit's files into a folder, through filters such as Git LFS."""
        place.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix="graphsnap-") as temporary:
            index, there = Path(temporary, "index"), Repository(place, self.git_dir)
            there._scratch(index, [], "read-tree", "--no-recurse-submodules", commit)
            self._fetch_missing(index)
            there._scratch(index, [], "checkout-index", "--all", links=os.name != "nt")

    def _fetch_missing(self, index: Path) -> None:
        """In a partial clone, fetch an index's files at once. A diff does, and a checkout not."""
        if self._run("config", "--get-regexp", r"\.promisor$|^extensions\.partialclone$").stdout:
            nothing = _line(self._output("hash-object", "-t", "tree", "--stdin"))
            self._scratch(index, [], "diff-index", "--cached", "--shortstat", nothing)

    def submodule(self, path: str, commit: str = "HEAD") -> Repository | None:
        """Return the submodule at `path`: checked out, or else as git keeps it for `commit`."""
        top = self.top / path
        if (top / ".git").exists():
            return Repository(top, top / ".git")  # Git follows it if it is a file.
        words = ("config", "-z", "--blob", f"{commit}:.gitmodules", "--get-regexp", r"\.path$")
        for row in _rows(self._run(*words).stdout):
            key, _, value = row.partition("\n")
            name = key.removeprefix("submodule.").removesuffix(".path")
            if value == path and (kept := self._own_path(f"modules/{name}")).is_dir():
                return Repository(top, kept)
        return None

    def read(self, tree: Mapping[str, TreeEntry], names: Iterable[str]) -> dict[str, bytes]:
        """Return files as a checkout would write them: through filters such as Git LFS.

        `tree` has these names and the attribute files. `git cat-file --batch --filters` will not
        do: it announces each file's size before the filter, and knows only today's attributes.
        """
        names = sorted(names)
        if not names:
            return {}
        above = {(at / ATTRIBUTES).as_posix() for name in names for at in Path(name).parents}
        attributes = sorted(above & tree.keys())
        with TemporaryDirectory(prefix="graphsnap-") as temporary:
            index, out = Path(temporary, "index"), Path(temporary, "tree")
            out.mkdir()
            rows = [f"{tree[n].mode} {tree[n].id}\t{n}" for n in (*attributes, *names)]
            self._scratch(index, rows, "update-index", "-z", "--index-info")
            self._fetch_missing(index)
            check_out = ("checkout-index", "-z", f"--prefix={out.as_posix()}/", "--stdin")
            self._scratch(index, attributes, *check_out)
            # A filter may need the real work tree, but git reads the attributes there first.
            same = all(read_bytes(self.top / name) == read_bytes(out / name) for name in above)
            (self if same else Repository(out, self.git_dir))._scratch(index, names, *check_out)
            return {name: read_bytes(out / name) or b"" for name in names}

    def _scratch(self, index: Path, rows: list[str], *words: str, links: bool = False) -> None:
        """Run a command on an index of our own. Without `links`, a link comes out as its text."""
        settings = [w for setting in (*_SCRATCH, f"core.symlinks={links}") for w in ("-c", setting)]
        stdin = b"".join(os.fsencode(row) + b"\0" for row in rows)
        done = self._run(*settings, *words, stdin=stdin, GIT_INDEX_FILE=str(index), LANGUAGE="en")
        if done.returncode:
            failure = _failure(words[0], self.top, done)
            remedies = (text for said, text in _REMEDIES.items() if re.search(said, failure))
            raise GitError(f"{failure} {next(remedies, '')}".rstrip())
