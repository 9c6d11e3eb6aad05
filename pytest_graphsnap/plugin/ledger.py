"""Keeps track of what a run collected, ran and used, to tell which snapshots are obsolete.

syrupy's own clean-up is not used: it deletes the snapshots of tests that did not get to run.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, TypedDict

import pytest

from ..store.file_names import FOLDER, SUFFIX, folder_of, owner, safe


class News(TypedDict, total=False):
    """What a test did with its snapshots, as plain data that xdist can carry."""

    #: Its snapshot folder and its stem.
    test: list[str]
    #: The snapshot files that it asked for.
    used: list[str]
    #: A line for each file that was written.
    accepted: list[str]
    #: The snapshots that passed in an older format.
    older: list[str]
    #: By snapshot: the report on a comparison that found changes, and the blind spots.
    changed: dict[str, dict[str, Any]]
    blind: dict[str, list[str]]


FIXTURE = "graph_snapshot"
NEWS = pytest.StashKey[News]()
RAN_TO_THE_END = (
    pytest.ExitCode.OK,
    pytest.ExitCode.TESTS_FAILED,
    pytest.ExitCode.NO_TESTS_COLLECTED,
)
_FILTERS = ("keyword", "markexpr", "deselect", "lf", "stepwise", "stepwise_skip")
_NOT_RUN = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.news: dict[str, News] = {}
        #: By snapshot folder: the file stems of its module's tests.
        self._modules: dict[str, set[str]] = defaultdict(set)
        self._directories: set[str] = set()
        #: The snapshot folder of each class that was found, but whose tests were not collected.
        self._unopened: dict[int, str] = {}
        #: The snapshot folders of modules that may have more tests than were collected.
        self._doubtful: set[str] = set()
        self._folders: dict[Path, str] = {}
        #: The outcome of each test that did not simply pass.
        self._not_passed: dict[str, str] = {}
        self._broken = False

    def _folder(self, module: Path) -> str:
        """Return a module's snapshot folder, or "" if it has none."""
        if module not in self._folders:
            self._folders[module] = str(folder) if (folder := folder_of(module)).is_dir() else ""
        return self._folders[module]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if isinstance(collector, pytest.Directory):
            if report.passed and (collector.path / FOLDER).is_dir():
                self._directories.add(str(collector.path))
        elif isinstance(collector, pytest.Module | pytest.Class):
            python = not type(collector).__name__.startswith("Doctest")
            if python and (folder := self._folder(collector.path)):
                self._collected(folder, collector, report)
        return report

    def _collected(self, folder: str, collector: pytest.Collector, report: Any) -> None:
        self._unopened.pop(id(collector), None)
        stems = self._modules[folder]
        # An empty parameter list leaves one stand-in for however many tests there are elsewhere.
        if not report.passed or any(map(_is_stand_in, report.result)):
            self._doubtful.add(folder)
        for child in report.result:
            if isinstance(child, pytest.Item):
                stems.add(stem_of(child))
            else:
                self._unopened[id(child)] = folder

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.pytest_deselected(session.items)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        """Note the names again, since a conftest may have changed them."""
        for item in items if self._modules else ():
            if (folder := self._folder(item.path)) in self._modules:
                self._modules[folder].add(stem_of(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        asks = NEWS in item.stash or asks_for_snapshots(item)
        if report.when == "teardown" and (asks or self._folder(item.path)):
            # xdist carries a report's attributes to the controller.
            news = item.stash.get(NEWS, News(used=[]) if asks else News())
            report.graphsnap = {**news, "test": [str(folder_of(item.path)), stem_of(item)]}
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed or hasattr(report, "wasxfail"):
            self._not_passed[report.nodeid] = report.outcome
        if news := getattr(report, "graphsnap", None):
            earlier = self.news.get(report.nodeid, {})
            self.news[report.nodeid] = earlier | news  # A rerun has nothing left to accept.

    def pytest_keyboard_interrupt(self) -> None:
        self._broken = True

    def pytest_internalerror(self) -> None:
        self._broken = True

    def _collection(self) -> dict[str, Any]:
        partial = self._doubtful | set(self._unopened.values())
        whole = {f: sorted(stems) for f, stems in self._modules.items() if f not in partial}
        return {"modules": whole, "directories": sorted(self._directories), "broken": self._broken}

    def publish(self) -> bool:
        """On an xdist worker, hand what was collected to the controller."""
        output = getattr(self._config, "workeroutput", None)
        if output is not None:
            output["graphsnap_collection"] = self._collection()
        return output is not None

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        found = getattr(node, "workeroutput", {}).get("graphsnap_collection")
        if error or not found or found["broken"]:
            self._broken = True
            return
        for folder, stems in found["modules"].items():
            self._modules[folder].update(stems)
        self._directories.update(found["directories"])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._broken = self._broken or report.failed

    def obsolete(self, session: pytest.Session) -> list[Path]:
        """Return the snapshots that this run has proved to have no test."""
        has_snapshots = self._modules or self._directories or self.news
        if not has_snapshots or self._broken or _stopped(session) or runs_no_tests(self._config):
            return []
        from ..store.obsolete import find

        passed: dict[Path, set[str]] = defaultdict(set)
        failing = set()
        for test, news in self.news.items():
            folder, stem = news["test"]
            if test not in self._not_passed:
                passed[Path(folder)].add(stem)
            elif self._not_passed[test] == "failed":
                failing.add(folder)
        used = {Path(file) for news in self.news.values() for file in news.get("used", ())}
        if _selects_tests(self._config):
            return find({}, passed, used, (), self._config.rootpath)
        modules = self._collection()["modules"]
        collected = {Path(f): set(stems) for f, stems in modules.items() if f not in failing}
        return find(collected, passed, used, self._whole_directories(), self._config.rootpath)

    def _whole_directories(self) -> list[Path]:
        """Return the collected directories, but for those that only lead to a named path."""
        start = self._config.invocation_params.dir
        roots = [(start / argument).resolve() for argument in self._config.args]
        found = map(Path, sorted(self._directories))
        return [folder for folder in found if any(map(folder.resolve().is_relative_to, roots))]

    def possible_owner(self, file: Path) -> str | None:
        """Return a test with no snapshot that did not pass: it may be the file's, renamed."""
        ran = {tuple(news["test"]) for news in self.news.values()}
        if (str(file.parent), owner(file)) in ran:
            return None
        module_gone = str(file.parent) not in self._modules
        for test in sorted(self._not_passed.keys() & self.news.keys()):
            folder, stem = self.news[test]["test"]
            near = "used" in self.news[test] and (module_gone or _is_same(folder, file.parent))
            if near and stem not in map(owner, Path(folder).glob("*" + SUFFIX)):
                return test
        return None


def asks_for_snapshots(item: object) -> bool:
    return FIXTURE in getattr(item, "fixturenames", ())


def runs_no_tests(config: pytest.Config) -> bool:
    return any(getattr(config.option, name, None) for name in _NOT_RUN)


def _stopped(session: pytest.Session) -> bool:
    """Whether the run may have ended before its last test."""
    at_a_failure = session.shouldfail or (session.config.option.maxfail and session.testsfailed)
    return bool(at_a_failure or session.shouldstop or session.exitstatus not in RAN_TO_THE_END)


def _selects_tests(config: pytest.Config) -> bool:
    by_name = any("::" in argument for argument in config.args)
    return by_name or any(getattr(config.option, name, None) for name in _FILTERS)


def _is_stand_in(node: pytest.Item | pytest.Collector) -> bool:
    """Whether pytest made this test for an empty parameter list. Only its mark tells for sure."""
    reasons = (str(mark.kwargs.get("reason")) for mark in node.own_markers)
    return any(reason.startswith("got empty parameter set") for reason in reasons)


def _is_same(a: str, b: Path) -> bool:
    return os.path.realpath(a) == os.path.realpath(b)


def names_of(item: pytest.Item) -> list[str]:
    """Return a test's classes and name. Its node id gains a suffix under `--dist loadgroup`."""
    return [*(node.name for node in item.listchain() if isinstance(node, pytest.Class)), item.name]


def stem_of(item: pytest.Item) -> str:
    """Return what the names of a test's snapshot files begin with."""
    return safe(".".join(names_of(item)))
