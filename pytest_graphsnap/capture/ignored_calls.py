"""Records how the modules of an `ignore=` are called. Their own nodes do not show that."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..graph.measures import Called
from ..graph.modes import NO_GRAD
from ..graph.paths import covers, parent_of, within
from ..graph.snapshot import Recording, Snapshot
from ..graph.syntax import value_text
from ..graph.values import Ref
from .listener import Listener, ModuleCall
from .model import walk
from .model.interface import path_text
from .session import in_every_session
from .tape.left_behind import plain_value
from .tape.tape import Tape

__tracebackhide__ = True
#: Arguments that take more characters than this are stored as a hash.
_LONGEST = 400
_DEPTH = 3


def with_calls(globs: Sequence[str], record: Callable[[], Snapshot]) -> Snapshot:
    """Run `record`, and add to its snapshot how the modules that match `globs` were called."""
    if not globs:
        return record()
    heard: list[dict[str, Called]] = []
    with in_every_session(partial(_IgnoredCalls, globs, heard.append)):
        snapshot = record()
    main, focus = snapshot.main, snapshot.options.focus
    rows = heard[0].items() if heard else ()  # The main recording is the first to be finished.
    calls = {path: one for path, one in rows if not focus or covers(parent_of(path), focus)}
    return snapshot.with_main(replace(main, measures=replace(main.measures, calls=calls or None)))


class _IgnoredCalls(Listener):
    def __init__(
        self, globs: Sequence[str], tell: Callable[[dict[str, Called]], object], tape: Tape
    ) -> None:
        self._globs, self._tell, self._tape = globs, tell, tape
        self._arguments: dict[str, list[str]] = defaultdict(list)
        self._no_grad: dict[str, int] = defaultdict(int)
        #: For each result: the module that returned it, and its subscript in that module's output.
        self._results: dict[Ref, list[tuple[str, str]]] = defaultdict(list)

    def follows(self, path: str, caller: str) -> bool:
        return covers(path, self._globs) and not covers(caller, self._globs)

    def entered(self, call: ModuleCall) -> None:
        # As the caller wrote them: the parameters' names and defaults are the module's own.
        text = partial(_text, self._tape)
        named = (f"{key}={text(call.kwargs[key])}" for key in sorted(call.kwargs))
        self._arguments[call.path].append(f"({', '.join([*map(text, call.args), *named])})")
        self._no_grad[call.path] += NO_GRAD in self._tape.position.modes()

    def left(self, call: ModuleCall, output: Any) -> None:
        for steps, tensor in walk.tensors(output):
            if steps and isinstance(ref := self._tape.known(tensor), Ref):
                self._results[ref].append((call.path, "".join(path_text("out", steps).split())))

    def recorded(self, recording: Recording) -> None:
        taken: dict[str, set[str]] = defaultdict(set)
        for node in self._tape.nodes:
            for ref in (o for o in node.operands if isinstance(o, Ref)):
                for path, way in self._results.get(ref, ()):
                    if not within(node.module, path):
                        taken[path].add(way)
        by_path = {
            path: Called(len(calls), self._no_grad[path], _joined(calls), frozenset(taken[path]))
            for path, calls in self._arguments.items()
        }
        self._tell(by_path)


def _joined(calls: list[str]) -> str:
    text = " ".join(calls if len(set(calls)) > 1 else calls[:1])
    return text if len(text) <= _LONGEST else hashlib.sha256(ascii(text).encode()).hexdigest()[:16]


def _text(tape: Tape, value: Any, depth: int = _DEPTH) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    if type(value) is list and (placeholder := tape.given.placeholder(value, None)):
        return value_text(placeholder, str)
    if type(value) is float and not 1e9 < value < 1e10:  # That range holds timestamps.
        return f"{value:.6g}"
    if depth and isinstance(value, list | tuple):
        return f"[{', '.join(_text(tape, item, depth - 1) for item in value)}]"
    if depth and isinstance(value, Mapping):
        items = (f"{_text(tape, k, 0)}: {_text(tape, v, depth - 1)}" for k, v in value.items())
        return f"{{{', '.join(sorted(items))}}}"
    return value_text(plain_value(value, tape), str)
