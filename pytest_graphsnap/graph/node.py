"""One operation of a graph."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from .modes import Modes
from .tags import Tags
from .types import TensorType, Type
from .values import Operand, Value, collect_operands, substitute

#: The module calls around a node, outermost first: each a path and which call of it this is.
Calls: TypeAlias = tuple[tuple[str, int], ...]
#: A file and a line.
Source: TypeAlias = tuple[str, int]
Fact = TypeVar("Fact")


@dataclass(frozen=True, slots=True)
class Node:
    """An operation. The public attributes are name, op, module, shape, dtype and source."""

    op: str
    args: tuple[Value, ...]
    kwargs: Mapping[str, Value]
    type: Type = None
    module: str = ""
    calls: Calls = ()
    modes: Modes = ()
    tags: Tags = ()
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

    def tagged(self, kind: builtins.type[Fact]) -> list[Fact]:
        return [tag for tag in self.tags if isinstance(tag, kind)]

    def calling(self, op: str, /, *args: Value, **kwargs: Value) -> Node:
        """Return this node with another call in it."""
        return Node(
            op, args, kwargs, self.type, self.module, self.calls, self.modes, self.tags,
            self.name, self.source, self.uid,
        )  # fmt: skip

    def rewired(self, swap: Callable[[Any], Value]) -> Node:
        kwargs = {key: substitute(value, swap) for key, value in self.kwargs.items()}
        return self.calling(self.op, *substitute(self.args, swap), **kwargs)
