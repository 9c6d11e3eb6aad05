"""What is known of the models of one test or script, and where their snapshots go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import GraphsnapError
from ...graph.node import Source
from ...graph.snapshot import Snapshot
from ..model.holdings import unwrap
from ..pytorch import frames
from .call_kinds import CallKind, identity_of

#: How many snapshots of one scope may have the same name.
MOST_SNAPSHOTS = 16
_DIRECT = (
    "a method of it is called directly, so outside a training step only the calls of its modules "
    "are recorded"
)


class Sink(Protocol):
    """Takes the snapshots, and the reasons why some calls have none."""

    def scope(self) -> Hashable:
        """Return what is running now, such as a test. Each scope is recorded on its own."""

    def seeded(self) -> bool:
        """Return whether the program has set a seed."""

    def store(self, scope: Any, name: str, snapshot: Snapshot) -> None: ...

    def skip(self, scope: Any, name: str, reason: str, unless_stored: bool = False) -> None: ...

    def lost(self, scope: Any, reason: str) -> None:
        """Note that a training step could not be recorded, so that no comparison can pass."""

    def resized(self, scope: Any, name: str) -> None:
        """Note that the calls under this name have several sizes."""

    def later(self, scope: Any, name: str, news: str) -> None:
        """Note what has become of an optimizer since its step was recorded."""

    def end_if_enough(self, calls: int) -> None:
        """End the process or the test if it has made `--max-calls` model calls."""


@dataclass(eq=False)
class WatchedModel:
    name: str
    #: The kinds that were recorded on their own, with their sizes, or None once those differed.
    called: dict[CallKind, Hashable] = field(default_factory=dict)
    #: Those that were recorded in a step, each with the ids of the optimizers at that time.
    stepped: set[tuple[CallKind, frozenset[int]]] = field(default_factory=set)
    optimizers: frozenset[Optimizer] = frozenset()
    #: How many optimizers the process had made when those were looked for.
    known: int = 0
    #: Whether a backward pass has followed one of its calls, outside a recorded step.
    differentiated: bool = False

    def in_a_step(self, kind: CallKind) -> tuple[CallKind, frozenset[int]]:
        return kind, frozenset(map(id, self.optimizers))


class Scope:
    def __init__(self, sink: Sink, key: Hashable) -> None:
        self.sink, self.key, self.calls = sink, key, 0
        #: The models that were called with gradients since the last backward pass.
        self.pending: set[WatchedModel] = set()
        #: The optimizers whose closure was recorded.
        self.closures: Any = WeakIdKeyDictionary()
        #: Where `backward` was called from, in a step or since one began.
        self.sites: set[tuple[Source, ...]] = set()
        #: The optimizers that have stepped since a step began, each with its `OptimizerHistory`.
        self.histories: Any = WeakIdKeyDictionary()
        #: The calls without gradients that have run outside a step, since the last one ended.
        self.calls_before_step: set[tuple[WatchedModel, CallKind]] = set()
        self._listed: set[tuple[str, str, bool]] = set()
        self._models: Any = WeakIdKeyDictionary()
        self._alike: dict[Hashable, WatchedModel] = {}
        self._names: Counter[str] = Counter()

    def model(self, module: nn.Module) -> WatchedModel | None:
        """Return what is known of a module, or None if it only transforms a loader's data."""
        if module not in self._models:
            weightless = next(module.parameters(), None) is None
            is_a_transform = weightless and frames.loading_data()
            self._models[module] = None if is_a_transform else self._new_model(module)
        model: WatchedModel | None = self._models[module]
        return model

    def _new_model(self, module: nn.Module) -> WatchedModel:
        if (owner := frames.calling_model(module)) is not None:
            self.skip(type(owner).__name__, _DIRECT)
            path = next(path for path, each in owner.named_modules() if each is module)
            return WatchedModel(f"{type(owner).__name__}.{path}")
        model, identity = WatchedModel(type(unwrap(module)).__name__), identity_of(module)
        return self._alike.setdefault(identity, model) if identity else model

    def has_room(self, name: str) -> bool:
        """Count one more snapshot of this name, and return whether it may be recorded."""
        self._names[name] += 1
        if self._names[name] == MOST_SNAPSHOTS + 1:
            self.skip(name, f"only the first {MOST_SNAPSHOTS} such calls are recorded")
        return self._names[name] <= MOST_SNAPSHOTS

    def store(self, name: str, snapshot: Snapshot) -> None:
        self.sink.store(self.key, name, snapshot)

    def skip(self, name: str, reason: str, unless_stored: bool = False) -> None:
        if (name, reason, unless_stored) not in self._listed:
            self._listed.add((name, reason, unless_stored))
            self.sink.skip(self.key, name, reason, unless_stored)

    @contextmanager
    def listing_errors(self, name: str, is_a_step: bool = False) -> Iterator[None]:
        """List an error of ours as the reason why `name` is not recorded, and go on."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, GraphsnapError) else repr(error)
            self.skip(name, reason)
            if is_a_step:
                self.sink.lost(self.key, f"{name}, since {reason}")
