"""The nodes recorded so far, and which of them each live tensor came from."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...errors import CaptureError
from ...graph.modes import BACKWARD, Modes
from ...graph.node import Calls, Node, Source
from ...graph.tags import Flag, Tag, Tags
from ...graph.types import TensorType, Type, part_of
from ...graph.values import Operand, Ref, State, Value
from ...text import limits
from ..listener import Listener
from ..model.holdings import Holdings
from ..pytorch.frames import user_line
from ..pytorch.tensor_types import tensor_type, type_from, type_parts
from .position import Position


class NodeList:
    def __init__(
        self, holdings: Holdings, position: Position, listeners: Sequence[Listener] = ()
    ) -> None:
        self.holdings, self.position, self.listeners = holdings, position, listeners
        self._nodes: list[Node] = []
        #: The calls after those, of which no nodes have been made yet.
        self._noted: list[tuple[Any, ...]] = []
        self.digested: set[str] = set()
        #: The last call of each module, by id, and how many nodes there were at its end.
        self.last_calls: dict[int, tuple[Any, int]] = {}
        self.closed = False
        self._declared: set[tuple[Calls, str]] = set()
        # Weak, since holding every activation would cost its memory; and checked, since an id
        # is reused once its tensor is freed.
        self._origins: dict[int, tuple[weakref.ref[torch.Tensor], Operand, bool]] = {}

    @property
    def nodes(self) -> list[Node]:
        """Nodes are made many at a time, which is quicker than one after each of torch's calls."""
        nodes = self._nodes
        for earlier, operands, dtype, shape, layout, module, calls, modes, source in self._noted:
            result = type_from(dtype, shape, layout)
            nodes.append(
                earlier.repeated(operands, result, module, calls, modes, source, len(nodes))
            )
        self._noted.clear()
        return nodes

    def count(self) -> int:
        return len(self._nodes) + len(self._noted)

    def modes(self) -> Modes:
        return self.position.modes()

    def source(self) -> Source | None:
        return user_line(None, 3)  # This, `add`, and what called that.

    def gathered(self, parameter: torch.Tensor, state: State) -> None:
        """Hear of the tensor that FSDP uses in place of a sharded parameter."""

    def before_write(self, tensor: torch.Tensor, data: bool = True) -> None:
        for listener in self.listeners:
            listener.before_write(tensor, data)

    def read_on_host(self) -> None:
        for listener in self.listeners:
            listener.read_on_host()

    def add(
        self,
        op: str,
        args: tuple[Value, ...],
        kwargs: dict[str, Value],
        result: Type = None,
        tags: Tags = (),
    ) -> Ref:
        index, position = len(self.nodes), self.position
        if index >= limits.MAX_NODES:
            self._refuse_more()
        self.nodes.append(
            Node(op, args, kwargs, result, position.module, position.calls, self.modes(), tags, "",
                 self.source(), index)
        )  # fmt: skip
        return Ref(index)

    def add_like(self, earlier: Node, operands: list[Operand], result: torch.Tensor) -> None:
        """Add an earlier node's call on other operands, and bind its result."""
        index, position = len(self._nodes) + len(self._noted), self.position
        if index >= limits.MAX_NODES:
            self._refuse_more()
        source = user_line(None, 4)  # This, a handler, and two methods of the mode.
        dtype, shape, layout = type_parts(result)
        self._noted.append(
            (earlier, operands, dtype, shape, layout, position.module, position.calls,
             position.modes(), source)
        )  # fmt: skip
        varies = not (shape and type(shape) is torch.Size) and _varies(tensor_type(result))
        self._origins[id(result)] = (weakref.ref(result), Ref(index), varies)

    def _refuse_more(self) -> None:
        if not self.closed:
            raise CaptureError(
                f"the run passed the limit of {limits.MAX_NODES:,} recorded operations. "
                "Snapshot one step of its loop, a shorter input, or a part of the model."
            )

    def declare_gap(self, reason: str) -> None:
        """Say, once for each module call, what the graph does not hold. That fails nothing."""
        if (self.position.calls, reason) not in self._declared:
            self._declared.add((self.position.calls, reason))
            index = self.add("escape", (reason,), {}, None, (Flag.NOTE,)).index
            self.nodes[index] = replace(self.nodes[index], modes=())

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
            varies = type(result) is TensorType and _varies(result)
            self._origins[id(value)] = (weakref.ref(value), operand, varies)
        elif isinstance(value, (list, tuple)) and isinstance(operand, Ref):
            for position, item in enumerate(value):
                self.bind(item, Ref(operand.index, (*operand.item, position)))

    def unbind(self, tensor: torch.Tensor) -> None:
        self._origins.pop(id(tensor), None)

    def known(self, tensor: torch.Tensor) -> Operand | None:
        origin = self._origins.get(id(tensor))
        return origin[1] if origin and origin[0]() is tensor else None

    def made(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is an input, or the result of a recorded operation."""
        origin = self.known(tensor)
        return isinstance(origin, Ref) and self.nodes[origin.index].op != "gap"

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


def _varies(result: TensorType) -> bool:
    """Whether a size of a tensor depends on values, or it may serve as such a size itself."""
    return None in result.shape or (not result.shape and "int" in result.dtype)
