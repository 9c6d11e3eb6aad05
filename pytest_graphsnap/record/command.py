"""Starts a command so that its Python processes record, and collects what they report."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import psutil

from ..errors import GraphsnapError
from . import journal
from .journal import Entry, Orders, What

_BOOT = Path(__file__).with_name("boot")
#: Seconds that an interrupted command has to clean up; bytes of its output that an error shows.
_GRACE, _SHOWN = 3, 4_000


class CommandError(GraphsnapError):
    """The command failed, or there is nothing to store."""

    def __init__(self, reason: str, advice: str, output: str = "") -> None:
        super().__init__(reason, advice, output)
        self.reason, self.advice, self.output = reason, advice, output

    def __str__(self) -> str:
        printed = f"\nIt printed:\n{self.output}" if self.output else ""
        return f"{self.reason}. {self.advice}{printed}"

    def last_words(self) -> str:
        return "".join(f": {line}" for line in self.output.splitlines()[-1:])


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    max_calls: int | None = None

    def __str__(self) -> str:
        return f"`{shlex.join(self.words)}`"

    def run(
        self,
        folder: Path,
        environment: Mapping[str, str],
        *,
        quiet: bool = False,
        seed: int | None = None,
    ) -> list[Entry]:
        """With `quiet`, it reads nothing, and its output is shown only with an error."""
        with TemporaryDirectory(prefix="graphsnap-") as journals, TemporaryFile() as log:
            path = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
            orders = Orders(journals, str(folder), self.max_calls, seed)
            variables = {**environment, "PYTHONPATH": path, journal.VARIABLE: orders.text()}
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} if quiet else {}
            code = self._wait(cwd=folder, env=variables, **streams)
            log.seek(max(0, log.seek(0, os.SEEK_END) - _SHOWN))
            output = log.read().decode(errors="replace").strip()
            entries = list(journal.read(Path(journals)))
        # When one rank is ended, the others fail in their next collective.
        if code and not any(e.what is What.ENDED and e.rank is not None for e in entries):
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            raise CommandError(f"{self} {how}", "Make it run to its end first.", output)
        if not any(entry.what is What.SNAPSHOT for entry in entries):
            raise self._nothing_in(entries, output)
        return entries

    def _wait(self, **options: Any) -> int:
        try:
            process = subprocess.Popen(self.words, **options)
        except OSError as error:
            reason = f"{self} cannot be started: {error.strerror}"
            is_a_line = " " in self.words[0] or "=" in self.words[0]
            advice = "No shell reads it, so put `sh -c` before a line in quotes."
            raise CommandError(reason, advice if is_a_line else "Check its first word.") from None
        try:
            return process.wait()
        except BaseException:
            _stop(process)
            raise

    def _nothing_in(self, entries: list[Entry], output: str) -> CommandError:
        skipped = (e for e in entries if e.what in (What.NOT_RECORDED, What.PUT_OFF))
        if reasons := [f"{name}: {why}" for name, why in {e.name: e.text for e in skipped}.items()]:
            return CommandError(f"no call of {self} could be recorded", "; ".join(reasons), output)
        advice = (
            "It must call a torch.nn.Module outside torch.compile, in a Python that keeps "
            "PYTHONPATH and is not started with -E, -I or -S."
        )
        return CommandError(f"{self} ran no model", advice, output)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """A worker that outlived us would write into the folders that we are about to remove."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        living = [parent, *parent.children(recursive=True)]
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            for each in living:
                with suppress(psutil.NoSuchProcess):
                    stop(each)
            _, living = psutil.wait_procs(living, timeout=_GRACE)
    process.wait()


@contextmanager
def cleaning_up_when_killed() -> Iterator[None]:
    """Treat SIGTERM and a closed terminal like Ctrl-C."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    handled = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in handled:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
