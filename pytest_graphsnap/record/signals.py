"""Waits for a command, which gets each signal once, as it would without us."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import psutil

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP")
_PASSED_ON = (*_ENDING, "SIGUSR1", "SIGUSR2", "SIGALRM")
#: Seconds: between two looks at the command, and that a throwaway run has to end by itself.
_POLL, _GRACE = 0.2, 30
_POLLS_PER_LISTING = 5


def run_to_end(
    start: Callable[[], subprocess.Popen[bytes]], hangs: Callable[[int], bool], throwaway: bool
) -> tuple[int, bool]:
    """Start a process. Return its exit code, and whether we were told to end meanwhile.

    `hangs(pid)` is asked again and again whether the process is deadlocked.

    A `throwaway` run is of no use once it is interrupted. It is killed with its children at a
    second signal or after a while, and KeyboardInterrupt is raised. It is killed if it hangs too.
    """
    received: list[int] = []
    ending, was_interrupted = set(_numbers(_ENDING)), False
    with _handled(_PASSED_ON, lambda number, _: received.append(number)), _Bystander() as bystander:
        process, known, polls = start(), set[psutil.Process](), count()
        while not _ends_soon(process) or received:
            # A child that outlives its parent cannot be found later.
            if throwaway and (received or next(polls) % _POLLS_PER_LISTING == 0):
                known = {each for each in known if each.is_running()} | _process_tree(process)
            if not received:
                if hangs(process.pid) and throwaway:
                    _kill(known | _process_tree(process))
                    return process.wait(), was_interrupted
                continue
            for_the_group = bystander.was_signalled()
            numbers, received[:] = received[:], []
            if not for_the_group:
                for number in numbers:
                    process.send_signal(number)
            was_interrupted |= not ending.isdisjoint(numbers)
            if throwaway and was_interrupted:
                deadline = time.monotonic() + _GRACE
                while not (_ends_soon(process) or received or time.monotonic() > deadline):
                    pass
                _kill(known | _process_tree(process))
                process.wait()
                raise KeyboardInterrupt
    return process.returncode, was_interrupted


class _Bystander:
    """An idle process in our process group, which tells whom a signal was sent to.

    Ctrl-C goes to the whole group, and a second copy would interrupt the command while it saves.
    `kill PID` reaches only us, and must be passed on. The signal itself does not say which it is.
    """

    def __enter__(self) -> _Bystander:
        if os.name != "nt":
            self._process = subprocess.Popen(["/bin/sh", "-c", "read _"], stdin=subprocess.PIPE)
        return self

    def __exit__(self, *error: object) -> None:
        if os.name != "nt":
            self._process.communicate()

    def was_signalled(self) -> bool:
        if os.name == "nt":  # A console's events go to all its processes.
            return True
        if ended := _ends_soon(self._process):
            self.__exit__()
            self.__enter__()
        return ended


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    """Wait for a moment, and return whether the process has ended."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(_POLL)
    return process.returncode is not None


def _process_tree(process: subprocess.Popen[bytes]) -> set[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            parent = psutil.Process(process.pid)
            return {parent, *parent.children(recursive=True)}
    return set()


def _kill(processes: set[psutil.Process]) -> None:
    """Kill processes and wait for them, so that none writes into a folder that we remove."""
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(processes, timeout=_POLL)


def _numbers(names: tuple[str, ...]) -> list[int]:
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


@contextmanager
def _handled(names: tuple[str, ...], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle these signals. One that is ignored, as under `nohup`, stays so for the command too."""
    numbers = [each for each in _numbers(names) if signal.getsignal(each) is not signal.SIG_IGN]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


@contextmanager
def cleaning_up_when_killed() -> Iterator[None]:
    """Treat SIGTERM and a closed terminal like Ctrl-C, and let no second one stop the clean-up."""

    def interrupt(number: int, frame: Any) -> None:
        if not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    with _handled(_ENDING, interrupt):
        yield
