"""`--graphsnap-report`, and the job summary and annotations on GitHub Actions.

Each test's process turns its snapshots' reports into plain data. That travels on the
test's own reports, so the process that sees every report, xdist's controller too, writes the files.
"""

from __future__ import annotations

import os
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..errors import GraphsnapError
from ..store.file_names import folder_of
from .ledger import asks_for_snapshots

if TYPE_CHECKING:
    from ..diff.verdict import Verdict
    from ..graph.snapshot import Snapshot
    from ..report.schema import Report
    from ..report.wording.unreached import Unreached

_FORMATS = {".md": "markdown", ".json": "json", ".html": "html"}
_REPORTER = pytest.StashKey["_Reporter"]()
_NOTED = pytest.StashKey["list[dict[str, Any]]"]()


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption(
        "--graphsnap-report",
        action="append",
        default=[],
        metavar="PATH",
        help="Write a report on the run's graph snapshots: .md, .json or .html. Repeatable.",
    )


def configure(config: pytest.Config) -> None:
    targets = {}
    for text in config.getoption("graphsnap_report"):
        path = config.invocation_params.dir / os.path.expanduser(text)
        if path.suffix.lower() not in _FORMATS or path.is_dir():
            raise pytest.UsageError(
                f"--graphsnap-report={text}: name a file that ends in .md, .json or .html."
            )
        targets[path] = _FORMATS[path.suffix.lower()]
    on_github = os.environ.get("GITHUB_ACTIONS") == "true"
    if targets or on_github:
        config.stash[_REPORTER] = reporter = _Reporter(config, targets, on_github)
        config.pluginmanager.register(reporter, "graphsnap-reports")


def note(item: pytest.Item, report: Report, subject: Verdict | Snapshot | None = None) -> None:
    """Keep the report on one snapshot for the files, if any are wanted. It describes `subject`."""
    if reporter := item.config.stash.get(_REPORTER, None):
        from ..report.account import named_from
        from ..report.pictures.page import with_page

        if "html" in reporter.targets.values():
            report = with_page(report, subject)
        item.stash.setdefault(_NOTED, []).append(named_from(report, reporter.root).as_data())


def note_coverage(config: pytest.Config, found: Unreached) -> None:
    if reporter := config.stash.get(_REPORTER, None):
        reporter.unreached = found


def note_error(config: pytest.Config, file: Path, message: str) -> None:
    """Note what fails the run and belongs to no test, so that no report passes."""
    if reporter := config.stash.get(_REPORTER, None):
        reporter.errors[file] = message


def root_of(config: pytest.Config) -> Path:
    """Return the folder that source files are named from."""
    workspace = os.environ.get("GITHUB_ACTIONS") == "true" and os.environ.get("GITHUB_WORKSPACE")
    return Path(workspace) if workspace else config.rootpath


def _note_crash(item: pytest.Item) -> None:
    """Note an error for a test that failed before it compared a graph, so no report passes."""
    if not asks_for_snapshots(item):
        return
    from ..report.schema import Report
    from ..store.files import shown

    message = "the test failed before it compared a graph; see pytest's output"
    path = shown(item.path, item.config.invocation_params.dir)
    note(item, Report(path, "error", True, message, test=item.nodeid))


def _note_live_failure(item: pytest.Item, error: BaseException) -> None:
    """Note the report in the error of a check that needs no fixture, as `assert_equivalent`."""
    from ..report.live_report import LiveFailure

    if isinstance(error, LiveFailure) and error.report:
        note(item, replace(error.report, path=item.nodeid, test=item.nodeid))


class _Reporter:
    def __init__(self, config: pytest.Config, targets: dict[Path, str], on_github: bool) -> None:
        self._config, self.targets = config, targets
        self.root = root_of(config)
        self.unreached: Unreached | None = None
        self.errors: dict[Path, str] = {}
        self._on_github = on_github
        self._is_worker = hasattr(config, "workerinput")
        self._summary = os.environ.get("GITHUB_STEP_SUMMARY") if on_github else None
        self._records: dict[str, dict[str, dict[str, Any]]] = {}
        self._lines: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo and call.excinfo.errisinstance(AssertionError):
            _note_live_failure(item, call.excinfo.value)
        if report.failed and report.when != "teardown" and _NOTED not in item.stash:
            _note_crash(item)
        if noted := item.stash.get(_NOTED, None):
            # An expected failure is no failure of the run.
            expected = hasattr(report, "wasxfail")
            report.graphsnap_records = [{**r, "failed": False} if expected else r for r in noted]
            noted.clear()
        if report.when == "teardown" and _NOTED in item.stash:
            del item.stash[_NOTED]
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        module = self._config.rootpath / report.fspath
        if report.failed and (self.targets or folder_of(module).is_dir()):
            self.errors[module] = "its tests could not be collected; see pytest's output"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup":  # A rerun starts afresh.
            self._records.pop(report.nodeid, None)
        for record in getattr(report, "graphsnap_records", ()):
            self._records.setdefault(report.nodeid, {})[record["path"]] = record

    @pytest.hookimpl(trylast=True)  # After unused snapshots have been noted.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        noted = [data for test in self._records.values() for data in test.values()]
        wanted = noted or self.errors or self.targets
        if self._is_worker or session.config.option.collectonly or not wanted:
            return
        from ..report.formats import documents, github
        from ..report.schema import Report
        from ..store.files import shown
        from ..store.output import add_to_summary, write_report

        records = list(map(Report.from_data, noted))
        records += [Report(shown(file), "error", True, why) for file, why in self.errors.items()]
        for path, kind in self.targets.items():
            try:
                write_report(path, documents.render(records, kind, self.unreached))
                self._lines.append(f"graphsnap report: {shown(path)}")
            except GraphsnapError as error:
                self._lines.append(f"ERROR: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        if self._summary and records:
            try:
                add_to_summary(Path(self._summary), records, self.unreached)
            except GraphsnapError as error:
                self._lines.append(f"graphsnap: {error}")
        if self._on_github:
            self._lines += github.commands(records, self.root)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._lines:
            terminalreporter.write_line(line)
