"""The nodes recorded so far, and which of them each live tensor came from."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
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
        #: Later calls, from `add_like`, that have not been made into nodes yet.
        self._deferred: list[tuple[Any, ...]] = []
        #: The paths of the constants whose digests have been taken.
        self.digested: set[str] = set()
        #: Those of them in which every element was the same.
        self.filled: set[str] = set()
        #: The last call of each module, by id, and how many nodes there were at its end.
        self.last_calls: dict[int, tuple[Any, int]] = {}
        self.closed = False
        #: False for a tensor that no write has reached. Nodes alone cannot tell `x[i]` from a view.
        self.may_have_changed: Callable[[torch.Tensor], bool] = lambda _: True
        self._declared: set[tuple[Calls, str]] = set()
        # By id: each tensor, its operand, and `_is_dynamic` of its type. Weak, so that activations
        # are freed; and checked on each use, since an id is then reused.
        self._bindings: dict[int, tuple[weakref.ref[torch.Tensor], Operand, bool]] = {}

    @property
    def nodes(self) -> list[Node]:
        """All nodes. Deferred ones are built here, which is quicker than between torch's calls."""
        nodes = self._nodes
        for earlier, operands, dtype, shape, layout, module, calls, modes, source in self._deferred:
            result = type_from(dtype, shape, layout)
            nodes.append(
                earlier.repeated(operands, result, module, calls, modes, source, len(nodes))
            )
        self._deferred.clear()
        return nodes

    def count(self) -> int:
        return len(self._nodes) + len(self._deferred)

    def modes(self) -> Modes:
        return self.position.modes()

    def source(self) -> Source | None:
        return user_line(None, 3)  # This, `add`, and what called that.

    def gathered(self, parameter: torch.Tensor, state: State) -> None:
        """Hook for subclasses: FSDP uses this tensor in place of the sharded parameter `state`."""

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
        index, position = len(self._nodes) + len(self._deferred), self.position
        if index >= limits.MAX_NODES:
            self._refuse_more()
        source = user_line(None, 4)  # This, a handler, and two methods of the mode.
        dtype, shape, layout = type_parts(result)
        self._deferred.append(
            (earlier, operands, dtype, shape, layout, position.module, position.calls,
             position.modes(), source)
        )  # fmt: skip
        dynamic = not (shape and type(shape) is torch.Size) and _is_dynamic(tensor_type(result))
        self._bindings[id(result)] = (weakref.ref(result), Ref(index), dynamic)

    def _refuse_more(self) -> None:
        if not self.closed:
            raise CaptureError(
                f"the run passed the limit of {limits.MAX_NODES:,} recorded operations. "
                "Snapshot one step of its loop, a shorter input, or a part of the model."
            )

    def declare_gap(self, reason: str) -> None:
        """Add a note, once for each module call, of what the graph lacks. It fails no test."""
        if (self.position.calls, reason) not in self._declared:
            self._declared.add((self.position.calls, reason))
            index = self.add("escape", (reason,), {}, None, (Flag.NOTE,)).index
            self.nodes[index] = replace(self.nodes[index], modes=())

    def add_collective(self, *tags: Tag) -> None:
        """Add a node for a collective of FSDP's or DDP's own, with no mode but BACKWARD."""
        node = self.nodes[self.add("collective", (), {}, None, tags).index]
        self.nodes[-1] = replace(node, modes=tuple(m for m in node.modes if m == BACKWARD))

    def add_beside(self, index: int, op: str, *args: Value) -> None:
        """Append a node with no result, and the module, modes and line of the node at `index`."""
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
            dynamic = type(result) is TensorType and _is_dynamic(result)
            self._bindings[id(value)] = (weakref.ref(value), operand, dynamic)
        elif isinstance(value, (list, tuple)) and isinstance(operand, Ref):
            for position, item in enumerate(value):
                self.bind(item, Ref(operand.index, (*operand.item, position)))

    def unbind(self, tensor: torch.Tensor) -> None:
        self._bindings.pop(id(tensor), None)

    def known(self, tensor: torch.Tensor) -> Operand | None:
        """Return the operand that a tensor is bound to, or None."""
        binding = self._bindings.get(id(tensor))
        return binding[1] if binding and binding[0]() is tensor else None

    def made(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is an input, or the result of a recorded operation."""
        operand = self.known(tensor)
        return isinstance(operand, Ref) and self.nodes[operand.index].op != "gap"

    def alive(self) -> list[Ref]:
        """Return the results that someone still holds, other than the model."""
        held = self.holdings.held
        return [
            operand
            for key, (tensor, operand, _) in self._bindings.items()
            if type(operand) is Ref and tensor() is not None and key not in held
        ]

    def dynamic_shape(self, tensor: torch.Tensor) -> tuple[int | None, ...] | None:
        """Return a tensor's shape if a size in it depends on values, and else None."""
        binding = self._bindings.get(id(tensor))
        if binding is None or not binding[2] or binding[0]() is not tensor:
            return None
        result = self.type_of(binding[1])
        return result.shape if isinstance(result, TensorType) and not result.static else None


def _is_dynamic(result: TensorType) -> bool:
    """Whether a size of a tensor depends on values, or it may serve as such a size itself."""
    return None in result.shape or (not result.shape and "int" in result.dtype)
