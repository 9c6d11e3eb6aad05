"""The recorders for a running program, which must go on whatever becomes of the recording.

In an open step they also let through, unrecorded, the work that is no part of the step.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from ...errors import CaptureError
from ...text import limits
from ..intercept.context import Context
from ..intercept.dispatch_mode import AtenRecorder
from ..intercept.function_mode import FunctionRecorder
from ..intercept.training_calls import TrainingCalls
from ..model import walk
from ..pytorch import frames
from ..pytorch.functions import Function, Kind, identify
from ..tape.leaf_origins import LeafOrigin
from . import loaded_numbers

__tracebackhide__ = True
_COMPUTING = (Kind.OPERATION, Kind.CAST, Kind.LITERAL, Kind.UNNAMED, Kind.FLEX_ATTENTION)
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)
#: What makes a tensor from nothing but the code's numbers, or from those and a shape.
_FILLED = {f"{name}{like}" for name in ("ones", "zeros", "full") for like in ("", "_like")}
_FILLED |= {"new_ones", "new_zeros", "new_full", "eye"}
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "add_", "sub_", "mul_", "div_")
#: The arguments of losses that hold one number for each class.
_CLASS_WEIGHTS: dict[Any, str] = {
    F.cross_entropy: "weight",
    F.nll_loss: "weight",
    F.multi_margin_loss: "weight",
    F.binary_cross_entropy_with_logits: "pos_weight",
}
#: Room for what is added between two operations.
_MOST_NODES = limits.MAX_NODES - 5_000


class _Spy:
    """Wraps a function, and keeps its first result or the fact that it raised."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__, self.results, self.raised = function, list[Any](), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first, self.raised = not self.results, not self.results
        result = self.__wrapped__(*args, **kwargs)
        self.results, self.raised = [result] if first else self.results, False
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def give_up(context: Context, error: Exception) -> None:
    """Stop recording, and keep the first error to report in place of the snapshot."""
    context.status.failure = context.status.failure or error
    for tape in filter(None, (context.tape, context.joint)):
        tape.closed = True


def _run_once(
    context: Context, record: Callable[[Any], Any], function: Any, args: Any, kwargs: Any
) -> Any:
    """Run the function exactly once, whatever becomes of recording it."""
    if len(context.tape.nodes) + len(context.joint.nodes if context.joint else ()) > _MOST_NODES:
        give_up(context, CaptureError(f"it runs more than {_MOST_NODES:,} operations"))
    if context.tape.closed:
        return function(*args, **kwargs)
    spy = _Spy(function)
    try:
        return record(spy)
    except Exception as error:
        if spy.raised:
            raise
        give_up(context, error)
    return spy.results[0] if spy.results else function(*args, **kwargs)


class Step(Protocol):
    """What the modes ask of an `OpenStep`."""

    awaits_loss: bool
    made_aside: Any

    def is_in_a_call(self) -> bool: ...
    def follows(self, operands: list[torch.Tensor]) -> bool: ...
    def counts_any(self, unknown: list[torch.Tensor]) -> bool: ...
    def is_state(self, tensor: torch.Tensor) -> bool: ...
    def pin(self, tensor: torch.Tensor | None) -> None: ...
    def pin_tables(self, op: str, operands: list[torch.Tensor]) -> bool: ...
    def forget(self, tensor: torch.Tensor) -> None: ...
    def differentiating(self, recorded: bool) -> None: ...
    def aside(self) -> AbstractContextManager[None]: ...


