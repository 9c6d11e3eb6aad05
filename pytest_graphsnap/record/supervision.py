"""Looks at a running command for what its own processes cannot report."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations, zip_longest
from pathlib import Path

import psutil

from . import journal
from .journal import Entry, What

#: Seconds between two looks: at first, and at most.
_SOON, _RARELY = 0.2, 1.0
_UNHOOKED = "it was started with another PYTHONPATH, or with -E, -I or -S"


class Supervisor:
    def __init__(self, journals: Path, announce: bool) -> None:
        """With `announce`, ranks that do not match are told of at once, as they may never end."""
        self._announce = announce
        self._journals, self._started = journals, time.monotonic()
        self._next_look, self._size = self._started, 0
        self._seen_unhooked: Counter[int] = Counter()
        #: The programs of the processes that loaded torch without our hook.
        self._unfollowed: dict[int, str] = {}
        #: A sentence on ranks whose collectives do not match.
        self.mismatch = ""

    def lost(self) -> list[Entry]:
        """Return an entry for each process that used torch, and was not followed."""
        found = [Entry(What.LOST, name, _UNHOOKED) for name in self._unfollowed.values()]
        if any(self._journals.glob("*.failed")):
            found.append(Entry(What.LOST, "a process", "the recorder could not be loaded into it"))
        return found

    def look(self, pid: int) -> bool:
        """Look at a command's processes, if it is time. Return whether its ranks would hang."""
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + min(_RARELY, max(_SOON, (now - self._started) / 20))
            with suppress(psutil.Error):
                parent = psutil.Process(pid)
                for each in (parent, *parent.children(recursive=True)):
                    self._check_followed(each)
            self.check_ranks()
        return bool(self.mismatch)

    def check_ranks(self) -> None:
        size = sum(file.stat().st_size for file in self._journals.glob(f"*{journal.RANKS}"))
        if size != self._size and not self.mismatch:
            self._size = size
            self.mismatch = unmatched_collectives(journal.read(self._journals, journal.RANKS))
            if self.mismatch and self._announce:
                print(f"graphsnap: {self.mismatch}", file=sys.stderr)

    def _check_followed(self, process: psutil.Process) -> None:
        if process.pid in self._unfollowed or journal.has_started(self._journals, process.pid):
            return
        with suppress(psutil.Error):
            if hasattr(process, "memory_maps"):
                has_torch = any("torch_python" in each.path for each in process.memory_maps())
            else:  # macOS does not tell.
                has_torch = process.name().lower().startswith("python")
            # Just after a fork, a child has its parent's libraries and has not reported yet.
            self._seen_unhooked[process.pid] += has_torch
            if self._seen_unhooked[process.pid] > 1:
                scripts = (word for word in process.cmdline() if word.endswith(".py"))
                self._unfollowed[process.pid] = os.path.basename(next(scripts, process.name()))


def unmatched_collectives(entries: Iterable[Entry]) -> str:
    """Return a sentence on the first collective in which two ranks of a group differ, if any."""
    groups: dict[str, dict[int, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        groups[entry.process][entry.rank or 0].append(entry)
    for ranks in groups.values():
        for a, b in combinations(sorted(ranks), 2):
            for number, (ours, theirs) in enumerate(zip_longest(ranks[a], ranks[b]), 1):
                if ours and theirs and ours.name != theirs.name:
                    calls = (_called(each) for each in (ours, theirs))
                    return f"collective {number} does not match: {', and '.join(calls)}"
    return ""


def _called(entry: Entry) -> str:
    if entry.what is What.ENDED:
        return f"rank {entry.rank} has ended" + (f" after {entry.text}" if entry.text else "")
    return f"rank {entry.rank} calls {entry.name} at {entry.text}"
