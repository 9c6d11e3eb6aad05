"""Keeps a command from changing the user's files, whatever code does the writing.

The best that the machine offers is used:

1. A private mount namespace in which the files are read-only. Nothing gets through.
2. Landlock, which stops deleting, replacing and truncating. It can only allow whole folders, so to
   stop all writes it would have to forbid new files in every folder above the project too.
3. Nothing, where neither is available.

After the second and the third, the files are looked at for changes.
"""

from __future__ import annotations

import ctypes
import os
import struct
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from .mirror import CACHES, is_environment

# From linux/sched.h, mount.h and landlock.h. The system calls have one number on all processors.
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND_ALL, _SLAVE_ALL, _RECURSIVE, _READ_ONLY = 0x5000, 0x84000, 0x8000, 1
_MOUNT_SETATTR, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 442, 444, 445, 446
_REMOVE, _REPARENT, _TRUNCATE, _NO_NEW_PRIVILEGES = 0x30, 0x2000, 0x4000, 38
#: So many files are looked at for changes, those nearest to the top first.
_MOST_WATCHED = 200_000


@dataclass
class Confinement:
    guarded: Sequence[Path]
    #: What may be written although it lies inside a guarded folder.
    writable: Sequence[Path]
    _before: dict[str, tuple[int, int]] | None = field(default=None, init=False)

    def start(self, popen: Callable[..., subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
        if sys.platform == "linux":
            with suppress(subprocess.SubprocessError):
                return popen(preexec_fn=self._mount_read_only)
        self._before = self._stamps()
        if sys.platform == "linux":
            with suppress(subprocess.SubprocessError):
                return popen(preexec_fn=self._forbid_destroying)
        return popen()

    def changed(self) -> list[Path]:
        """Return the guarded files that were written, made or removed since the start."""
        if self._before is None:
            return []
        return sorted({Path(name) for name, _ in self._before.items() ^ self._stamps().items()})

    def _mount_read_only(self) -> None:
        """In the child: enter a mount namespace, and there mount each guarded path read-only."""
        user, group = os.geteuid(), os.getegid()
        _call("unshare", _NEW_MOUNTS | (_NEW_USERS if user else 0))
        if user:
            own = {"setgroups": "deny", "uid_map": f"{user} {user} 1"}
            for name, text in (own | {"gid_map": f"{group} {group} 1"}).items():
                Path("/proc/self", name).write_text(text)
        _call("mount", None, b"/", None, _SLAVE_ALL, None)  # Our mounts reach no other process.
        inside = [path for path in self.writable if any(map(path.is_relative_to, self.guarded))]
        for path in sorted({*self.guarded, *inside}):
            flags = (0, _READ_ONLY) if any(map(path.is_relative_to, inside)) else (_READ_ONLY, 0)
            _call("mount", bytes(path), bytes(path), None, _BIND_ALL, None)
            change = struct.pack("4Q", *flags, 0, 0)
            _call("syscall", _MOUNT_SETATTR, -1, bytes(path), _RECURSIVE, change, len(change))
        os.chdir(os.getcwd())  # Or the current folder would stay on the old mount.

    def _forbid_destroying(self) -> None:
        """In the child: allow removing, renaming and truncating only outside the guarded folders.

        Landlock needs a rule for each such place: for `/a/b`, all else in `/a` and in `/`.
        """
        rights = _REMOVE | _REPARENT | _TRUNCATE
        rules = _call("syscall", _CREATE_RULESET, struct.pack("Q", rights), 8, 0)
        above = {folder for path in self.guarded for folder in path.parents}
        beside = {each for at in above if os.access(at, os.R_OK) for each in at.iterdir()} - above
        free = (path for path in beside if not any(map(path.is_relative_to, self.guarded)))
        for path in (*free, *self.writable):
            with suppress(OSError):  # A link, or a file that has gone.
                file = os.open(path, os.O_PATH | os.O_NOFOLLOW)
                try:
                    rule = struct.pack("=Qi", rights if path.is_dir() else _TRUNCATE, file)
                    _call("syscall", _ADD_RULE, rules, 1, rule, 0)
                finally:
                    os.close(file)
        _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, rules, 0)

    def _stamps(self) -> dict[str, tuple[int, int]]:
        return dict(islice(self._files(), _MOST_WATCHED))

    def _files(self) -> Iterator[tuple[str, tuple[int, int]]]:
        waiting = deque(self.guarded)
        while waiting:
            path = waiting.popleft()
            if path.name in (".git", *CACHES) or path in self.writable:
                continue
            with suppress(OSError):
                if path.is_symlink() or not path.is_dir():
                    status = path.lstat()
                    yield str(path), (status.st_size, status.st_mtime_ns)
                elif not is_environment(path):
                    waiting += sorted(path.iterdir())


def _call(name: str, *arguments: int | bytes | None) -> int:
    """Call a function of the C library, and raise if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), name)
    return result