class LiveFunctions(FunctionRecorder):
    step: Step | None = None

    def record(self, function: Function, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        record = partial(super().record, function, args=args, kwargs=kwargs)
        return _run_once(self._context, record, func, args, kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        step, kwargs = self.step, kwargs or {}
        if self._tape.closed:
            return func(*args, **kwargs)
        if step is None or self._status.inside or step.is_in_a_call():
            return super().__torch_function__(func, types, args, kwargs)
        if (function := identify(func)).kind is Kind.QUERY:
            return func(*args, **kwargs)
        if not self._takes_part(step, func, args, kwargs):
            with step.aside():  # Data, or a number for the log.
                result = func(*args, **kwargs)
                given = walk.leaves([*args])
                made = (t for t in walk.leaves(result) if not any(t is each for each in given))
                for tensor in made:
                    step.made_aside[tensor] = None
                return result
        if function.name in _ARITHMETIC and args and isinstance(args[-1], int | float):
            with step.aside():
                args = *args[:-1], _as_input(args[0], args[-1])
        return super().__torch_function__(func, types, args, kwargs)

    def _takes_part(self, step: Step, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Return whether a call between two model calls is a part of the step."""
        function, values = identify(func), [*args, *kwargs.values()]
        ours = step.follows(walk.leaves(values))
        if func in _BACKWARD:
            step.differentiating(ours)
            return ours
        if ours and func is torch.Tensor.__setitem__ and _fills_in_data(step, *args):
            step.forget(args[0])
            return False
        may_read_a_table = function.name == "getitem" or (ours and function.facts.broadcasts)
        if step.awaits_loss and may_read_a_table and not frames.loading_data():
            ours |= step.pin_tables(function.name, walk.leaves(values))
        if ours and (function.kind in _COMPUTING or func in self._special):
            if function.op == "torch.autograd.grad" and not kwargs.get("create_graph"):
                step.differentiating(ours)
            if func in _CLASS_WEIGHTS:
                step.pin(kwargs.get(_CLASS_WEIGHTS[func]))
            return True
        return function.kind is Kind.GRAD_MODE or _holds_a_setting(step, function, values)


class LiveAten(AtenRecorder):
    step: Step | None = None

    def _record(self, function: Function, func: Any, args: Any, kwargs: Any, inside: bool) -> Any:
        step = self.step
        # Some of the program's own work reaches only this mode, as when a worker's batch arrives.
        between_calls = step and not (inside or step.is_in_a_call())
        if step and between_calls and not step.follows(walk.leaves([args, [*kwargs.values()]])):
            return func(*args, **kwargs)
        record = partial(super()._record, function, args=args, kwargs=kwargs, inside=inside)
        return _run_once(self._context, record, func, args, kwargs)


class LiveTraining(TrainingCalls):
    def _handled(self, real: Any, handler: Callable[..., Any]) -> Any:
        def careful(real: Any, *args: Any, **kwargs: Any) -> Any:
            record = lambda spy: handler(spy, *args, **kwargs)  # noqa: E731
            return _run_once(self._context, record, real, args, kwargs)

        return super()._handled(real, careful)

    def _hooked(self, stepping: Callable[..., None]) -> AbstractContextManager[object]:
        """Keep the hook for the watcher to call: a step may begin while torch runs its hooks."""
        self.stepping = stepping
        return nullcontext()


def _as_input(tensor: Any, number: float) -> Any:
    """Return a number from data as a tensor, which the step takes as an input. Leave any other."""
    is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
    if is_float and loaded_numbers.is_loaded(number):
        is_scalar = tensor.dim() == 0 or tensor.dtype is torch.float64
        dtype = tensor.dtype if is_scalar else torch.float32
        return torch.tensor(number, dtype=dtype, device="cpu")
    return number


def _fills_in_data(step: Step, target: torch.Tensor, index: Any, value: Any) -> bool:
    """Return whether `target[index] = value` makes a batch's labels, as `y[row, tags] = 1` does."""
    with step.aside():
        is_plain = not (target.requires_grad or step.follows(walk.leaves([index, value])))
        return is_plain and loaded_numbers.writes_at_loaded_places()


def _holds_a_setting(step: Step, function: Function, values: list[Any]) -> bool:
    """Return whether numbers of the code go into a loss's target, or into an update's state.

    Such work reads no result of the step, and would pass for the preparation of data.
    """
    if function.kind is Kind.LITERAL and step.awaits_loss:
        return LeafOrigin.here().is_typed_out()
    tensors = walk.leaves(values)
    if (
        function.kind is not Kind.OPERATION
        or function.name == "setitem"
        or step.counts_any(tensors)
    ):
        return False
    floats = any(type(value) is float and not loaded_numbers.is_loaded(value) for value in values)
    if step.awaits_loss:
        setting = function.name in _FILLED or (floats and bool(tensors))
    else:
        setting = floats and (function.facts.overwrites or any(map(step.is_state, tensors)))
    return setting and not frames.loading_data()
