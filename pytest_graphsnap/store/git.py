"""Reads snapshots from git revisions, without touching the work tree or the index."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ..errors import GraphsnapError
from .files import SUFFIX, shown

_SYMLINK = b"120000"
_DEEPEN = (
    "Fetch the history with `git fetch --unshallow`; on GitHub Actions give actions/checkout "
    "`fetch-depth: 0`, and on GitLab set `GIT_DEPTH: 0`."
)


class GitError(GraphsnapError):
    """Git cannot answer."""


def _run(folder: Path, *words: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    try:
        return subprocess.run(["git", *words], cwd=folder, input=stdin, capture_output=True)
    except OSError as error:
        raise GitError(f"cannot run git: {error.strerror}. Put git on PATH.") from None


def _output(folder: Path, *words: str, stdin: bytes = b"") -> bytes:
    done = _run(folder, *words, stdin=stdin)
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())
        raise GitError(f"`git {words[0]}` failed in {shown(folder)}: {said}")
    return done.stdout


def _line(output: bytes) -> str:
    return os.fsdecode(output).rstrip("\r\n")


def top_level(folder: Path) -> Path:
    try:
        return Path(_line(_output(folder, "rev-parse", "--show-toplevel"))).resolve()
    except GitError as error:
        raise GitError(
            f"{str(error).rstrip('.')}. --base needs a git work tree; without one, use "
            "`graphsnap diff OLD NEW`."
        ) from None


def exclude_file(folder: Path) -> Path:
    """Return the clone's own list of ignored files, which is never committed."""
    return folder / _line(_output(folder, "rev-parse", "--git-path", "info/exclude"))


def merge_base(root: Path, revision: str) -> str:
    """Return the commit where HEAD and `revision` parted."""
    shallow = _line(_output(root, "rev-parse", "--is-shallow-repository")) == "true"
    commit = _commit(root, revision)
    if commit is None:
        remedy = "Check the name, or fetch it with `git fetch origin` and write origin/BRANCH."
        if shallow:
            remedy = f"This clone is shallow. {_DEEPEN}"
        raise GitError(f"git does not know the revision {revision!r}. {remedy}")
    head = _commit(root, "HEAD")
    if head is None:
        raise GitError("the current branch has no commit yet. Commit first.")
    base = _line(_run(root, "merge-base", commit, head).stdout)
    if shallow and (not base or _cut_short(root, commit, head, base)):
        raise GitError(
            f"this clone is too shallow to find where HEAD and {revision} parted. {_DEEPEN}"
        )
    if not base:
        raise GitError(
            f"HEAD and {revision} have no commit in common. Name the branch that this one is from."
        )
    return base


def _commit(root: Path, revision: str) -> str | None:
    words = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    return _line(_run(root, *words).stdout) or None


def _cut_short(root: Path, commit: str, head: str, base: str) -> bool:
    """Whether a later common ancestor than `base` could lie in the history that is missing."""
    if base in (commit, head):
        return False
    return bool(_output(root, "rev-list", "--max-parents=0", commit, head, f"^{base}", "--"))


def snapshots_at(root: Path, commit: str) -> dict[Path, str]:
    """Return the id of each snapshot's blob in a commit, by its path in the work tree."""
    found = {}
    for row in _output(root, "ls-tree", "-r", "-z", "--full-tree", commit).split(b"\0"):
        about, _, name = row.partition(b"\t")
        if name.endswith(SUFFIX.encode()):
            mode, kind, blob = about.split()
            if kind == b"blob":
                # For a link, cat-file is given the path, so that it follows it.
                spec = f"{commit}:{os.fsdecode(name)}" if mode == _SYMLINK else blob.decode()
                found[root / os.fsdecode(name)] = spec
    return found


def read_blobs(root: Path, blobs: Iterable[str]) -> dict[str, bytes]:
    wanted = list(dict.fromkeys(blobs))
    request = b"".join(os.fsencode(blob) + b"\n" for blob in wanted)
    output = _output(root, "cat-file", "--batch", "--follow-symlinks", stdin=request)
    found, at = {}, 0
    for blob in wanted:
        start = output.index(b"\n", at) + 1
        header = output[at:start].split()
        if len(header) != 3 or header[1] != b"blob":
            raise GitError(f"git cannot read the snapshot {blob}. Run `git fetch` and `git fsck`.")
        at = start + int(header[2]) + 1
        found[blob] = output[start : at - 1]
    return found


def snapshots_in_work_tree(root: Path) -> set[Path]:
    """Return the snapshots that git tracks or would add. A deleted one may be among them."""
    words = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", f"*{SUFFIX}")
    return {root / os.fsdecode(name) for name in _output(root, *words).split(b"\0") if name}
