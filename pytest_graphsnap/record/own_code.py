"""Makes sure that a command in a checkout ran that checkout's code, and no other copy of it."""

from __future__ import annotations

import filecmp
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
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
    for module, file in sorted(imported):
        path = real(Path(file))
        inside = path.relative_to(place).as_posix() if path.is_relative_to(place) else None
        if inside in tracked:
            continue
        if twins := [twin for twin in own.get(module, ()) if Path(twin).name == Path(file).name]:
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
