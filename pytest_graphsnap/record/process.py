"""Runs in each process of the command: names what is recorded, and writes it to the journal."""

from __future__ import annotations

import multiprocessing
import os
import sys
import threading
import traceback
from contextlib import ExitStack
from functools import cached_property
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from ..capture.distributed.world import real_rank
from ..capture.live.rank_calls import before_collectives
from ..capture.live.watcher import Watcher
from ..capture.pytorch.frames import is_users
from ..capture.pytorch.patch_table import Target, patched
from ..capture.restore.random_state import initial_seed, seed_everything
from ..capture.whole_run.follower import Follower
from ..graph.run_trace import RunTrace
from ..graph.snapshot import Snapshot
from ..store.files import shown
from ..text.write import write
from . import journal, line_tracer, redirect
from .journal import Entry, Orders, What

Scope = tuple[str, ...]
_UNTIL_EXIT = ExitStack()
#: So many collectives of each process group are held against those of the other ranks.
_MOST_COLLECTIVES = 2_000


def start() -> None:
    orders = Orders.given()
    if orders.seed is not None:
        seed_everything(orders.seed + (_launched_rank() or 0))
    process = _Process(orders)
    if tracer := line_tracer.active:
        seed = orders.seed if orders.common_draws else None
        process.follower = follower = Follower(process, tracer, seed, orders.starts)
        _UNTIL_EXIT.enter_context(follower.following())
        tracer.on_new_line, tracer.on_first_return = follower.new_line, follower.first_return
    _UNTIL_EXIT.enter_context(patched({Target.SAVE: redirect.audited}))
    _UNTIL_EXIT.enter_context(before_collectives(process.collective))
    _UNTIL_EXIT.enter_context(Watcher(process, process.follower).watching())


