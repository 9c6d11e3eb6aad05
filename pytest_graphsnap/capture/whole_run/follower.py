"""Follows the values of a running program. The watcher and the line tracer call it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn

from ...graph.run_trace import Moment, Role, Shown
from ..intercept.session_patches import without_compiling
from ..model import walk
from ..model.holdings import unwrap
from ..pytorch import frames
from .program_hooks import ProgramHooks
from .projections import fingerprint, has_values
from .shown_values import returned_by, shown_by
from .windows import FollowedRun, TraceSink, Windows

__tracebackhide__ = True
#: A window closes after so many calls of one kind.
_MOST_CALLS = 8
#: `--max-calls` waits for so many calls for the step that has begun.
_MOST_IN_A_STEP = 256
_MOST_OUTPUTS, _MOST_SETTLED = 16, 1_024


class Lines(Protocol):
    """What tells the follower of each line of the project that runs for the first time."""

    calls_with_new_lines: int

    def project_file(self, file: str) -> str | None:
        """Return a file's name in the project, or None if it is no part of that."""

    def pause(self, paused: bool) -> None: ...


class Follower:
    def __init__(
        self, sink: TraceSink, lines: Lines, seed: int | None, starts: bool = False
    ) -> None:
        """With a `seed`, draws and initial weights are replaced by common ones.

        With `starts`, the distributions of the program's own initial weights are noted.
        """
        self._lines, self._starts = lines, starts
        self.windows = Windows(sink, lines.project_file, seed)

    @contextmanager
    def following(self) -> Iterator[None]:
        draws = self.windows.draws
        with (
            without_compiling(),
            ProgramHooks(self.windows, self._lines.pause).installed(),
            draws.steering() if draws else nullcontext(),
        ):
            try:
                self.new_line()
                yield
            finally:
                self.windows.finish()

    def is_in_a_step(self) -> bool:
        return 0 < self.windows.run.calls_in_step < _MOST_IN_A_STEP

    def is_training(self) -> bool:
        return self.windows.run.settings.has_optimizer()

    def modes(self) -> int:
        """Return how many of the dispatch modes in force are ours."""
        return int(self.windows.run.mode.is_on_the_stack())

    def new_line(self, frame: FrameType | None = None) -> Moment:
        """Callback for a line of the project that runs for the first time."""
        if not self.windows.is_busy and self.windows.is_our_thread():
            with self.windows.working() as run:
                self.windows.open()
                run.settled.clear()
                if frame:
                    self._show(frame, frame.f_lineno, shown_by(frame))
        return Moment(self.windows.run.log.step, self.windows.run.log.count)

    def first_return(self, frame: FrameType, result: Any) -> None:
        """Callback for a function of the project that returns to a library for the first time."""
        if not self.windows.is_busy and self.windows.is_our_thread():
            with self.windows.aside():
                self._show(frame, frame.f_code.co_firstlineno, returned_by(frame, result))

    def _show(self, frame: FrameType, line: int, found: Iterator[tuple[str, torch.Tensor]]) -> None:
        run = self.windows.run
        if run.mode.has_seen_a_model and not run.mode.in_model:
            source = self._lines.project_file(frame.f_code.co_filename) or "", line
            run.piece.shown += [Shown(run.log.step, source, n, fingerprint(t)) for n, t in found]

    def call(self, module: nn.Module, kind: Hashable, forward: Callable[[], Any]) -> Any:
        """Run an outermost call of a model, and note its output."""
        with self.windows.working() as run:
            self._meet(run, module)
            run.settings.calling_model(run.stack)
            if run.calls_in_step or (torch.is_grad_enabled() and self.is_training()):
                run.calls_in_step += 1
            run.calls[id(module), kind] += 1
            if run.calls[id(module), kind] > _MOST_CALLS:
                self.windows.close(finished=False)
        run.mode.in_model = run.mode.has_seen_a_model = True
        key, before = (id(module), kind), self._lines.calls_with_new_lines
        self._lines.pause(key in run.settled)
        try:
            output = forward()
        finally:
            run.mode.in_model = False
            self._lines.pause(False)
        if before == self._lines.calls_with_new_lines and len(run.settled) < _MOST_SETTLED:
            run.settled.add(key)
        if run.mode.is_on:
            with self.windows.working():
                tensors = [each for _, each in walk.tensors(output) if has_values(each)]
                for tensor in tensors[:_MOST_OUTPUTS]:
                    run.log.mark(run.log.value_of(tensor, run.log.frames()), Role.OUTPUT)
        return output

    def _meet(self, run: FollowedRun, module: nn.Module) -> None:
        """Name the parameters of a model that is new, and give them their common values."""
        self.windows.finish_at_exit()
        if module in run.models:
            return
        model = unwrap(frames.calling_model(module) or module)
        run.models[module] = None
        for name, parameter in list(run.weights.name(model)):
            if self._starts:
                run.piece.starts[name] = run.weights.start(parameter)
            if draws := self.windows.draws:
                with draws.natively():
                    run.log.forget(run.weights.replace(name, parameter))
