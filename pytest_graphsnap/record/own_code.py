"""Makes sure that a command in a checkout ran that checkout's code, and no other copy of it."""

from __future__ import annotations

import filecmp
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence, Set
from pathlib import Path, PurePosixPath

from ..errors import GraphsnapError
from ..store.folders import real
from .journal import Entry, What

_BUILT = (".so", ".pyd")
_NATIVE = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".pxd", ".rs")
_INSTEAD = "install each revision, and use `graphsnap record` and `graphsnap diff`."


class OtherCodeError(GraphsnapError):
    """What ran may not have been the revision that was asked for."""


def check_own_code(entries: Sequence[Entry], top: Path, place: Path, tracked: Set[str]) -> None:
    """Raise if the copy at `place` used a file of the work tree at `top`, or an installed one."""

    def differs(name: str) -> bool:
        ours, theirs = top / name, place / name
        return ours.is_file() and not (theirs.is_file() and filecmp.cmp(ours, theirs, False))

    for name in sorted({entry.text for entry in entries if entry.what is What.OPENED}):
        if (name in tracked or name.endswith(".py")) and differs(name):
            raise OtherCodeError(
                f"the command opened the work tree's {name}, and not this revision's. Give it "
                "paths that are relative to the project."
            )
    _check_imports(entries, place, tracked, differs)


def _check_imports(
    entries: Sequence[Entry], place: Path, tracked: Set[str], differs: Callable[[str], bool]
) -> None:
    own = _modules_among(tracked)
    imported = {(entry.name, entry.text) for entry in entries if entry.what is What.IMPORTED}
    paths = {file: real(Path(file)) for _, file in imported}
    ran = {f: p.relative_to(place).as_posix() for f, p in paths.items() if p.is_relative_to(place)}
    others = sorted((module, file) for module, file in imported if ran.get(file) not in tracked)
    for module, file in others:
        path, inside = paths[file], ran.get(file)
        twins = [twin for twin in own.get(module, ()) if Path(twin).name == Path(file).name]
        if twins and not (set(twins) <= set(ran.values()) and _is_namesake(module, others, own)):
            raise OtherCodeError(
                f"the command imported {module} from {file}, and not from {twins[0]}. Install the "
                f"project with `pip install -e`, or {_INSTEAD}"
            )
        ours = inside or module.partition(".")[0] in own
        sources = (name for name in sorted(tracked) if name.endswith(_NATIVE))
        if ours and path.suffix in _BUILT and (changed := next(filter(differs, sources), None)):
            raise OtherCodeError(
                f"{module} is built from the work tree, whose {changed} differs from this "
                f"revision's. Build and {_INSTEAD}"
            )


def _is_namesake(module: str, others: Iterable[tuple[str, str]], own: Container[str]) -> bool:
    """Return whether a module's package shares few of its imported modules with the project.

    It is then no copy: the library `datasets`, where the project has run its own `src.datasets`.
    """
    package = module.partition(".")[0]
    shared = [name in own for name, _ in others if name.partition(".")[0] == package]
    return 2 * sum(shared) < len(shared)


def _modules_among(files: Iterable[str]) -> dict[str, list[str]]:
    """Return the Python files by each name that they could be imported under."""
    sources = {PurePosixPath(name) for name in files if name.endswith(".py")}
    found = defaultdict(list)
    for file in sorted(sources):
        for root in file.parents:
            parts = file.relative_to(root).with_suffix("").parts
            if root / "__init__.py" not in sources:
                found[".".join(parts[:-1] if parts[-1] == "__init__" else parts)].append(str(file))
    return found
