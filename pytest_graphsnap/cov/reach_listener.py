"""Listens to a session, and notes what its recording reaches."""

from __future__ import annotations

import sys
from collections.abc import Sequence, Sized
from contextlib import AbstractContextManager
from functools import cache

from ..capture.listener import Listener, ModuleCall
from ..capture.pytorch import private
from ..capture.tape.tape import Tape
from ..graph.paths import covers, join, lineage, matches, parent_of, relative
from ..graph.snapshot import Recording
from ..graph.values import State
from . import neutral
from .reach import Member, Neutral, Reach, Setting
from .tracer import Tracer


class ReachListener(Listener):
    """What is outside `focus`, or within `ignore`, runs but is not pinned, so it does not count."""

    def __init__(
        self, tracer: Tracer, total: Reach, focus: Sequence[str], ignore: Sequence[str], tape: Tape
    ) -> None:
        self._tracer, self._total, self._tape = tracer, total, tape
        self._pinned = cache(
            lambda path: (not focus or covers(path, focus)) and not covers(path, ignore)
        )
        self._ignore = ignore
        self._reach = Reach()
        self._called: set[str] = set()
        #: The sequence numbers of the autograd nodes that ignored modules made.
        self._ignored_nodes: list[range] = []
        self._entered_at: list[int] = []

    def observing(self) -> AbstractContextManager[None]:
        return self._tracer.tracing(self._counts, self._reach.lines)

    differentiating = observing

    def follows(self, path: str, caller: str) -> bool:
        return self._pinned(path) or covers(path, self._ignore)

    def entered(self, call: ModuleCall) -> None:
        if self._pinned(call.path):
            self._called.add(call.path)
        else:
            self._entered_at.append(private.next_sequence_number())

    def left(self, call: ModuleCall, output: object) -> None:
        if not self._pinned(call.path):
            now = private.next_sequence_number()
            self._ignored_nodes.append(range(self._entered_at.pop(), now))

    def _counts(self) -> bool:
        """Return whether the running code is pinned.

        A backward function, or a tensor's hook, belongs to the module that made its node.
        """
        if self._ignored_nodes and (node := private.current_autograd_node()) is not None:
            number = private.sequence_number(node)
            if any(number in made for made in self._ignored_nodes):
                return False
        return self._pinned(self._tape.position.module)

    def recorded(self, recording: Recording) -> None:
        holdings, graphs = self._tape.holdings, filter(None, (recording.forward, recording.joint))
        nodes = [node for graph in graphs for node in graph.nodes if self._pinned(node.module)]
        read = {o.path for node in nodes for o in node.operands if type(o) is State}
        read = {path for path in read if not matches(path, self._ignore)}
        # Whatever is shared is used under all its names.
        read.update(*(paths for _, paths in holdings.held.values() if read.intersection(paths)))
        ran = self._called | {node.module for node in nodes} | set(map(parent_of, read))
        ran.update(*(paths for _, paths in holdings.modules.values() if ran.intersection(paths)))
        ran = {"", *(above for path in ran for above in lineage(path))}
        model = _Model(self._tape, self._tracer)
        self._note_members(model, recording, ran | read)
        self._note_settings(model, recording, ran)
        self._note_unused(recording)
        self._total.add(self._reach)

    def _note_unused(self, recording: Recording) -> None:
        reach = self._reach
        pinned = {node.source for node in self._tape.nodes if self._pinned(node.module)}
        for source, used in neutral.results_used(self._tape.nodes).items():
            if source in pinned and self._tracer.measures(source[0]):
                # What leads to a step's loss is used by its backward pass.
                found = reach.telling if used or recording.step else reach.neutral
                found.add(Setting(Neutral.UNUSED, source))

    def _note_members(self, model: _Model, recording: Recording, used: set[str]) -> None:
        reach = self._reach
        modules = [path for path, module in model.modules.items() if not _is_empty(module)]
        parameters = [path for path, entry in recording.state.items() if entry.kind == "param"]
        for paths, idle in ((modules, reach.idle_modules), (parameters, reach.idle_parameters)):
            for path in paths:
                if path and parent_of(path) in used and (member := model.member(path)):
                    (reach.used if path in used else idle).add(member)

    def _note_settings(self, model: _Model, recording: Recording, ran: set[str]) -> None:
        reach = self._reach
        for path, module in model.modules.items():
            # A dropout that is never called may lend its rate to a fused attention.
            if self._pinned(path) and (path in ran or parent_of(path) in ran):
                for name, kind, hides in neutral.in_attributes(module):
                    if member := model.member(join(path, name)):
                        (reach.neutral if hides else reach.telling).add(Setting(kind, member))
        for path, source, kind, hides in neutral.in_operations(recording.forward.nodes):
            # In one of torch's modules, the line is only that of its call.
            torchs = path and type(model.modules.get(path)).__module__.startswith("torch.")
            if self._pinned(path) and self._tracer.measures(source[0]) and not torchs:
                (reach.neutral if hides else reach.telling).add(Setting(kind, source))


class _Model:
    """A model's modules by path, and which of them are the package's."""

    def __init__(self, tape: Tape, tracer: Tracer) -> None:
        self.modules = {path: m for m, paths in tape.holdings.modules.values() for path in paths}
        kinds = {type(module) for module in self.modules.values()}
        self._ours = {
            kind: next((base for base in kind.__mro__ if tracer.measures(_file_of(base))), None)
            for kind in kinds
        }

    def member(self, path: str) -> Member | None:
        """Name something from the nearest module above it whose class the package defines."""
        for above in reversed(["", *lineage(parent_of(path))]):
            if above in self.modules and (kind := self._ours[type(self.modules[above])]):
                return Member(kind.__module__, kind.__name__, relative(path, above))
        return None


def _file_of(kind: type) -> str:
    return getattr(sys.modules.get(kind.__module__), "__file__", None) or ""


def _is_empty(module: object) -> bool:
    """Whether it is a container with nothing in it, which a model has no reason to call."""
    return isinstance(module, Sized) and type(module).__module__.startswith("torch.") and not module
