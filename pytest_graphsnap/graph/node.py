"""One operation of a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from .types import TensorType, Type
from .values import Operand, Value, collect_operands, substitute

#: The module calls around a node, outermost first: each a path and which call of it this is.
Calls: TypeAlias = tuple[tuple[str, int], ...]
#: A file and a line.
Source: TypeAlias = tuple[str, int]

#: Regions that change what an operation does. Autocast is "autocast:<dtype>".
NO_GRAD = "no_grad"
CUSTOM_GRAD = "custom_grad"
#: Regions of a joint graph, which say who ran an operation.
BACKWARD = "backward"
CUSTOM_BACKWARD = "custom_backward"
HOOK = "hook"
RECOMPUTE = "recompute"
#: Tags a joint graph's node whose arguments hold only for the values that were recorded.
VARIES = "value-dependent"
ROLES = frozenset({CUSTOM_BACKWARD, HOOK, RECOMPUTE})


@dataclass(frozen=True, slots=True)
class Node:
    """An operation. The public attributes are name, op, module, shape, dtype and source."""

    op: str
    args: tuple[Value, ...]
    kwargs: Mapping[str, Value]
    type: Type = None
    module: str = ""
    calls: Calls = ()
    modes: tuple[str, ...] = ()
    #: Facts that the operation's name does not tell: "random", "writes:1", "of:linear".
    tags: tuple[str, ...] = ()
    name: str = ""
    source: Source | None = field(default=None, compare=False)
    #: Follows a recorded operation through the canonical rules.
    uid: int = field(default=-1, compare=False, repr=False)
    operands: list[Operand] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        operands = collect_operands(self.args, [])
        if self.kwargs:
            collect_operands(self.kwargs.values(), operands)
        object.__setattr__(self, "operands", operands)

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """The sizes of a tensor result, None for one that depends on values."""
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def dtype(self) -> str | None:
        return self.type.dtype if isinstance(self.type, TensorType) else None

    @property
    def local_name(self) -> str:
        return self.name.rpartition(".")[2]

    def tagged(self, key: str) -> list[str]:
        """Return what follows "key:" in each tag that starts so."""
        return [tag[len(key) + 1 :] for tag in self.tags if tag.startswith(key + ":")]

    def calling(self, op: str, /, *args: Value, **kwargs: Value) -> Node:
        """Return this node with another call in it."""
        return Node(
            op, args, kwargs, self.type, self.module, self.calls, self.modes, self.tags,
            self.name, self.source, self.uid,
        )  # fmt: skip

    def rewired(self, swap: Callable[[Any], Value]) -> Node:
        kwargs = {key: substitute(value, swap) for key, value in self.kwargs.items()}
        return self.calling(self.op, *substitute(self.args, swap), **kwargs)
