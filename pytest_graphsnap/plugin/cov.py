"""Measures a run's coverage. It is imported only with `--graphsnap-cov`.

Each process adds up what its own snapshots reach. xdist's workers hand that to the controller,
which collects no tests, and so could not even find the package.
"""

from __future__ import annotations

import pickle
from collections.abc import Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from ..cov.analysis import analyse, cobertura
from ..cov.reach import Reach
from ..cov.sources import files_of
from ..cov.tracer import Tracer
from ..errors import GraphsnapError, SettingsError
from ..report.formats.logs import defused
from ..report.wording import unreached
from ..report.wording.words import printable
from ..store.files import shown
from ..store.output import write_report
from . import reports
from .cov_options import CovOptions
from .ledger import RAN_TO_THE_END, asks_for_snapshots, runs_no_tests

_REACH = pytest.StashKey[Reach]()
_MOST = 8


@dataclass
class _Measured:
    files: frozenset[str] = frozenset()
    #: Why a package was not found.
    error: str = ""
    reach: Reach = field(default_factory=Reach)
    #: How many tests with snapshots were collected, deselected ones too, and how many passed.
    collected: int = 0
    passed: int = 0

    def add(self, other: _Measured) -> None:
        self.files, self.error = self.files | other.files, self.error or other.error
        self.reach.add(other.reach)
        self.collected = max(self.collected, other.collected)  # Each worker collects them all.
        self.passed += other.passed


class Measurement:
    def __init__(self, config: pytest.Config, options: CovOptions) -> None:
        self._config, self._options = config, options
        self._measured = _Measured()
        self._tracer: Tracer | None = None
        self._found: unreached.Unreached | None = None
        self._last_lines: list[str] = []

    def counting(
        self, item: pytest.Item, focus: Sequence[str], ignore: Sequence[str]
    ) -> AbstractContextManager[None]:
        """Count each recording that is made inside as one of this test's."""
        from ..capture.session import in_every_session
        from ..cov.reach_listener import ReachListener

        if self._tracer is None:
            return nullcontext()
        reach = item.stash.setdefault(_REACH, Reach())
        return in_every_session(partial(ReachListener, self._tracer, reach, focus, ignore))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._measured.collected += asks_for_snapshots(item)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Find the files to measure. Only now has pytest put the tests' folders on `sys.path`."""
        try:
            files = files_of(self._options.packages, self._config.invocation_params.dir)
            self._measured.files, self._tracer = files, Tracer(files)
        except SettingsError as error:
            self._measured.error = str(error)
            # To xdist, a worker that raises has crashed. And an error in collection says more.
            if not (hasattr(self._config, "workerinput") or session.testsfailed):
                raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        expected_to_fail = hasattr(report, "wasxfail")
        if report.when == "call" and report.passed and not expected_to_fail:
            self._measured.passed += asks_for_snapshots(item)
        if _REACH in item.stash and (expected_to_fail or report.when == "teardown"):
            if not expected_to_fail:  # Or no change would fail the run.
                self._measured.reach.add(item.stash[_REACH])
            del item.stash[_REACH]
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).get("graphsnap_cov"):
            self._measured.add(pickle.loads(sent))

    @pytest.hookimpl(tryfirst=True)  # Before the reports are written.
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["graphsnap_cov"] = pickle.dumps(self._measured)
        elif session.exitstatus in RAN_TO_THE_END and not runs_no_tests(self._config):
            try:
                self._finish(session)
            except GraphsnapError as error:
                self._last_lines.append(f"ERROR: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _finish(self, session: pytest.Session) -> None:
        measured, options = self._measured, self._options
        if measured.error:
            raise SettingsError(measured.error)
        files, unreadable = analyse(measured.files, measured.reach.lines)
        unfinished = max(measured.collected - measured.passed, 0)
        root = reports.root_of(self._config).resolve()
        found = self._found = unreached.Unreached(
            files, measured.reach, root, options.fail_under, unfinished, unreadable
        )
        reports.note_coverage(self._config, found)
        if found.failed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if options.xml:
            write_report(options.xml, cobertura(files, found.name))
            self._last_lines.append(f"graphsnap coverage: {shown(options.xml)}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = self._last_lines
        if found := self._found:
            whole = self._config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS) > 0
            details = unreached.details(found, None if whole else _MOST)
            if details != unreached.details(found):
                details = [*details, "see them all with -v"]
            lines = [*details, *lines]
            terminalreporter.write_sep("-", "graphsnap: coverage")
            terminalreporter.write_line(unreached.headline(found), red=found.failed)
        for line in lines:
            terminalreporter.write_line(defused(printable(line)))
