"""The end of a run: obsolete snapshots, the summary, and colour for the reports."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .ledger import Ledger

_HEADINGS = {"accepted": "accepted", "notes": "passed with notes", "blind": "not covered"}


class Summary:
    def __init__(self, config: pytest.Config, ledger: Ledger) -> None:
        self._config, self._ledger = config, ledger
        self._obsolete: list[str] = []

    def _flag(self, name: str) -> bool:
        return bool(getattr(self._config.option, name, False))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._ledger.publish() or self._flag("disable_unused_snapshots"):
            return
        found = self._ledger.obsolete(session)
        updating = self._flag("update_snapshots")
        if updating and self._ledger.news:
            from ..store.obsolete import sweep

            for folder in {news["test"][0] for news in self._ledger.news.values()}:
                sweep(Path(folder))
        if not found:
            return
        self._obsolete = [self._handle(file, updating) for file in found]
        if not updating:
            self._obsolete.append("remove with: pytest --snapshot-update")
            if not self._flag("warn_unused_snapshots") and session.exitstatus in (0, 5):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _handle(self, file: Path, updating: bool) -> str:
        from ..report.words import printable
        from ..store.files import shown
        from ..store.obsolete import remove
        from ..store.pending import discard_pending

        name = printable(shown(file))
        if not updating or self._flag("no_cleanup"):
            return f"{name} is unused: no test asks for it"
        if heir := self._ledger.heir_of(file):
            return (
                f"{name} is unused, but kept: {printable(heir)} did not pass, and may be its test "
                "under a new name. If it is not, delete the file."
            )
        try:
            discard_pending(file)
            remove(file)
        except OSError as error:
            return f"{name} is unused, and could not be removed: {error.strerror}"
        return f"{name} was unused, and is removed"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, Any, Any]:
        if terminalreporter.hasmarkup:
            for report in terminalreporter.stats.get("failed", ()):
                _colour(report)
        return (yield)

    @pytest.hookimpl(specname="pytest_terminal_summary")
    def pytest_terminal_summary_sections(self, terminalreporter: Any) -> None:
        news = [found for _, found in sorted(self._ledger.news.items())]
        sections = {
            heading: [line for found in news for line in found.get(key, ())]
            for key, heading in _HEADINGS.items()
        }
        for heading, lines in (sections | {"obsolete snapshots": self._obsolete}).items():
            if lines:
                terminalreporter.write_sep("-", f"graphsnap: {heading}")
                for line in lines:
                    terminalreporter.write_line(line)


def _colour(report: pytest.TestReport) -> None:
    """Add colour only now, so that JUnit XML and other plugins have had the plain text."""
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", [])
    lines = getattr(entries[-1], "lines", ()) if entries else ()
    if lines and lines[0].startswith("graph changed"):
        from ..report.terminal import coloured

        entries[-1].lines = coloured(lines)
