"""Runs one command at revisions of a repository, each in a throwaway copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..store.git import Repository
from ..store.progress import showing_progress
from .checkout import checked_out
from .command import Command, FailedError
from .file_use import FileUse
from .followed import Followed, followed
from .recorded import Recorded, collected


@dataclass(frozen=True)
class RevisionRun:
    #: None for the work tree.
    commit: str | None
    command: Command
    recorded: Recorded
    followed: Followed
    use: FileUse


class RevisionRunner:
    def __init__(
        self,
        repository: Repository,
        command: Command,
        shared: Sequence[Path],
        remark: Callable[[str], None],
    ) -> None:
        """`remark` prints a line beside the report."""
        self.repository, self._command, self._shared = repository, command, shared
        self._remark, self._told = remark, {""}

    def run(self, commit: str | None, label: str) -> RevisionRun:
        """Run with common draws, unless the command has been found to need its own.

        A test that checks numbers for its own seed does. Run earlier revisions again in that case.
        """
        self._remark(f"recording {label}")
        try:
            return self._run(commit, self._command)
        except FailedError as error:
            if not (self._command.common_draws and error.called_a_model):
                raise
        self._remark("it failed, so it runs again with its own random numbers and initial weights")
        found = self._run(commit, replace(self._command, common_draws=False))
        self._command = found.command
        return found

    def is_current(self, run: RevisionRun) -> bool:
        """Return whether a run can be compared with those that are made now."""
        return run.command == self._command

    def would_repeat(self, run: RevisionRun, commit: str) -> bool:
        """Return whether a commit changes no file that an earlier commit's run may notice."""
        assert run.commit
        changed = self.repository.changed(run.commit, commit)
        return not any(run.use.may_notice(*each, run.command.words) for each in changed)

    def _run(self, commit: str | None, command: Command) -> RevisionRun:
        copy = checked_out(self.repository, commit, self._shared)
        with showing_progress("running"), copy as checkout:
            if (left_out := checkout.left_out()) not in self._told:
                self._told.add(left_out)
                self._remark(left_out)
            entries, use = checkout.run(command)
        return RevisionRun(commit, command, collected(entries), followed(entries), use)
