"""The graph: what one run of a model computed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum

from .digest import DRAWN, Digest
from .node import Node, Source
from .paths import parent_of, with_parents
from .types import TensorType, Type, part_of, tensors_in
from .values import Ref, State, Value


class Origin(StrEnum):
    """How the call reached a tensor that is not the model's own. It is never compared."""

    #: Through the argument that its path begins with.
    PASSED = "passed"
    #: In any other way, as through a global variable.
    MET = "met"


@dataclass(frozen=True, slots=True)
class Shared:
    """Where a tensor lies in the memory of another."""

    path: str
    #: In bytes, from the other's first element.
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Entry:
    """A row of the state table.

    `kind` is "param" or "buffer" (both checkpointed), "const" (a non-persistent buffer or a plain
    attribute), "extra" (another key of the checkpoint), or "part" (a piece of what the checkpoint
    holds under one key, such as a packed weight's scales). Values are compared by `digest`.
    """

    kind: str
    type: TensorType | None = None
    frozen: bool = False
    #: If the tensor has several names, and this is not the first: the first.
    tied: str = ""
    #: A trainable parameter that the backward pass did not reach.
    unreached: bool = False
    #: Set for constants that are not on the meta device, and for the buffers that the run reads,
    #: except running statistics.
    digest: Digest | None = None
    #: A parameter or a persistent buffer that `state_dict()` leaves out.
    unsaved: bool = False
    _: KW_ONLY
    origin: Origin | None = None
    #: Its type in the checkpoint, if a hook changes that.
    saved_as: TensorType | None = None
    #: Set if it lies in another tensor's memory. Such a constant has no digest.
    shares: Shared | None = None
    #: It is unsaved or extra in a model with wrappers, where format 1 did not look. Not compared.
    wrapped: bool = False
    #: A module above it has code of its own that may map a checkpoint's keys. Not compared.
    load_hook: bool = False

    @property
    def saved(self) -> bool:
        """Whether the checkpoint holds it."""
        return self.kind != "const" and not self.unsaved

    @property
    def fixed(self) -> bool:
        """Whether the code defines its values. Otherwise it is state, and may hold any."""
        return self.digest != DRAWN and (self.kind == "const" or self.digest is not None)

    @property
    def unknown(self) -> bool:
        """Whether it is a constant whose values are not compared."""
        return self.kind == "const" and self.digest is None and self.shares is None


@dataclass(frozen=True, slots=True)
class Argument:
    """An argument of the call. `plain` is the text of a number or flag that is baked in."""

    name: str
    keyword: bool = False
    plain: str = ""


@dataclass(frozen=True, slots=True)
class Gap:
    """Work that capture could not see."""

    node: str
    module: str
    reason: str
    #: Known only in a live run.
    source: Source | None = field(default=None, compare=False)

    def __str__(self) -> str:
        line = " ({}:{})".format(*self.source) if self.source else ""
        return f"{self.module or '(model)'}: {self.reason}{line}"


@dataclass(frozen=True, repr=False)
class Graph:
    """The operations of one run, in canonical order."""

    #: Inputs first, one "return" last, and each node after those that it reads.
    nodes: tuple[Node, ...]
    arguments: tuple[Argument, ...] = ()
    state: Mapping[str, Entry] = field(default_factory=dict)
    #: The `split_bias` with which this object was made canonical. `replace` resets it to None.
    canonical_with: bool | None = field(default=None, init=False, compare=False)

    def __repr__(self) -> str:
        return f"<graph of {len(self.nodes)} nodes>"

    def mapped(self, change: Callable[[Node], Node]) -> Graph:
        """Return the graph with `change` applied to each node."""
        return replace(self, nodes=tuple(map(change, self.nodes)))

    def gaps(self) -> tuple[Gap, ...]:
        return tuple(
            Gap(node.name, node.module, str(node.args[0]) if node.args else "", node.source)
            for node in self.nodes
            if node.op == "gap" or node.op == "escape"
        )

    def type_of(self, value: Value) -> Type:
        if type(value) is Ref:
            return part_of(self.nodes[value.index].type, value.item)
        entry = self.state.get(value.path) if type(value) is State else None
        return entry.type if entry else None

    def modules(self) -> set[str]:
        """Return the path of each module that holds state or runs an operation."""
        paths = {node.module for node in self.nodes} | {
            parent_of(path) for path, entry in self.state.items() if entry.kind != "part"
        }
        return with_parents(paths)

    def parameter_sizes(self) -> dict[str, int]:
        """Return the number of elements of each parameter. A tied one is listed once."""
        found: dict[str, tuple[str, int]] = {}
        for path, e in self.state.items():
            if e.kind == "param" and e.type and e.tied not in found:
                found[e.tied or path] = (path, e.type.numel)
        return dict(found.values())

    def parameter_count(self) -> int:
        return sum(self.parameter_sizes().values())


def elements_in(state: Mapping[str, Entry], nodes: Iterable[Node]) -> int:
    """Return how many elements a graph's own tensors and the results of its nodes hold."""
    types = (*(entry.type for entry in state.values()), *(node.type for node in nodes))
    return sum(tensor.numel for one in types for tensor in tensors_in(one))
