"""Compares two versions of a program as `graphsnap compare` does, but in this process."""

import runpy
import sys
import tempfile
import threading
from pathlib import Path

from pytest_graphsnap.capture.live.watcher import Watcher
from pytest_graphsnap.capture.restore.random_state import seed_everything
from pytest_graphsnap.capture.whole_run.follower import Follower
from pytest_graphsnap.graph.run_trace import RunTrace
from pytest_graphsnap.record import journal
from pytest_graphsnap.record.followed import followed
from pytest_graphsnap.record.line_tracer import LineTracer
from pytest_graphsnap.relations.runs.run_relation import RunRelation
from pytest_graphsnap.relations.runs.source_edits import SourceEdits
from tests.record.watching import Heard


class Pieces(Heard):
    def __init__(self):
        super().__init__()
        self.texts = []

    def store(self, scope, name, snapshot):
        pass

    def traced(self, scope, piece):
        self.texts.append(piece.text())


def follow(source, starts=False):
    """Return a program's trace, and the lines that ran."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder).resolve() / "train.py"
        script.write_text(source)
        tracer = LineTracer(script.parent, folder)
        sink, tracers = Pieces(), (sys.gettrace(), threading.gettrace())
        follower = Follower(sink, tracer, seed=1, starts=starts)
        seed_everything(1)
        with follower.following(), Watcher(sink, follower).watching():
            tracer.on_new_line, tracer.on_first_return = follower.new_line, follower.first_return
            tracer.start()
            try:
                runpy.run_path(str(script))
            finally:
                sys.settrace(tracers[0]), threading.settrace(tracers[1])
        assert not sink.losses
        return RunTrace.joined(sink.texts), followed([*journal.read(Path(folder))]).ran


def compared(old, new, starts=False, follow=follow):
    (was, old_ran), (now, new_ran) = follow(old, starts), follow(new, starts)
    edits = SourceEdits({"train.py": old}, {"train.py": new})
    return RunRelation(edits, old_ran, new_ran).compare(was, now, lambda: follow(f"{new}\n")[0])
