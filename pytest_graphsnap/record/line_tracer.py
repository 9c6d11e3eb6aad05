"""Runs in each process of a checkout, and reports each line of the project when it first runs.

coverage.py cannot call back on a line, and the follower of values has to hear of one at once.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from . import journal
from .journal import Entry, What

#: Stands among a function's lines for its first return.
_RETURN = -1


class LineTracer:
    def __init__(self, copy: Path, journals: str) -> None:
        self._copy, self._journals = copy, journals
        self._names: dict[str, str | None] = {}
        #: By the id of a code object, which is kept alive: its lines that have not run.
        self._waiting: dict[int, tuple[set[int], CodeType]] = {}
        #: Counts the calls of functions that have a line which has not run yet.
        self.calls_with_new_lines = 0
        #: Called on each new line. It returns the `Moment` of the run.
        self.on_new_line: Callable[[FrameType], tuple[int, int]] = lambda _: (0, 0)
        #: Called when a function first returns, if that is to code outside the project.
        self.on_first_return: Callable[[FrameType, Any], None] = lambda *_: None

    def start(self) -> None:
        names, project_file = self._names, self.project_file

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            # This runs for every Python call of the program, so the usual way out comes first.
            if names.get(frame.f_code.co_filename, "") is None:
                return None
            return (
                self._tracer_for(frame.f_code) if project_file(frame.f_code.co_filename) else None
            )

        self._on_call = on_call
        threading.settrace(on_call)
        sys.settrace(on_call)

    def sparing_imports(self, execute: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        """Wrap a loader's `exec_module`, so that libraries are imported at full speed."""

        def exec_module(loader: Any, module: Any) -> None:
            before = sys.gettrace()
            wanted = self._on_call if self.project_file(loader.path) else None
            if before not in (None, self._on_call):
                return execute(loader, module)
            sys.settrace(wanted)
            try:
                execute(loader, module)
            finally:
                if sys.gettrace() is wanted:
                    sys.settrace(before)

        return exec_module

    def pause(self, paused: bool) -> None:
        """Stop or resume tracing in this thread. Under a trace function all Python is slower."""
        if sys.gettrace() in (None, self._on_call):
            sys.settrace(None if paused else self._on_call)

    def is_running(self) -> bool:
        """Return False if a debugger or coverage.py has taken the trace function over."""
        return sys.gettrace() is self._on_call

    def project_file(self, file: str) -> str | None:
        """Return git's name for a file of the project, or None for any other file."""
        if file not in self._names:
            path = Path(os.path.realpath(file))
            inside = path.is_relative_to(self._copy) and "site-packages" not in path.parts
            is_source = inside and path.suffix == ".py"
            self._names[file] = path.relative_to(self._copy).as_posix() if is_source else None
        return self._names[file]

    def _tracer_for(self, code: CodeType) -> Any:
        if id(code) not in self._waiting:
            lines = {line for _, _, line in code.co_lines() if line}
            if code.co_name != "<module>" and len(lines) > 1:
                lines.discard(code.co_firstlineno)  # A `def` line runs outside its function.
            self._waiting[id(code)] = lines | {_RETURN}, code
        waiting, _ = self._waiting[id(code)]

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if frame.f_lineno in waiting and event == "line":
                waiting.discard(frame.f_lineno)
                text = " ".join(map(str, (frame.f_lineno, *self.on_new_line(frame))))
                name = self._names[code.co_filename] or ""
                journal.add(self._journals, Entry(What.LINE, name, text))
            elif event == "return" and _RETURN in waiting:
                waiting.discard(_RETURN)
                if frame.f_back and not self.project_file(frame.f_back.f_code.co_filename):
                    self.on_first_return(frame, argument)
            return on_line

        self.calls_with_new_lines += bool(waiting)
        return on_line if waiting else None


def library_folders() -> tuple[str, ...]:
    """Return the folders of Python's own modules and of installed packages, as prefixes."""
    installed = (entry for entry in sys.path if str(entry).endswith("site-packages"))
    return tuple(os.path.join(each, "") for each in (os.path.dirname(os.__file__), *installed))


#: This process's tracer, if it runs in a checkout.
active: LineTracer | None = None


def start(copy: Path, journals: str) -> None:
    global active
    active = LineTracer(copy, journals)
    active.start()
    SourceFileLoader.exec_module = active.sparing_imports(SourceFileLoader.exec_module)  # type: ignore[method-assign, assignment]
