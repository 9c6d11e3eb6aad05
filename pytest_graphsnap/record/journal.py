"""What the command's processes are told, and what each of them reports back."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path

#: Holds the `Orders`. boot/sitecustomize.py looks for it too.
VARIABLE = "GRAPHSNAP_RECORDING"
#: A file that is removed when an entry is lost, which works on a full disk too.
_WHOLE = "whole"
#: Collectives have journals of their own, which are read while the command runs.
_ENTRIES, RANKS = ".jsonl", ".ranks"


@dataclass(frozen=True)
class Orders:
    """The options of a recording, which each process reads from its environment."""

    #: Where the journals go.
    folder: str
    #: Where the command was started. Scripts are named from there.
    start: str
    max_calls: int | None = None
    #: What the generators start from, if the program does not say.
    seed: int | None = None
    #: Whether to replace draws and initial weights by ones that all revisions have in common.
    common_draws: bool = False
    #: Whether to note the distributions of the initial weights.
    starts: bool = False

    def text(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def given() -> Orders:
        return Orders(**json.loads(os.environ[VARIABLE]))


class What(StrEnum):
    """The kind of a journal's entry."""

    SNAPSHOT = "snapshot"
    NOT_RECORDED = "not recorded"
    #: It does not count if there is a snapshot of that name after all.
    PUT_OFF = "put off"
    #: Calls of one kind had several sizes.
    RESIZED = "resized"
    #: What became of an optimizer after its step was recorded.
    LATER = "later"
    #: `--max-calls` ended the process.
    ENDED = "ended"
    #: In a checkout: a module from elsewhere, and a file of the work tree that was opened.
    IMPORTED = "imported"
    OPENED = "opened"
    #: In a checkout: a file of the user's that the command tried to change.
    REFUSED = "refused"
    #: In a checkout: a piece of a `RunTrace`, and a line's number with when it first ran.
    TRACE = "trace"
    LINE = "line"
    #: Why the process could not be followed.
    LOST = "lost"
    #: One that is about to run. Its `process` is the group.
    COLLECTIVE = "collective"


@dataclass(frozen=True)
class Entry:
    what: What
    name: str = ""
    #: A snapshot's code, a reason, or a path.
    text: str = ""
    #: The script, or the test's file and the test.
    scope: tuple[str, ...] = ()
    rank: int | None = None
    seeded: bool = True
    #: Puts the processes of one scope in an order that is the same in every run.
    process: str = ""
    #: For a snapshot in a checkout: the module, operation, file and line of each node.
    lines: Sequence[tuple[str, str, str, int]] = ()


def begin(folder: str) -> None:
    Path(folder, _WHOLE).touch()


def is_whole(folder: str) -> bool:
    return Path(folder, _WHOLE).exists()


def add(folder: str, *entries: Entry, suffix: str = _ENTRIES) -> None:
    """Append to this process's journal. A failure never reaches the recorded program."""
    try:
        with open(os.path.join(folder, f"{os.getpid()}{suffix}"), "ab") as file:
            file.write("".join(json.dumps(vars(entry)) + "\n" for entry in entries).encode())
    except OSError:
        with suppress(OSError):
            Path(folder, _WHOLE).unlink()


def read(folder: Path, suffix: str = _ENTRIES) -> Iterator[Entry]:
    for file in sorted(folder.glob(f"*{suffix}"), key=lambda file: int(file.stem)):
        for line in file.read_bytes().split(b"\n")[:-1]:  # A killed process leaves half a line.
            row = json.loads(line)
            yield Entry(**row | {"what": What(row["what"]), "scope": tuple(row["scope"])})


def has_started(folder: Path, pid: int) -> bool:
    """Return whether boot/sitecustomize.py has run in a process."""
    return (folder / f"{pid}.started").exists()
