"""Turns the values that a call is given into the operands and literals of a node."""

from __future__ import annotations

import enum
import numbers
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.tags import Flag
from ...graph.values import ELLIPSIS, Make, Operand, Ref, State, Sym, Value, keyed, number
from ..distributed import collectives, world
from ..listener import Listener
from ..model.given_data import GivenData
from ..model.holdings import Holdings
from ..pytorch import private
from ..pytorch.digests import constant_digest, is_filled
from ..pytorch.tensor_types import tensor_type
from .generators import Generators
from .met_models import MetModels
from .node_list import NodeList
from .outside_tensors import OutsideTensors
from .position import Position
from .sharded_parameters import sharded_parameter
from .traced_numbers import Traced
from .unseen_fills import UnseenFills

_PYTHON_DTYPES = {float: "torch.float64", int: "torch.int64", bool: "torch.bool"}
_AS_IS = frozenset({type(None), bool, int, str})


class Unnameable(Exception):
    """An argument that a file cannot spell, such as a callable."""


class Tape(NodeList):
    #: The data among the call's arguments. It is set with the input nodes.
    given: GivenData

    def __init__(
        self, holdings: Holdings, position: Position, listeners: Sequence[Listener] = ()
    ) -> None:
        super().__init__(holdings, position, listeners)
        # Without a cycle, a run's nodes and copies are freed at once, and never scanned.
        tape: NodeList = weakref.proxy(self)
        self.outside = OutsideTensors(tape)
        self.generators = Generators(tape)
        self.met = MetModels(tape)
        self.fills = UnseenFills(tape)
        #: Set by `encode` when it finds a size, or a number, that depends on values.
        self.dynamic = False
        #: Floats that had to be plain, by id, and the traced numbers that a node has used.
        self.floats: dict[int, tuple[float, Ref]] = {}
        self.followed: set[Ref] = set()

    def alias(self, source: torch.Tensor, other: torch.Tensor) -> None:
        """Note that another Python object holds the same value."""
        if self.known(source) or id(source) in self.holdings.held:
            self.bind(other, self.operand(source))

    def operand(self, tensor: torch.Tensor) -> Operand:
        """Return what stands for a tensor: a result, state, or else a new constant or gap."""
        binding = self._bindings.get(id(tensor))
        if binding is not None and binding[0]() is tensor:
            if binding[2]:
                self.dynamic = True
            return binding[1]
        holdings = self.holdings
        path = holdings.path_of(tensor, self.position.module)
        if path is None:
            found = self._from_distributed(tensor)
            if found is None and tensor.is_leaf:
                with private.no_dispatch_mode(), private.no_torch_function():
                    self.met.adopt_tensor(tensor)
            path = holdings.path_of(tensor, self.position.module)
        if path is None:
            found = found or self.outside.as_data(tensor) or self.outside.tensor(tensor)
            self.bind(tensor, found)
            return found
        entry = holdings.state[path]
        if entry.kind == "const" and entry.digest is None and path not in self.digested:
            self.digested.add(path)
            holdings.state[path] = replace(entry, digest=constant_digest(tensor))
            if is_filled(tensor):
                self.filled.add(path)
        return State(path)

    def _from_distributed(self, tensor: torch.Tensor) -> Operand | None:
        """Return the operand for a sharded parameter or a pending collective, or else None."""
        if not world.active():
            return None
        if type(tensor).__name__ != private.PENDING_COLLECTIVE:
            return sharded_parameter(tensor, self)
        pending = self.operand(private.local_part(tensor))
        return self.add(private.WAIT, (pending,), {}, tensor_type(tensor), (Flag.VIEW,))

    def encode(self, value: Any) -> Value:
        """Return an argument as a graph holds it."""
        kind = type(value)
        if kind in _AS_IS:
            return value
        if kind is nn.Parameter or isinstance(value, torch.Tensor):
            return self.operand(value)
        if kind is slice:
            return Make("slice", self.encode_each((value.start, value.stop, value.step)))
        if kind is float:
            origin = self.floats.get(id(value))
            if origin is None:
                return number(value)
            self.followed.add(origin[1])
            return origin[1]
        if isinstance(value, (tuple, list)):
            return self.encode_each(value)
        if isinstance(value, Traced):
            if value.follower.tape is not self:  # type: ignore[attr-defined]
                return self.encode(value.plain)
            self.followed.add(value.ref)
            self.dynamic = self.dynamic or isinstance(value, int)
            return value.ref
        return self._encode_rare(value)

    def encode_each(self, values: Iterable[Any]) -> tuple[Value, ...]:
        found = []
        for value in values:
            kind = type(value)
            if kind is torch.Tensor or kind is nn.Parameter:
                found.append(self.operand(value))
            else:
                found.append(value if kind in _AS_IS else self.encode(value))
        return tuple(found)

    def encode_index(self, index: Any, top: bool = True) -> Value:
        """As `encode`, but sequences become lists. Only a tuple at the `top` stays a tuple."""
        if isinstance(index, tuple) and top:
            return tuple([self.encode_index(part, False) for part in index])
        if isinstance(index, (list, tuple, range)):
            return Make("list", tuple([self.encode_index(part, False) for part in index]))
        return self.encode(index)

    def _encode_rare(self, value: Any) -> Value:
        if value is ...:
            return ELLIPSIS
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)):
            return Sym(str(value))
        if isinstance(value, torch.device):
            return "cpu"
        if isinstance(value, type) and value in _PYTHON_DTYPES:
            return Sym(_PYTHON_DTYPES[value])
        if isinstance(value, torch.Generator):
            return self.generators.encode(value)
        if type(value).__module__ == "numpy" and hasattr(value, "ndim"):
            if value.ndim:
                return self.outside.from_outside(torch.tensor(value.copy()))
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
        if (found := collectives.encode(value)) is not None:
            return found
        raise Unnameable(type(value).__name__)
