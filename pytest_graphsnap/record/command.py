"""Starts a command so that its Python processes record, and collects what they report."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from ..errors import GraphsnapError
from ..store.files import shown
from ..store.folders import real
from ..store.git import NO_ROOM
from . import journal
from .confinement import Confinement
from .journal import Entry, Orders, What
from .signals import run_to_end
from .supervision import Supervisor

_BOOT = Path(__file__).with_name("boot")
#: How many characters of the command's output an error shows.
_SHOWN = 4_000
_SHORTEST_SECRET, _MOST_JOINED_OPTIONS, _MOST_NAMED = 4, 4, 10
_STAY_INSIDE = "Give it a path that is relative to the project, or allow that with --share PATH."
_DENIED = re.compile("Read-only file system|Permission denied")
_REASONS = (What.NOT_RECORDED, What.PUT_OFF, What.LOST)
_SEPARATORS = re.compile(r"""[\s=:@,;&?'"]+""")


class CommandError(GraphsnapError):
    """The command failed, or there is nothing to store."""

    def __init__(self, reason: str, advice: str, output: str = "") -> None:
        super().__init__(reason, advice, output)
        self.reason, self.advice, self.output = reason, advice, output

    def __str__(self) -> str:
        printed = f"\nIt printed:\n{self.output}" if self.output else ""
        return f"{self.reason}. {self.advice}{printed}"

    def last_line(self) -> str:
        """Return ": " and the last line that the command printed, or "" if there is none."""
        return "".join(f": {line}" for line in self.output.splitlines()[-1:])


class FailedError(CommandError):
    """The command ended with another exit code than 0."""

    called_a_model = False


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    max_calls: int | None = None
    #: For a run in a checkout: as in `Orders`.
    common_draws: bool = False
    starts: bool = False

    def __str__(self) -> str:
        """Name the program and its script. Any other argument may be a secret."""
        program = "..." if "=" in self.words[0] else os.path.basename(self.words[0].split(" ")[0])
        script = [os.path.basename(w) for w in self.words[1:2] if re.fullmatch(r"[^=]+\.py", w)]
        more = ["..."] if self.words[1 + len(script) :] else []
        return f"`{' '.join([program, *script, *more])}`"

    def run(
        self,
        folder: Path,
        environment: Mapping[str, str],
        confinement: Confinement | None = None,
        seed: int | None = None,
    ) -> list[Entry]:
        """Return what the command's processes report. Only errors show a confined one's output."""
        quiet = confinement is not None
        with TemporaryDirectory(prefix="graphsnap-") as journals, TemporaryFile() as log:
            path = os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")]))
            orders = Orders(
                journals, str(folder), self.max_calls, seed, self.common_draws, self.starts
            )
            variables = {**environment, "PYTHONPATH": path, journal.VARIABLE: orders.text()}
            variables["GRAPHSNAP_JOURNALS"] = journals  # For boot/, which does not import json.
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log} if quiet else {}
            journal.begin(journals)
            supervisor = Supervisor(Path(journals), announce=not quiet)
            start = partial(self._start, folder, variables, **streams)
            if confinement:
                confinement.writable = [*confinement.writable, real(Path(journals))]
                start = partial(confinement.start, start)
            code, was_interrupted = run_to_end(start, supervisor.look, throwaway=quiet)
            supervisor.check_ranks()
            log.seek(max(0, log.seek(0, os.SEEK_END) - 2 * _SHOWN))
            output = self._masked(log.read().decode(errors="replace"), folder)[-_SHOWN:].strip()
            if not journal.is_whole(journals):
                raise CommandError(f"what {self} recorded could not be written down", NO_ROOM)
            entries = [
                replace(e, text=self._masked(e.text, folder)) if e.what in _REASONS else e
                for e in journal.read(Path(journals))
            ]
            entries += supervisor.lost()
        if confinement and (changed := confinement.changed()):
            raise GraphsnapError(
                f"files outside its copy changed while {self} ran, which this machine could not "
                f"prevent: {', '.join(map(shown, changed[:_MOST_NAMED]))} ({len(changed)} in all). "
                f"If it wrote them, check them now. {_STAY_INSIDE}"
            )
        if supervisor.mismatch:
            reason = f"the ranks of {self} disagree, since {supervisor.mismatch}"
            raise CommandError(reason, "Every rank must make the same calls, in the same order.")
        self._check_ending(code, was_interrupted, entries, output)
        return entries

    def _check_ending(
        self, code: int, was_interrupted: bool, entries: list[Entry], output: str
    ) -> None:
        if refused := next((e.text for e in entries if e.what is What.REFUSED), None):
            reason = f"{self} was kept from writing to {refused}, which lies outside its copy"
            raise CommandError(reason, _STAY_INSIDE)
        if code and was_interrupted:
            advice = "An earlier recording is left as it was. To record a part, pass --max-calls N."
            raise CommandError(f"{self} was interrupted, so nothing was stored", advice)
        if code and (denied := _DENIED.search(output)):
            advice = f"The project's own files are read-only for it. {_STAY_INSIDE}"
            raise CommandError(f"{self} failed after {denied[0]!r}", advice, output)
        # When one rank is ended, the others fail in their next collective.
        if code and not any(e.what is What.ENDED and e.rank is not None for e in entries):
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            error = FailedError(f"{self} {how}", "Make it run to its end first.", output)
            error.called_a_model = any(e.what in (What.SNAPSHOT, *_REASONS) for e in entries)
            raise error
        if not any(entry.what is What.SNAPSHOT for entry in entries):
            raise self._nothing_in(entries, output)

    def _start(
        self, folder: Path, variables: Mapping[str, str], **options: Any
    ) -> subprocess.Popen[bytes]:
        """Look the program up on the command's PATH, since Windows tries our own folder first."""
        first, *rest = self.words
        folders = (str(folder / each) for each in os.get_exec_path(variables))
        program = str(folder / first) if os.path.dirname(first) else first
        found = shutil.which(program, path=os.pathsep.join(folders)) or program
        try:
            return subprocess.Popen(
                [found, *rest], cwd=folder, env=variables, close_fds=bool(options), **options
            )
        except OSError as error:
            reason = f"{self} cannot be started: {error.strerror}"
            is_a_line = " " in first or "=" in first
            advice = "No shell reads it, so put `sh -c` before a line in quotes."
            raise CommandError(reason, advice if is_a_line else "Check its first word.") from None

    def _masked(self, text: str, folder: Path) -> str:
        """Return a text with `***` for each value among the arguments, except names of files."""
        parts = {part for word in self.words[1:] for part in (word, *_SEPARATORS.split(word))}
        # In `-pSECRET` or `-vpSECRET`, the value may begin after any letter.
        joined = [part for part in parts if re.match(r"-\w", part)]
        parts |= {part[at:] for part in joined for at in range(2, _MOST_JOINED_OPTIONS + 2)}
        values = [
            re.escape(part)
            for part in sorted(parts, key=len, reverse=True)
            if len(part) >= _SHORTEST_SECRET
            and not part.startswith("--")
            and not os.path.exists(folder / part)
        ]
        return re.sub(rf"(?<!\w)({'|'.join(values)})(?!\w)", "***", text) if values else text

    def _nothing_in(self, entries: list[Entry], output: str) -> CommandError:
        skipped = (e for e in entries if e.what in _REASONS)
        if reasons := [f"{name}: {why}" for name, why in {e.name: e.text for e in skipped}.items()]:
            return CommandError(f"no call of {self} could be recorded", "; ".join(reasons), output)
        advice = (
            "It must call a torch.nn.Module, in a Python that keeps "
            "PYTHONPATH and is not started with -E, -I or -S."
        )
        return CommandError(f"{self} ran no model", advice, output)
