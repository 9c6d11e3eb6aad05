"""One operation of a graph.

Besides torch's functions, `op` can be "input", "return", or a helper of text/helpers.txt: "keep"
for a value left on the model, "escape" for one that left torch, "gap" for one made out of sight.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, TypeAlias, TypeVar

from .modes import Modes
from .tags import Tags
from .types import TensorType, Type
from .values import Operand, Ref, State, Value, collect_operands, substitute_each

#: The module calls around a node, outermost first: each a path and which call of it this is.
Calls: TypeAlias = tuple[tuple[str, int], ...]
#: A file and a line.
Source: TypeAlias = tuple[str, int]
Fact = TypeVar("Fact")


class Pattern:
    """A cache shared by the nodes that make the same call, with the same literals."""

    __slots__ = ("count", "keys", "text")

    def __init__(self, node: Node) -> None:
        #: The call as source text, once it has been asked for.
        self.text: str | None = None
        #: The operands are the first `count` arguments, followed by the values of `keys`.
        #: `keys` is empty if any operand is elsewhere, as inside a list.
        self.count = count = len(node.operands)
        self.keys: list[str] = []
        if not node.leading:
            keys = [key for key, value in node.kwargs.items() if type(value) in (Ref, State)]
            self.count = count = count - len(keys)
            flat = count <= len(node.args) and all(map(is_, node.args[:count], node.operands))
            self.keys = keys if flat else []


@dataclass(frozen=True, slots=True, init=False)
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
    #: Identifies the recorded operation. It survives rewriting by the canonical rules.
    uid: int = field(default=-1, compare=False, repr=False)
    operands: list[Operand] = field(init=False, compare=False, repr=False)
    #: Whether its operands are its first arguments, and the rest are literals.
    leading: bool = field(init=False, compare=False, repr=False)
    #: Set by `repeated`, on both the original and the new node.
    pattern: Pattern | None = field(init=False, compare=False, repr=False)

    def __init__(
        self, op: str, args: tuple[Value, ...], kwargs: Mapping[str, Value], type: Type = None,
        module: str = "", calls: Calls = (), modes: Modes = (), tags: Tags = (), name: str = "",
        source: Source | None = None, uid: int = -1,
    ) -> None:  # fmt: skip
        node: Any = self
        object.__setattr__(node, "__class__", _Thawed)
        node.op, node.args, node.kwargs = op, args, kwargs
        node.type, node.module, node.calls = type, module, calls
        node.modes, node.tags, node.name = modes, tags, name
        node.source, node.uid, node.pattern = source, uid, None
        node.operands = found = collect_operands((*args, *kwargs.values()) if kwargs else args, [])
        node.leading = len(found) <= len(args) and all(map(is_, args, found))
        node.__class__ = Node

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
        """Return a copy of this node with another operation and other arguments."""
        return Node(
            op, args, kwargs, self.type, self.module, self.calls, self.modes, self.tags,
            self.name, self.source, self.uid,
        )  # fmt: skip

    def rewired(self, swap: Callable[[Any], Value]) -> Node:
        """Return a copy of this node with `swap` applied to each operand."""
        args, kwargs = self._with_operands(swap)
        return Node(
            self.op, args, kwargs, self.type, self.module, self.calls, self.modes, self.tags,
            self.name, self.source, self.uid,
        )  # fmt: skip

    def repeated(
        self, operands: list[Operand], type: Type, module: str, calls: Calls, modes: Modes,
        source: Source | None, uid: int, name: str = "",
    ) -> Node:  # fmt: skip
        """Return a node for the same call on other operands."""
        node: Any = _Thawed()
        if (pattern := self.pattern) is None:
            object.__setattr__(self, "pattern", pattern := Pattern(self))
        node.pattern, count = pattern, pattern.count
        if self.leading:
            node.args, node.kwargs = (*operands, *self.args[count:]), self.kwargs
        elif pattern.keys:
            node.args, node.kwargs = (*operands[:count], *self.args[count:]), {**self.kwargs}
            node.kwargs.update(zip(pattern.keys, operands[count:]))
        else:
            node.args, node.kwargs = self._with_operands(partial(next, iter(operands)))
        node.op, node.operands, node.leading = self.op, operands, self.leading
        node.type, node.module, node.calls = type, module, calls
        node.modes, node.tags, node.name = modes, self.tags, name
        node.source, node.uid = source, uid
        node.__class__ = Node
        return node  # type: ignore[no-any-return]

    def in_place_of(self, other: Node, operands: list[Operand]) -> Node:
        """Return this call on `operands`, with the type, module, modes and name of `other`."""
        return self.repeated(
            operands, other.type, other.module, other.calls, other.modes, other.source, other.uid,
            other.name,
        )  # fmt: skip

    def _with_operands(
        self, swap: Callable[[Any], Value]
    ) -> tuple[tuple[Value, ...], Mapping[str, Value]]:
        """Return the arguments and the keywords, with `swap` applied to each operand."""
        args, kwargs, operands = self.args, self.kwargs, self.operands
        if self.leading:
            return (*map(swap, operands), *args[len(operands) :]), kwargs
        args = substitute_each(args, swap)
        return args, dict(zip(kwargs, substitute_each(kwargs.values(), swap)))


class _Thawed:
    """A mutable Node, used while one is built. A frozen `__init__` takes twice as long."""

    __slots__ = Node.__slots__
