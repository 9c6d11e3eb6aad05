"""The end of a run: obsolete snapshots, the summary, and colour for the reports."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .ledger import Ledger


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
        from ..store.files import shown
        from ..store.obsolete import remove
        from ..store.pending import discard_pending

        name = shown(file)
        if not updating or self._flag("no_cleanup"):
            return f"{name} is unused: no test asks for it"
        if heir := self._ledger.heir_of(file):
            return (
                f"{name} is unused, but kept: {heir} did not pass, and may be its test "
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
        if not (self._obsolete or any("used" in found for found in news)):
            return
        from ..report.logs import defused
        from ..report.spots import by_snapshots
        from ..report.words import printable

        notes = {name: said for found in news for name, said in found.get("notes", {}).items()}
        blind = by_snapshots(row for found in news for row in found.get("blind", {}).items())
        sections = {
            "accepted": [line for found in news for line in found.get("accepted", ())],
            "passed with notes": self._shortened(notes),
            "not covered": self._shortened(blind),
            "older format": _older(sum(len(found.get("older", ())) for found in news)),
            "obsolete snapshots": self._obsolete,
        }
        for heading, lines in sections.items():
            if lines:
                terminalreporter.write_sep("-", f"graphsnap: {heading}")
                for line in lines:
                    terminalreporter.write_line(defused(printable(line)))

    def _shortened(self, groups: dict[str, list[str]]) -> list[str]:
        whole = self._config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS) > 0
        said = []
        for name, lines in groups.items():
            most = len(lines) if whole else 10
            more = [f"and {len(lines) - most:,} more; see them with -v"] * (len(lines) > most)
            said += [f"{name}: {line}" for line in lines[:most] + more]
        return said


def _older(files: int) -> list[str]:
    have = "1 snapshot has" if files == 1 else f"{files:,} snapshots have"
    return [f"{have} format 1; `pytest --snapshot-update` will pin more"] if files else []


def _colour(report: pytest.TestReport) -> None:
    """Add colour only now, so that JUnit XML and other plugins have had the plain text."""
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", [])
    lines = getattr(entries[-1], "lines", ()) if entries else ()
    if lines and lines[0].startswith("graph changed"):
        from ..report.terminal import coloured

        entries[-1].lines = coloured(lines)
