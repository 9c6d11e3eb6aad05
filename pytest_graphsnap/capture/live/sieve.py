"""The modes of an open step, which let through what is no part of it."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from ..model import walk
from ..pytorch import frames
from ..pytorch.functions import Function, Kind, identify
from .session import LiveAten, LiveFunctions

__tracebackhide__ = True
_COMPUTING = (Kind.OPERATION, Kind.CAST, Kind.LITERAL, Kind.UNNAMED, Kind.FLEX_ATTENTION)
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)
#: What makes a tensor from nothing but the code's numbers, or from those and a shape.
_FILLED = {f"{name}{like}" for name in ("ones", "zeros", "full") for like in ("", "_like")}
_FILLED |= {"new_ones", "new_zeros", "new_full", "eye"}
#: The arguments of losses that hold one number for each class.
_CLASS_WEIGHTS: dict[Any, str] = {
    F.cross_entropy: "weight",
    F.nll_loss: "weight",
    F.multi_margin_loss: "weight",
    F.binary_cross_entropy_with_logits: "pos_weight",
}


class Step(Protocol):
    """What the modes ask of an `OpenStep`."""

    awaits_loss: bool

    def is_in_a_call(self) -> bool: ...
    def follows(self, operands: list[torch.Tensor]) -> bool: ...
    def counts_any(self, unknown: list[torch.Tensor]) -> bool: ...
    def is_state(self, tensor: torch.Tensor) -> bool: ...
    def pin(self, tensor: torch.Tensor | None) -> None: ...
    def differentiating(self, recorded: bool) -> None: ...
    def aside(self) -> AbstractContextManager[None]: ...


class Sieve(LiveFunctions):
    step: Step

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, kwargs = self.step, kwargs or {}
        if self._tape.closed or self._status.inside or step.is_in_a_call():
            return super().__torch_function__(func, types, args, kwargs)
        function = identify(func)
        if (kind := function.kind) is Kind.QUERY:
            return func(*args, **kwargs)
        values = [*args, *kwargs.values()]
        ours = step.follows(walk.leaves(values))
        if func in _BACKWARD:
            step.differentiating(ours)
            if ours:
                return super().__torch_function__(func, types, args, kwargs)
        elif ours and (kind in _COMPUTING or func in self._special):
            if function.op == "torch.autograd.grad" and not kwargs.get("create_graph"):
                step.differentiating(ours)
            if func in _CLASS_WEIGHTS:
                step.pin(kwargs.get(_CLASS_WEIGHTS[func]))
            return super().__torch_function__(func, types, args, kwargs)
        elif kind is Kind.GRAD_MODE or self._holds_a_setting(function, values):
            return super().__torch_function__(func, types, args, kwargs)
        with step.aside():  # Data, or a number for the log.
            return func(*args, **kwargs)

    def _holds_a_setting(self, function: Function, values: list[Any]) -> bool:
        """Whether numbers of the code go into a target of the loss, or into the state of an update.

        Such work reads no result of the step, and would pass for the preparation of data.
        """
        step, tensors = self.step, walk.leaves(values)
        if function.kind is not Kind.OPERATION or step.counts_any(tensors):
            return False
        floats = any(type(value) is float for value in values)
        if step.awaits_loss:
            setting = function.name in _FILLED or (floats and bool(tensors))
        else:
            setting = floats and (function.facts.overwrites or any(map(step.is_state, tensors)))
        return setting and not frames.loading_data()


class AtenSieve(LiveAten):
    """Some work reaches no function mode, such as taking a batch over from a worker."""

    step: Step

    def _record(self, function: Function, func: Any, args: Any, kwargs: Any, inside: bool) -> Any:
        step, given = self.step, [args, list(kwargs.values())]
        if inside or step.is_in_a_call() or step.follows(walk.leaves(given)):
            return super()._record(function, func, args, kwargs, inside)
        return func(*args, **kwargs)
