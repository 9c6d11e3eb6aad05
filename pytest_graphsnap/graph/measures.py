"""What `init=`, `cost=`, `compile=` and `ignore=` record beside the graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from .node import Source
from .paths import covers, matches
from .starts import Start


@dataclass(frozen=True, slots=True)
class Usage:
    """What a module costs, its submodules included."""

    flops: int = 0
    #: The most bytes of activations, made inside one call of it, that are alive at once.
    peak: int = 0
    #: How often the host waits for a tensor's values.
    syncs: int = 0
    #: The bytes of results that nothing uses.
    dropped: int = 0


@dataclass(frozen=True, slots=True)
class Break:
    """A place where torch.compile ends a graph. In a stack of layers, only the first is named."""

    module: str
    #: The text of the user's line.
    code: str
    #: In Dynamo's words, which change between releases.
    reason: str
    #: Known only in a live run.
    source: Source | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Compilation:
    breaks: tuple[Break, ...]
    #: How many compiled graphs one call runs.
    graphs: int


@dataclass(frozen=True, slots=True)
class Called:
    """What the rest of the model does with an ignored module."""

    times: int
    #: How many of the calls are under `no_grad`.
    no_grad: int
    #: The arguments as text, with a placeholder for each tensor. It is compared as a whole.
    arguments: str
    #: The subscripts of the parts that are read, if the output is more than one tensor.
    taken: frozenset[str]


@dataclass(frozen=True, slots=True)
class Measures:
    """The measures of one run. Each is None unless it was asked for."""

    #: By parameter.
    init: Mapping[str, Start] | None = None
    #: By module.
    cost: Mapping[str, Usage] | None = None
    compile: Compilation | None = None
    #: By ignored module.
    calls: Mapping[str, Called] | None = None

    def within(self, globs: Sequence[str]) -> Measures:
        """Return the part that a focus covers. Compiled graphs span modules, so they count as 0."""
        init = self.init and {p: start for p, start in self.init.items() if matches(p, globs)}
        cost = self.cost and {p: usage for p, usage in self.cost.items() if covers(p, globs)}
        compiled = self.compile and Compilation(
            tuple(one for one in self.compile.breaks if covers(one.module, globs)), 0
        )
        return replace(self, init=init, cost=cost, compile=compiled)
