"""Has coverage.py note the lines that run, beside whatever else traces the process.

A thread has one trace function. For the time of a run, ours hands each event to the one before it,
such as pytest-cov's, so that one's lines, branches and contexts stay what they would have been.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

from . import coverage_private

__tracebackhide__ = True


class Tracer:
    def __init__(self, files: frozenset[str]) -> None:
        #: Whether a name that Python has for a file leads to one of `files`.
        self.measures = cache(lambda name: os.path.realpath(name) in files)
        # Without `include`, coverage.py leaves installed packages out.
        self._coverage = coverage_private.new_coverage(include="*")
        # Its sys.monitoring core reports a line only once, and not through a trace function.
        self._coverage.set_option("run:core", "ctrace")
        self._coverage.set_option("run:disable_warnings", ["no-data-collected", "no-ctracer"])
        # This sets the folder that all of coverage.py names files from, so no test may precede it.
        self._coverage.get_data()

    @contextmanager
    def tracing(self, counts: Callable[[], bool], lines: set[tuple[str, int]]) -> Iterator[None]:
        """Add to `lines` those of each function that begins while `counts` says yes."""
        theirs, for_threads = sys.gettrace(), threading.gettrace()
        # A tracer keeps a stack, so it has to go and come back in one frame: this one.
        sys.settrace(None)
        try:
            with coverage_private.unaware_of_others(), self._coverage.collect():
                ours = sys.gettrace()
                threading.settrace(for_threads)  # What another thread computes is not recorded.
                sys.settrace(_shared(ours, theirs, lambda file: self.measures(file) and counts()))
                try:
                    yield
                finally:
                    sys.settrace(ours)
            lines.update(self._taken())
        finally:
            sys.settrace(None)
            threading.settrace(for_threads)
            sys.settrace(theirs)

    def _taken(self) -> list[tuple[str, int]]:
        data = self._coverage.get_data()
        files = data.measured_files()
        ours = filter(self.measures, files)  # It has also seen itself start and stop.
        lines = [(file, line) for file in ours for line in data.lines(file) or ()]
        data.purge_files(files)
        return lines


def _shared(ours: Any, theirs: Any, wanted: Callable[[str], bool]) -> Any:
    """Return a trace function that shows `theirs` every frame, and `ours` those of wanted files."""

    def begin(frame: FrameType, event: str, value: Any) -> Any:
        local = theirs and theirs(frame, event, value)
        if wanted(frame.f_code.co_filename):
            frame.f_trace_lines = True  # They may have had no use for the lines of this file.
            local = _both(ours(frame, event, value), local)
        if sys.gettrace() is not begin:  # coverage.py's tracer installs itself when it is called.
            sys.settrace(begin)
        return local

    return begin


def _both(ours: Any, theirs: Any) -> Any:
    def step(frame: FrameType, event: str, value: Any) -> Any:
        ours(frame, event, value)
        theirs(frame, event, value)
        return step

    return step if ours and theirs else ours or theirs