class _Process:
    def __init__(self, orders: Orders) -> None:
        self._orders, self._seed, self._ending = orders, initial_seed(), False
        self.follower: Follower | None = None
        #: For each process group: how many collectives it has had, and the line of the latest.
        self._groups: dict[str, tuple[int, str]] = {}
        self._rank: int | None = None

    def scope(self) -> Scope:
        """Return the script, or under pytest the file and its running test or shared fixture."""
        running, _, phase = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")
        if not running:
            return self._script
        file, _, test = ((phase != "(call)" and _shared_fixture()) or running).partition("::")
        return file.removesuffix(".py"), test

    @cached_property
    def _script(self) -> Scope:
        spec = getattr(sys.modules["__main__"], "__spec__", None)
        script = Path(os.path.abspath(sys.argv[0]))
        if spec or not script.is_file():
            return (spec.name.removesuffix(".__main__") if spec else "command",)
        inside = script.is_relative_to(self._orders.start)
        name = script.relative_to(self._orders.start).as_posix() if inside else script.name
        return (name.removesuffix(".py"),)

    def seeded(self) -> bool:
        return initial_seed() != self._seed

    def _add(
        self, what: What, scope: Scope, name: str = "", text: str = "", lines: Any = ()
    ) -> None:
        rank = _launched_rank() if (real := real_rank()) is None else real
        process = " ".join([*sys.argv[1:], multiprocessing.current_process().name])
        entry = Entry(what, name, text, scope, rank, self.seeded(), process, lines)
        journal.add(self._orders.folder, entry)

    def store(self, scope: Scope, name: str, snapshot: Snapshot) -> None:
        located = ((node, *node.source) for node in snapshot.graph.nodes if node.source)
        lines = [
            (n.module, n.op, own, at) for n, file, at in located if (own := self.project_file(file))
        ]
        self._add(What.SNAPSHOT, scope, name, write(snapshot), lines)
        redirect.report_imports()

    def skip(self, scope: Scope, name: str, reason: str, unless_stored: bool = False) -> None:
        self._add(What.PUT_OFF if unless_stored else What.NOT_RECORDED, scope, name, reason)

    def resized(self, scope: Scope, name: str) -> None:
        self._add(What.RESIZED, scope, name)

    def later(self, scope: Scope, name: str, news: str) -> None:
        self._add(What.LATER, scope, name, news)

    def project_file(self, file: str) -> str | None:
        return line_tracer.active.project_file(file) if line_tracer.active else None

    def traced(self, scope: Scope, piece: RunTrace) -> None:
        self._add(What.TRACE, scope, str(os.getpid()), piece.text())
        if piece.ended and line_tracer.active and not line_tracer.active.is_running():
            self.skip(scope, "which lines ran", "another tool, such as coverage.py, traces them")

    def lost(self, scope: Scope, reason: str) -> None:
        self._add(What.LOST, scope, "::".join(scope), reason)

    def collective(self, group: str, call: str) -> None:
        if not self._groups:
            Finalize(None, self._leave_groups, exitpriority=99)
        count, _ = self._groups.get(group, (0, ""))
        if count < _MOST_COLLECTIVES:
            line, self._rank = self._calling_line(), real_rank()
            self._groups[group] = count + 1, line
            entry = Entry(What.COLLECTIVE, call, line, rank=self._rank, process=group)
            journal.add(self._orders.folder, entry, suffix=journal.RANKS)

    def _calling_line(self) -> str:
        """Return the innermost line that is no library's, as `file:number`."""
        lines = ((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None))
        own = (each for each in lines if is_users(each[0]) and "site-packages" not in each[0])
        file, number = next(own, ("a library", 0))
        return f"{shown(Path(file), Path(self._orders.start))}:{number}" if number else file

    def _leave_groups(self) -> None:
        """Tell that this rank has ended by itself, so that a peer which still waits is reported."""
        if self._ending or hasattr(sys, "last_value"):
            return
        for group, (count, line) in self._groups.items():
            if count < _MOST_COLLECTIVES:
                entry = Entry(What.ENDED, text=line, rank=self._rank, process=group)
                journal.add(self._orders.folder, entry, suffix=journal.RANKS)

    def end_if_enough(self, calls: int) -> None:
        """End the process at `--max-calls`. Under pytest end only the test, so that others run."""
        if self._orders.max_calls is None or calls < self._orders.max_calls:
            return
        self._add(What.ENDED, self.scope())
        if self.follower:
            self.follower.windows.finish(cut_short=True)
        main = threading.current_thread() is threading.main_thread()
        pytest: Any = sys.modules.get("pytest")
        if main and pytest and "PYTEST_CURRENT_TEST" in os.environ and _pytest_is_calling():
            raise pytest.skip.Exception("graphsnap: --max-calls was reached")
        if main and not self._ending:
            self._ending = True
            raise SystemExit(0)
        for stream in filter(None, (sys.stdout, sys.stderr)):  # The program has caught that.
            stream.flush()
        os._exit(0)


def _launched_rank() -> int | None:
    """Return the rank that torchrun names, which is known before the process group exists."""
    rank, several = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1") != "1"
    return int(rank) if several and rank.isdecimal() else None


def _variables_of_pytest() -> list[dict[str, Any]]:
    """Return the local variables of each of pytest's frames on the stack, innermost first."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return [f.f_locals for f in stack if f.f_globals.get("__name__", "").startswith("_pytest.")]


def _pytest_is_calling() -> bool:
    """Return whether pytest is on the stack. A test's child inherits only its name."""
    return bool(_variables_of_pytest())


def _shared_fixture() -> str | None:
    """Return the name of the fixture being set up, if several tests share it."""
    request: Any = next((v["request"] for v in _variables_of_pytest() if "request" in v), None)
    if getattr(request, "scope", "function") == "function":
        return None
    node, number = request.node.nodeid or "session", getattr(request, "param_index", 0)
    return f"{node}::{request.fixturename}" + (f"[{number}]" if number else "")
