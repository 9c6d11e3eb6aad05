"""The end of a run: obsolete snapshots, the summary, and colour for the reports."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..errors import SnapshotError
from . import reports
from .ledger import Ledger

if TYPE_CHECKING:
    from ..report.formats.terminal import Styled
    from ..report.schema import Report

_MOST_LINES = 10


class Summary:
    def __init__(self, config: pytest.Config, ledger: Ledger) -> None:
        self._config, self._ledger = config, ledger
        self._obsolete: list[str] = []
        self._causes: list[Styled] = []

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
        if not (updating or self._flag("warn_unused_snapshots")):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            for file in found:
                reports.note_error(self._config, file, "it is unused: no test asks for it")

    def _handle(self, file: Path, updating: bool) -> str:
        """Remove an obsolete snapshot if that is asked for and safe, and return what to say."""
        from ..store.files import shown
        from ..store.obsolete import remove
        from ..store.pending import discard_pending

        name = shown(file)
        if not updating or self._flag("no_cleanup"):
            return f"{name} is unused: no test asks for it"
        if test := self._ledger.possible_owner(file):
            return (
                f"{name} is unused, but kept: {test} did not pass, and may be its test "
                "under a new name. If it is not, delete the file."
            )
        try:
            discard_pending(file)
            remove(file)
        except SnapshotError as error:
            return f"{name} is unused, but {error}"
        except OSError as error:
            return f"{name} is unused, and could not be removed: {error.strerror}"
        return f"{name} was unused, and is removed"

    @property
    def _verbosity(self) -> int:
        return self._config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS)

    def _changed(self, tests: Iterable[str]) -> list[Report]:
        news = (self._ledger.news.get(test, {}) for test in sorted(tests))
        changed = [data for found in news for data in found.get("changed", {}).values()]
        if not changed:
            return []
        from ..report.schema import Report

        return list(map(Report.from_data, changed))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, Any, Any]:
        failures = terminalreporter.stats.get("failed", ())
        if records := [r for r in self._changed({f.nodeid for f in failures}) if r.failed]:
            self._tell_once(records, failures)
        if terminalreporter.hasmarkup:
            for report in failures:
                _colour(report)
        return (yield)

    def _tell_once(self, records: list[Report], failures: Iterable[pytest.TestReport]) -> None:
        """Where failures share a cause, the summary tells it, and each of them points there."""
        from ..report.across_snapshots import sorted_by_cause
        from ..report.formats import run_text

        run = sorted_by_cause(records)
        self._causes = run_text.causes(run, self._verbosity) if run.shared else []
        if run.shared and self._verbosity < 1:
            told = {record.test for record in records}
            for report in (report for report in failures if report.nodeid in told):
                _abridge(report)

    @pytest.hookimpl(specname="pytest_terminal_summary")
    def pytest_terminal_summary_sections(self, terminalreporter: Any) -> None:
        news = [found for _, found in sorted(self._ledger.news.items())]
        if not (self._obsolete or any("used" in found for found in news)):
            return
        from ..report.across_snapshots import causes_of, sorted_by_cause
        from ..report.formats import run_text, terminal
        from ..report.formats.logs import defused
        from ..report.wording import run_wording
        from ..report.wording.uncovered import by_snapshots

        changed = self._changed(self._ledger.news)
        updates = sorted_by_cause(record for record in changed if record.accepted)
        notes = causes_of(r for r in changed if not (r.accepted or r.failed))
        blind = by_snapshots(row for found in news for row in found.get("blind", {}).items())
        written = [line for found in news for line in found.get("accepted", ())]
        sections = {
            "causes": self._causes,
            "accepted": _plain(written) + run_text.causes(updates, self._verbosity),
            "passed with notes": self._shortened(run_wording.notes(notes, self._verbosity > 0)),
            "not covered": self._shortened(blind),
            "older format": _plain(_older(sum(len(found.get("older", ())) for found in news))),
            "obsolete snapshots": _plain(self._obsolete),
        }
        for heading, lines in sections.items():
            if lines:
                terminalreporter.write_sep("-", f"graphsnap: {heading}")
                text = terminal.joined(lines, terminalreporter.hasmarkup)
                for line in defused(text).split("\n"):
                    terminalreporter.write_line(line)

    def _shortened(self, groups: dict[str, list[str]]) -> list[Styled]:
        said = []
        for name, lines in groups.items():
            most = len(lines) if self._verbosity > 0 else _MOST_LINES
            said += [f"{name}: {line}" for line in lines[:most]]
            if len(lines) > most:
                said.append(f"{name}: and {len(lines) - most:,} more; see them with -v")
        return _plain(said)


def _plain(lines: Iterable[str]) -> list[Styled]:
    return [("", line) for line in lines]


def _older(files: int) -> list[str]:
    have = "1 snapshot has" if files == 1 else f"{files:,} snapshots have"
    return [f"{have} an older format; `pytest --snapshot-update` will pin more"] if files else []


def _last_entry(report: pytest.TestReport) -> Any:
    """Return the part of a failure that holds the gate's report, if it is that which failed."""
    entries = getattr(getattr(report.longrepr, "reprtraceback", None), "reprentries", [])
    lines = getattr(entries[-1], "lines", ()) if entries else ()
    return entries[-1] if lines and lines[0].startswith("graph changed") else None


def _abridge(report: pytest.TestReport) -> None:
    """Keep the headline, and what follows the changes: how to accept them, and any caveat."""
    if entry := _last_entry(report):
        ends = (at for at, line in enumerate(entry.lines) if line.startswith("accept with: "))
        pointer = 'the changes are under "graphsnap: causes"'
        entry.lines = [entry.lines[0], pointer, *entry.lines[next(ends, len(entry.lines)) :]]
        if crash := getattr(report.longrepr, "reprcrash", None):  # In CI, pytest prints it whole.
            crash.message = crash.message.partition("\n")[0]


def _colour(report: pytest.TestReport) -> None:
    """Colour a failure. That waits until now, so that JUnit XML has had the plain text."""
    if entry := _last_entry(report):
        from ..report.formats.terminal import coloured

        entry.lines = coloured(entry.lines)
