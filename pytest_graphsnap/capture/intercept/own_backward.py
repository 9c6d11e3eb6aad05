"""Records the backward passes that a training step runs itself, and what it does to `.grad`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...graph.step import Action
from ...graph.tags import Flag
from ...graph.values import State, Value
from ..model import walk
from ..pytorch.tensor_types import tensor_type
from ..training.step_log import StepLog
from .context import Context

__tracebackhide__ = True


class OwnBackward:
    def __init__(self, context: Context, log: StepLog) -> None:
        assert context.joint is not None
        self._status, self._tape, self._joint = context.status, context.tape, context.joint
        self._weightless, self._log = context.weightless, log
        #: What a function mode is told about, and what is to run in its place.
        self.handlers: dict[Any, Callable[..., Any]] = {
            torch.Tensor.backward: self._method,
            torch.autograd.backward: self._backward,
            torch.Tensor.grad.__set__: self._set_gradient,  # type: ignore[union-attr]
            torch.Tensor.grad.__delete__: self._set_gradient,  # type: ignore[union-attr]
            torch.Tensor.__deepcopy__: self._deepcopy,
        }

    def _method(self, loss: torch.Tensor, gradient: Any = None, **options: Any) -> None:
        self._backward(loss, gradient, **options)

    def _backward(self, tensors: Any, grad_tensors: Any = None, **options: Any) -> None:
        tape, losses = self._tape, walk.leaves(tensors)
        seeds = grad_tensors if isinstance(grad_tensors, list | tuple) else [grad_tensors]
        seeds = [None] * len(losses) if grad_tensors is None else seeds
        with self._status.aside():
            flags = {key: True for key in ("retain_graph", "create_graph") if options.get(key)}
            for at, (loss, seed) in enumerate(zip(losses, seeds), 1):
                named: dict[str, Value] = {} if seed is None else {"gradient": tape.operand(seed)}
                named |= flags | ({"retain_graph": True} if at < len(losses) else {})
                tape.add("Tensor.backward", (tape.operand(loss),), named, None, (Flag.EFFECT,))
        reached = self._joint.run_backward(losses, seeds, self._weightless, **options)
        with self._status.aside():
            paths = (key.path for key in reached if isinstance(key, State))
            self._log.add(Action.BACKWARD, (tape.holdings.state[p].tied or p for p in paths))
            self._joint.announce(reached)

    def _set_gradient(self, tensor: torch.Tensor, value: torch.Tensor | None = None) -> None:
        tape = self._tape
        with self._status.aside():
            if value is not None:
                operands = (tape.operand(tensor), "grad", tape.operand(value))
                tape.add("assign", operands, {}, None, (Flag.EFFECT,))
                self._joint.assigned(tensor, value)
            elif id(tensor) in tape.holdings.held:
                self._log.add(Action.ZERO, self._log.names([tensor]))
            tensor.grad = value

    def _deepcopy(self, tensor: torch.Tensor, memo: Any) -> torch.Tensor:
        """Record a deep copy, as metrics make, as a clone. At ATen level it would be a gap."""
        with self._status.aside():
            copy: torch.Tensor = tensor.__deepcopy__(memo)
            for tape in (self._tape, self._joint):
                clone = tape.add("torch.clone", (tape.operand(tensor),), {}, tensor_type(copy))
                tape.bind(copy, clone)
        return copy
