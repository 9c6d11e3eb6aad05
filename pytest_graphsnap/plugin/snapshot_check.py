"""Decides one snapshot: pass, fail with a report, or write."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import pytest

from ..capture.distributed.world import real_rank
from ..capture.tlparse import emit_artifacts
from ..diff.migrated import migrated
from ..diff.policy import Policy
from ..diff.settle import settled
from ..diff.verdict import Verdict
from ..errors import CaptureError, NewerFormatError, SnapshotError, UnreadableError
from ..facade import Graph
from ..gate import decide
from ..graph.snapshot import Recording, Snapshot
from ..options import Converter
from ..report.account import describe, describe_snapshot, named_from
from ..report.formats import terminal
from ..report.formats.logs import defused
from ..report.live_report import after_migration, failure
from ..report.schema import Report
from ..report.wording.words import count, printable
from ..store import pending
from ..store.files import read_bytes, shown
from ..store.progress import showing_progress
from ..text.parse import parse, preamble
from ..text.write import write
from . import reports
from .extension import submit
from .fixture_laws import FixtureLaws
from .ledger import NEWS

__tracebackhide__ = True


class SnapshotCheck:
    """One call of the fixture. `record` runs the model, and `accept` is the command to update."""

    def __init__(
        self,
        item: pytest.Item,
        path: Path,
        policy: Policy,
        accept: str,
        record: Callable[[], Graph],
        laws: FixtureLaws,
        migrate: Converter | None,
    ) -> None:
        self._item, self._path, self._policy, self._laws = item, path, policy, laws
        self._accept, self._record, self._migrate = accept, record, migrate
        name = shown(path, item.config.invocation_params.dir)  # The test may have changed folder.
        self._name = printable(name)
        self._report = Report(name, "unchanged", False, "graph unchanged")
        self._stored: bytes | None = None
        #: The live snapshot, and its comparison with the stored one.
        self._live: Snapshot | None = None
        self._verdict: Verdict | None = None

    def run(self) -> Graph:
        """Return the live graph, or fail the test. Either way, the run's reports hear of it."""
        try:
            return self._check()
        except Exception as error:
            self._report = replace(self._report, status="error", failed=True, summary=str(error))
            raise
        finally:
            self._publish()

    def _publish(self) -> None:
        report, news = replace(self._report, test=self._item.nodeid), self._item.stash[NEWS]
        reports.note(self._item, report, self._verdict or self._live)
        if self._live:
            spots = [*report.blind_spots, *self._laws.blind_spots]
            news.setdefault("blind", {})[self._name] = spots
        if report.status == "changed":
            news.setdefault("changed", {})[self._name] = self._local(report).as_data()
        if self._live and os.environ.get("TORCH_TRACE"):
            text = terminal.render(report, 2) if report.changes else None
            emit_artifacts(self._path.stem, self._live, text)

    def _local(self, report: Report) -> Report:
        return named_from(report, self._item.config.invocation_params.dir)

    def _check(self) -> Graph:
        option, self._stored = self._item.config.option, read_bytes(self._path)
        updating = getattr(option, "update_snapshots", False)
        adding = getattr(option, "update_new_snapshots_only", False)
        with showing_progress(f"recording {self._name}"):
            graph = self._record()
            # A second run has collectives in it, so either every rank makes it or none does.
            if real_rank() is not None and (updating or adding):
                _require_steady(graph, self._record())
            unchanged = self._stored == graph.code.encode()
        if broken := self._laws.broken():  # No update accepts this.
            self._report = replace(broken, path=self._report.path)
            pytest.fail(str(failure(broken)), pytrace=False)
        self._live = graph._snapshot
        if unchanged:
            self._report = describe_snapshot(self._live, self._report.path, "unchanged")
            submit(self._item, self._path, graph.code, matches=True)
        else:
            self._text_differs(graph, may_write=updating or (adding and self._stored is None))
        pending.discard_pending(self._path)
        return graph

    def _text_differs(self, graph: Graph, may_write: bool) -> None:
        old = self._old_snapshot(may_write)
        with showing_progress(f"comparing {self._name}"):
            new = self._compare(old, graph._snapshot)
        text = preamble(self._stored or b"") + write(new)
        passes = old is not None and not self._report.failed
        if may_write and (old is None or self._is_outdated(old, new, text)):
            self._write(graph, text)
        elif not submit(self._item, self._path, text, matches=passes):
            self._fail(graph, text)
        elif old and old.format < new.format:
            self._item.stash[NEWS].setdefault("older", []).append(self._name)

    def _old_snapshot(self, may_write: bool) -> Snapshot | None:
        """Return the stored snapshot. A damaged one counts as none if it may be replaced."""
        try:
            return None if self._stored is None else parse(self._stored, self._name)
        except SnapshotError as error:
            if isinstance(error, NewerFormatError) or not may_write:
                raise
            return None

    def _compare(self, old: Snapshot | None, live: Snapshot) -> Snapshot:
        """Make the report, and return the snapshot that an update would store."""
        if old is None:
            self._report = describe_snapshot(live, self._report.path, "added")
            return live
        self._verdict = decide(old, live, self._policy)
        obstacle = None
        if self._migrate and live.live and self._verdict.failed:
            self._verdict, obstacle = migrated(
                self._verdict, live.live, self._migrate, self._policy
            )
        self._report = describe(self._verdict, self._report.path)
        if obstacle:
            self._report = after_migration(self._report, obstacle)
        return live.with_main(settled(old.main, live.main))

    def _is_outdated(self, old: Snapshot, new: Snapshot, text: str) -> bool:
        """Whether an update has more to change than the file's layout."""
        if self._report.failed:
            return True
        if old.format < new.format:  # It stays if only its own format allows its size.
            return not _why_unreadable(text, self._name)
        noted = bool(self._report.changes or self._report.ignored)
        other_calls = old.main.measures.calls != new.main.measures.calls
        return noted or other_calls or _learns_values(old.main, new.main)

    def _record_again(self, graph: Graph) -> None:
        """Raise if a second run gives another graph. One rank may not make it alone."""
        if real_rank() is None:
            _require_steady(graph, self._record())

    def _write(self, graph: Graph, text: str) -> None:
        self._record_again(graph)
        if cause := _why_unreadable(text, self._name):
            raise CaptureError(
                f"the snapshot could not be read back, so it was not written ({cause}). Pin a part "
                "of the model with `focus=`, or use a shorter input."
            )
        submit(self._item, self._path, text, matches=False)
        self._report = replace(self._report, failed=False, accepted=True)
        if self._verdict is None:
            size = f"{count(len(graph.nodes), 'node')}, {_parameters(graph)}"
            line = f"{'wrote' if self._stored is None else 'repaired'} {self._name}: {size}"
            if evident := self._laws.evident(graph._snapshot.graph):
                self._item.stash[NEWS].setdefault("accepted", []).append(line)
                line = f"  {printable(evident)}"
        elif not self._report.changes:
            line = f"updated {self._name}: {self._report.summary}"
        else:
            return  # The summary tells it with those that have the same causes.
        self._item.stash[NEWS].setdefault("accepted", []).append(line)

    def _fail(self, graph: Graph, text: str) -> NoReturn:
        """Fail the test, and leave the new text as a pending snapshot for `graphsnap review`."""
        self._report = replace(self._report, failed=True)
        if self._verdict is None:
            summary = f"no snapshot is stored yet: {_parameters(graph)}"
            self._report = replace(self._report, summary=summary)
            report = f"no snapshot yet at {self._name}\n\nwrite it with: {printable(self._accept)}"
        else:
            verbosity = self._item.config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS)
            report = terminal.render(self._local(self._report), verbosity, self._accept)
        if not pending.under_ci():
            try:
                self._record_again(graph)
                pending.write_pending(self._path, text, self._stored)
            except CaptureError as error:
                report += f"\n\nbut note that {str(error).partition(chr(10))[0]}"
            except (SnapshotError, OSError):
                pass  # A read-only checkout still gets its report.
        pytest.fail(defused(report), pytrace=False)


def _parameters(graph: Graph) -> str:
    return count(graph._snapshot.graph.parameter_count(), "parameter")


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
