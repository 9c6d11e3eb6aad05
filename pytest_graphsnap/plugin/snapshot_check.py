"""Decides one snapshot: pass, fail with a report, or write."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import pytest

from ..capture.distributed.world import real_rank
from ..capture.tlparse import emit_artifacts
from ..diff.policy import Policy
from ..diff.settle import settled
from ..diff.verdict import Verdict
from ..errors import CaptureError, NewerFormatError, SnapshotError, UnreadableError
from ..facade import Graph
from ..gate import decide
from ..graph.snapshot import Recording, Snapshot
from ..report.account import describe, describe_snapshot, named_from
from ..report.formats import terminal
from ..report.formats.logs import defused
from ..report.schema import Report
from ..report.wording.words import count, printable
from ..store import pending
from ..store.files import read_bytes, shown
from ..store.progress import progress_on
from ..text.parse import parse, preamble
from ..text.write import write
from . import reports
from .extension import submit
from .ledger import NEWS

__tracebackhide__ = True


class SnapshotCheck:
    def __init__(self, item: pytest.Item, path: Path, policy: Policy, accept: str) -> None:
        self._item, self._path, self._policy, self._accept = item, path, policy, accept
        name = shown(path, item.config.invocation_params.dir)  # The test may have changed folder.
        self._name = printable(name)
        self._verbosity = item.config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS)
        self._report = Report(name, "unchanged", False, "graph unchanged")
        #: The live snapshot, and its comparison with the stored one.
        self._live: Snapshot | None = None
        self._verdict: Verdict | None = None

    def run(self, record: Callable[[], Graph]) -> Graph:
        try:
            return self._check(record)
        except Exception as error:
            self._report = replace(self._report, status="error", failed=True, summary=str(error))
            raise
        finally:
            report, news = replace(self._report, test=self._item.nodeid), self._item.stash[NEWS]
            reports.note(self._item, report, self._verdict or self._live)
            if self._live:
                news.setdefault("blind", {})[self._name] = list(report.blind_spots)
            if report.status == "changed":
                news.setdefault("changed", {})[self._name] = self._local(report).as_data()
            if self._live and os.environ.get("TORCH_TRACE"):
                text = terminal.render(report, 2) if report.changes else None
                emit_artifacts(self._path.stem, self._live, text)

    def _local(self, report: Report) -> Report:
        return named_from(report, self._item.config.invocation_params.dir)

    def _check(self, record: Callable[[], Graph]) -> Graph:
        option, stored = self._item.config.option, read_bytes(self._path)
        updating = getattr(option, "update_snapshots", False)
        adding = getattr(option, "update_new_snapshots_only", False)
        # A second run has collectives in it, so either every rank makes it or none does.
        ranks = real_rank() is not None
        with progress_on(_terminal(self._item.config), f"recording {self._name}"):
            graph = record()
            if ranks and (updating or adding):
                _require_steady(graph, record())
            unchanged = stored == graph.code.encode()
        self._live = graph._snapshot
        if unchanged:
            self._report = describe_snapshot(self._live, self._report.path, "unchanged")
            submit(self._item, self._path, graph.code, matches=True)
        else:
            writing = updating or (adding and stored is None)
            self._differs(graph, stored, writing, None if ranks else record)
        pending.discard_pending(self._path)
        return graph

    def _differs(
        self, graph: Graph, stored: bytes | None, writing: bool, again: Callable[[], Graph] | None
    ) -> None:
        old, live, damage = None, graph._snapshot, ""
        try:
            old = None if stored is None else parse(stored, self._name)
        except SnapshotError as error:
            if isinstance(error, NewerFormatError) or not writing:
                raise
            damage = str(error)
        with progress_on(_terminal(self._item.config), f"comparing {self._name}"):
            if old is None:
                self._report, new = describe_snapshot(live, self._report.path, "added"), live
            else:
                self._verdict = decide(old, live, self._policy)
                self._report = describe(self._verdict, self._report.path)
                new = live.with_main(settled(old.main, live.main))
        failed = old is None or self._report.failed
        stale = failed or bool(self._report.changes or self._report.ignored)
        older = old is not None and old.format < live.format
        stale = stale or older or (old is not None and _learns_values(old.main, new.main))
        stale = stale or (old is not None and old.main.measures.calls != new.main.measures.calls)
        text = preamble(stored or b"") + write(new)
        if writing and older and not failed and _why_unreadable(text, self._name):
            stale = False  # Only its own format allows a snapshot of this size, so it stays.
        if writing and stale:
            if again:
                _require_steady(graph, again())
            _require_readable(text, self._name)
            submit(self._item, self._path, text, matches=False)
            self._report = replace(self._report, failed=False, accepted=True)
            self._announce(live, damage)
        elif not submit(self._item, self._path, text, matches=not failed):
            self._fail(graph, text, stored, again)
        elif older:
            self._item.stash[NEWS].setdefault("older", []).append(self._name)

    def _fail(
        self, graph: Graph, text: str, stored: bytes | None, again: Callable[[], Graph] | None
    ) -> NoReturn:
        self._report = replace(self._report, failed=True)
        if self._verdict is None:
            size = count(graph._snapshot.graph.parameter_count(), "parameter")
            self._report = replace(self._report, summary=f"no snapshot is stored yet: {size}")
            report = f"no snapshot yet at {self._name}\n\nwrite it with: {printable(self._accept)}"
        else:
            report = terminal.render(self._local(self._report), self._verbosity, self._accept)
        if not pending.under_ci():
            try:
                if again:
                    _require_steady(graph, again())
                pending.write_pending(self._path, text, stored)
            except CaptureError as error:
                report += f"\n\nbut note that {str(error).partition(chr(10))[0]}"
            except (SnapshotError, OSError):
                pass  # A read-only checkout still gets its report.
        pytest.fail(defused(report), pytrace=False)

    def _announce(self, snapshot: Snapshot, damage: str) -> None:
        graph = snapshot.graph
        size = f"{count(len(graph.nodes), 'node')}, {count(graph.parameter_count(), 'parameter')}"
        if self._verdict is None:
            line = f"{'repaired' if damage else 'wrote'} {self._name}: {size}"
        elif not self._report.changes:
            line = f"updated {self._name}: {self._report.summary}"
        else:
            return  # The summary tells it with those that have the same causes.
        self._item.stash[NEWS].setdefault("accepted", []).append(line)


def _learns_values(old: Recording, new: Recording) -> bool:
    """Whether constants that were on the meta device have values now."""
    return any(
        e.digest and p in old.state and not old.state[p].digest for p, e in new.state.items()
    )


def _require_steady(first: Graph, second: Graph) -> None:
    found = None if first.code == second.code else decide(first._snapshot, second._snapshot)
    if found and found.failed:
        _, *differences = terminal.render(describe(found)).split("\n")
        raise CaptureError(
            "two runs of the model gave different graphs, so no snapshot was written. If a first "
            "call fills a cache or a scratch buffer, pass `warmup=1`; if the model reads the "
            "clock, a counter or its own generator, fix that in the test.\n"
            + "\n".join(differences)
        )


def _why_unreadable(text: str, name: str) -> str | None:
    try:
        parse(text, name)
    except UnreadableError as error:
        return str(error.args[0])
    return None


def _require_readable(text: str, name: str) -> None:
    if cause := _why_unreadable(text, name):
        raise CaptureError(
            f"the snapshot could not be read back, so it was not written ({cause}). Pin a part of "
            "the model with `focus=`, or use a shorter input."
        )


def _terminal(config: pytest.Config) -> int | None:
    """Return a descriptor of the terminal that pytest itself writes to, if there is one.

    While a test runs, pytest has redirected standard output, so the terminal is opened by name.
    """
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or not reporter.isatty or hasattr(config, "workerinput"):
        return None
    with suppress(OSError):
        return os.open("CON" if os.name == "nt" else "/dev/tty", os.O_WRONLY)
    return None
