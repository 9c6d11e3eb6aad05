"""The nodes recorded so far, and which of them each live tensor came from."""

from __future__ import annotations

import enum
import numbers
import weakref
from dataclasses import replace
from typing import Any

import torch

from ..errors import CaptureError
from ..graph.modes import BACKWARD, Modes
from ..graph.node import Node, Source
from ..graph.tags import Tag, Tags
from ..graph.types import TensorType, Type, part_of
from ..graph.values import ELLIPSIS, Make, Operand, Ref, State, Sym, Value, keyed, number
from ..text import limits
from . import sharding
from .describe import constant_digest, tensor_type
from .generators import Generators
from .guard import Guard
from .holdings import Holdings
from .place import Place, user_line
from .scalars import Traced
from .unseen import Unseen

_PYTHON_DTYPES = {float: "torch.float64", int: "torch.int64", bool: "torch.bool"}
_AS_IS = frozenset({type(None), bool, int, str})


class Unnameable(Exception):
    """An argument that a file cannot spell, such as a callable."""


class Tape:
    def __init__(self, holdings: Holdings, guard: Guard, place: Place) -> None:
        self.holdings, self.guard, self.place = holdings, guard, place
        self.nodes: list[Node] = []
        self.unseen = Unseen(self)
        self.generators = Generators(self)
        #: Set by `encode` when it meets a size, or a number, that depends on values.
        self.dynamic = False
        #: Floats that had to be plain, by id, and the traced numbers that a node has used.
        self.floats: dict[int, tuple[float, Ref]] = {}
        self.followed: set[Ref] = set()
        self.digested: set[str] = set()
        self.closed = False
        # Weak, since holding every activation would cost its memory; and checked, since an id
        # is reused once its tensor is freed.
        self._origins: dict[int, tuple[weakref.ref[torch.Tensor], Operand, bool]] = {}

    def modes(self) -> Modes:
        return self.place.modes()

    def source(self) -> Source | None:
        return user_line()

    def gathered(self, parameter: torch.Tensor, state: State) -> None:
        """Hear of the tensor that FSDP uses in place of a sharded parameter."""

    def add(
        self,
        op: str,
        args: tuple[Value, ...],
        kwargs: dict[str, Value],
        result: Type = None,
        tags: Tags = (),
    ) -> Ref:
        index, place = len(self.nodes), self.place
        if index >= limits.MAX_NODES:
            raise CaptureError(
                f"the run passed the limit of {limits.MAX_NODES:,} recorded operations. "
                "Snapshot one step of its loop, a shorter input, or a part of the model."
            )
        self.nodes.append(
            Node(op, args, kwargs, result, place.module, place.calls, self.modes(), tags, "",
                 self.source(), index)
        )  # fmt: skip
        return Ref(index)

    def add_collective(self, *tags: Tag) -> None:
        """Note that a wrapper communicated. That it does so without gradients is its own affair."""
        node = self.nodes[self.add("collective", (), {}, None, tags).index]
        self.nodes[-1] = replace(node, modes=tuple(m for m in node.modes if m == BACKWARD))

    def add_beside(self, index: int, op: str, *args: Value) -> None:
        """Add a node without a result, in the place of an earlier one."""
        node = self.nodes[index].calling(op, *args)
        self.nodes.append(replace(node, type=None, tags=(), uid=len(self.nodes)))

    def type_of(self, operand: Operand) -> Type:
        if isinstance(operand, Ref):
            return part_of(self.nodes[operand.index].type, operand.item)
        return self.holdings.state[operand.path].type

    def bind(self, value: Any, operand: Operand, result: Type = None) -> None:
        """Note where each tensor in a result comes from."""
        if isinstance(value, torch.Tensor):
            result = result or self.type_of(operand)
            loose = type(result) is TensorType and (
                None in result.shape or (not result.shape and "int" in result.dtype)
            )
            self._origins[id(value)] = (weakref.ref(value), operand, loose)
        elif isinstance(value, list | tuple) and isinstance(operand, Ref):
            for position, item in enumerate(value):
                self.bind(item, Ref(operand.index, (*operand.item, position)))

    def alias(self, source: torch.Tensor, twin: torch.Tensor) -> None:
        """Note that another Python object holds the same value."""
        if self.known(source) or id(source) in self.holdings.held:
            self.bind(twin, self.operand(source))

    def known(self, tensor: torch.Tensor) -> Operand | None:
        origin = self._origins.get(id(tensor))
        return origin[1] if origin and origin[0]() is tensor else None

    def alive(self) -> list[Ref]:
        """Return the results that someone still holds, other than the model."""
        held = self.holdings.held
        return [
            operand
            for key, (tensor, operand, _) in self._origins.items()
            if type(operand) is Ref and tensor() is not None and key not in held
        ]

    def shape_of(self, tensor: torch.Tensor) -> tuple[int | None, ...] | None:
        """Return a tensor's shape if a size in it depends on values."""
        origin = self._origins.get(id(tensor))
        if origin is None or not origin[2] or origin[0]() is not tensor:
            return None
        result = self.type_of(origin[1])
        return result.shape if isinstance(result, TensorType) and not result.static else None

    def operand(self, tensor: torch.Tensor) -> Operand:
        origin = self._origins.get(id(tensor))
        if origin is not None and origin[0]() is tensor:
            if origin[2]:
                self.dynamic = True
            return origin[1]
        holdings = self.holdings
        path = holdings.path_of(tensor, self.place.module)
        if path is None:
            found = sharding.resolve(tensor, self) or self.unseen.tensor(tensor)
            self.bind(tensor, found)
            return found
        entry = holdings.state[path]
        if entry.kind == "const" and entry.digest is None and path not in self.digested:
            self.digested.add(path)
            holdings.state[path] = replace(entry, digest=constant_digest(tensor))
        return State(path)

    def encode(self, value: Any) -> Value:
        """Return an argument as a graph holds it."""
        kind = type(value)
        if kind in _AS_IS:
            return value
        if isinstance(value, torch.Tensor):
            return self.operand(value)
        if kind is float:
            origin = self.floats.get(id(value))
            if origin is None:
                return number(value)
            self.followed.add(origin[1])
            return origin[1]
        if isinstance(value, tuple | list):
            return tuple([self.encode(item) for item in value])
        if isinstance(value, Traced):
            if value.listener.tape is not self:  # type: ignore[attr-defined]
                return self.encode(value.plain)
            self.followed.add(value.ref)
            self.dynamic = self.dynamic or isinstance(value, int)
            return value.ref
        return self._encode_rare(value)

    def encode_index(self, index: Any, top: bool = True) -> Value:
        """In an index, a list means something else than a tuple."""
        if isinstance(index, tuple) and top:
            return tuple([self.encode_index(part, False) for part in index])
        if isinstance(index, list | tuple | range):
            return Make("list", tuple([self.encode_index(part, False) for part in index]))
        return self.encode(index)

    def _encode_rare(self, value: Any) -> Value:
        if isinstance(value, slice):
            return Make("slice", self.encode((value.start, value.stop, value.step)))
        if value is ...:
            return ELLIPSIS
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format | torch.qscheme):
            return Sym(str(value))
        if isinstance(value, torch.device):
            return "cpu"
        if isinstance(value, type) and value in _PYTHON_DTYPES:
            return Sym(_PYTHON_DTYPES[value])
        if isinstance(value, torch.Generator):
            return self.generators.encode(value)
        if type(value).__module__ == "numpy" and hasattr(value, "ndim"):
            if value.ndim:
                return self.unseen.from_outside(torch.tensor(value.copy()))
            return self.encode(value.item())
        if isinstance(value, enum.Enum) and type(value.value) in _AS_IS:
            return value.value
        for general, exact in ((str, str.__str__), (numbers.Integral, int), (numbers.Real, float)):
            if isinstance(value, general):
                return self.encode(exact(value))  # type: ignore[arg-type]
        if isinstance(value, complex):
            return Make("complex", (number(value.real), number(value.imag)))
        if isinstance(value, range):
            return tuple(value)
        if isinstance(value, dict):
            return keyed("dict", ((self.encode(k), self.encode(v)) for k, v in value.items()))
        if (found := sharding.encode(value)) is not None:
            return found
        raise Unnameable(type(value).__name__)


def result_type(value: Any) -> Type:
    if isinstance(value, torch.Tensor):
        return tensor_type(value)
    if isinstance(value, list | tuple):
        return tuple([result_type(item) for item in value])
    if value is None:
        return None
    return type(value).__name__ if type(value) in (int, float, bool, complex) else "any"
