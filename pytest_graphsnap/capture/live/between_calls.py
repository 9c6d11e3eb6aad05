"""Picks the operations between two model calls that belong to an open training step.

An operation belongs to it if it reads one of the step's tensors, as a loss does. The others prepare
data or a log. They run unrecorded, and their results become inputs where the step first uses them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...graph.step import Action
from ...graph.values import Ref
from ..intercept.context import Context
from ..model import walk
from ..pytorch import frames, private
from ..pytorch.functions import Function, Kind, identify
from ..tape.leaf_origins import LeafOrigin
from ..training.step_log import StepLog
from . import loaded_numbers
from .giving_up import own_work

__tracebackhide__ = True
EARLIER = "it differentiates a result that was computed before the step's first model call"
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


class BetweenCalls:
    """The modes of an `OpenStep` ask this before they record, and the step keeps it up to date."""

    def __init__(self, context: Context, log: StepLog, early: bool) -> None:
        assert context.joint
        self._context, self._log, self._status = context, log, context.status
        self._tape, self._tapes = context.tape, (context.tape, context.joint)
        self.model_is_running = False
        #: Whether the step began at a call without gradients, and has had none with them.
        self.early = early
        #: Whether a model has been called with gradients since the last backward pass.
        self.awaits_loss = False
        #: Whether a repeated model call has run unrecorded. Its backward pass is only counted.
        self.has_skipped_a_call = False
        self.backward_passes = 0
        #: The shapes that a table of one number for each of a model's classes may have.
        self.class_shapes: set[tuple[int, ...]] = set()
        self._made_unrecorded: Any = WeakIdKeyDictionary()
        self._kept_alive: list[torch.Tensor] = []

    def is_now(self) -> bool:
        """Return False while a model, its backward pass or its FSDP or DDP wrapper is running."""
        if self.model_is_running or self._status.in_backward:
            return False
        return not (self._status.distributed and frames.framework_step(None))

    def reads_the_step(self, operands: list[torch.Tensor]) -> bool:
        """Return whether one of these is the step's, and none is from a call that was skipped."""
        unknown = [tensor for tensor in operands if not self._is_known(tensor)]
        return len(unknown) < len(operands) and not self._reads_a_skipped_call(unknown)

    def takes_part(self, func: Any, args: Any, kwargs: dict[str, Any], is_special: bool) -> bool:
        """Return whether to record a call. A special one has its own handler in the session."""
        function, values = identify(func), [*args, *kwargs.values()]
        ours = self.reads_the_step(walk.leaves(values))
        if func in _BACKWARD:
            self._note_backward_pass(recorded=ours)
            return ours
        if ours and func is torch.Tensor.__setitem__ and self._fills_in_data(*args):
            for tape in self._tapes:
                tape.unbind(args[0])
            return False
        may_read_a_table = function.name == "getitem" or (ours and function.facts.broadcasts)
        if self.awaits_loss and may_read_a_table and not frames.loading_data():
            tables = self._tables_among(function.name, walk.leaves(values))
            self._make_constants(tables)
            ours |= bool(tables)
        if ours and (function.kind in _COMPUTING or is_special):
            if function.op == "torch.autograd.grad" and not kwargs.get("create_graph"):
                self._note_backward_pass(recorded=True)
            if func in _CLASS_WEIGHTS:
                self._note_class_weights(kwargs.get(_CLASS_WEIGHTS[func]))
            return True
        return function.kind is Kind.GRAD_MODE or self._uses_a_hyperparameter(function, values)

    def run_unrecorded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a call that prepares data or a log, and remember the tensors that it makes."""
        with self.unrecorded():
            result = func(*args, **kwargs)
            given = walk.leaves([*args])
            for tensor in walk.leaves(result):
                if not any(tensor is each for each in given):
                    self._made_unrecorded[tensor] = None
            return result

    def with_data_as_tensor(self, function: Function, args: Any) -> Any:
        """Turn the number in `x * reward` into a tensor if it is data, so that it is an input."""
        if not (function.name in _ARITHMETIC and args and isinstance(args[-1], int | float)):
            return args
        tensor, number = args[0], args[-1]
        with self.unrecorded():
            is_float = isinstance(tensor, torch.Tensor) and tensor.is_floating_point()
            if not (is_float and loaded_numbers.is_loaded(number)):
                return args
            is_scalar = tensor.dim() == 0 or tensor.dtype is torch.float64
            dtype = tensor.dtype if is_scalar else torch.float32
            return *args[:-1], torch.tensor(number, dtype=dtype, device="cpu")

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Run code of the program that is no part of the step. Its random draws are no gap."""
        try:
            with self._status.unrecorded():
                yield
        finally:
            self.forget_draws()

    def forget_draws(self) -> None:
        """Take the generators' present state as given, so that unrecorded draws make no gap."""
        with self._status.aside():
            for tape in self._tapes:
                tape.generators.after_draw()

    def _is_known(self, tensor: torch.Tensor) -> bool:
        """Return whether the step made or holds a tensor. An early call's inputs count as data."""
        if (origin := self._tape.known(tensor)) is None:
            return isinstance(tensor, nn.Parameter) and id(tensor) in self._tape.holdings.held
        given = type(origin) is Ref and self._tape.nodes[origin.index].op == "input"
        return not (self.early and given)

    def _reads_a_skipped_call(self, unknown: list[torch.Tensor]) -> bool:
        with private.no_torch_function():
            return self.has_skipped_a_call and any(tensor.grad_fn for tensor in unknown)

    def _note_backward_pass(self, recorded: bool) -> None:
        """Count a backward pass. One that is not recorded repeats the last, or else is a gap."""
        self.backward_passes += 1
        self.awaits_loss = False
        if recorded:
            return
        if self.has_skipped_a_call:
            self._log.repeat(Action.BACKWARD)
        else:
            self._tape.add("escape", (EARLIER,), {})

    def _fills_in_data(self, target: torch.Tensor, index: Any, value: Any) -> bool:
        """Return whether `target[index] = value` makes labels, as `y[row, tags] = 1` does."""
        with self.unrecorded():
            computed = target.requires_grad or self.reads_the_step(walk.leaves([index, value]))
            return not computed and loaded_numbers.writes_at_loaded_places()

    # Constants, whose values are compared although they come from outside the step.

    def _tables_among(self, op: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the operands that are constants of a loss.

        They were there before the step, and are spread over the batch as a mean is, or hold a
        number for each class, as in `ALPHA[labels]`.
        """
        with private.no_torch_function():
            older = (t for t in operands if not (t in self._made_unrecorded or self._is_known(t)))
            tables = [t for t in older if t.is_floating_point() and not t.requires_grad]
            if op == "getitem":
                is_a_lookup = len(operands) == 2 and operands[1].dtype is torch.int64
                return [t for t in tables if is_a_lookup and tuple(t.shape) in self.class_shapes]
            return [t for t in tables if any(_is_spread(t, other) for other in operands)]

    def _note_class_weights(self, weights: torch.Tensor | None) -> None:
        with own_work(self._context):
            if weights is not None and not (self._tape.known(weights) or weights.requires_grad):
                self._kept_alive.append(weights)
                self._make_constants([weights])

    def _make_constants(self, tensors: Iterable[torch.Tensor]) -> None:
        """Put tensors on the tapes as constants. One that does not outlive the step is a gap."""
        with own_work(self._context):
            for tensor in tensors:
                for tape in self._tapes:
                    tape.bind(tensor, tape.outside.tensor(tensor))

    def _uses_a_hyperparameter(self, function: Function, values: list[Any]) -> bool:
        """Return whether a literal number goes into a loss's target, or into an update's state.

        Label smoothing does that. It reads no result of the step, and would pass for loading data.
        A filled tensor such as `ones_like(y)` counts too, while a loss is awaited.
        """
        if function.kind is Kind.LITERAL and self.awaits_loss:
            return LeafOrigin.here().is_typed_out()
        tensors = walk.leaves(values)
        computes = function.kind is Kind.OPERATION and function.name != "setitem"
        if not computes or self._reads_a_skipped_call(tensors):
            return False
        floats = any(type(each) is float and not loaded_numbers.is_loaded(each) for each in values)
        if self.awaits_loss:
            setting = function.name in _FILLED or (floats and bool(tensors))
        else:
            setting = floats and (function.facts.overwrites or any(map(self._is_state, tensors)))
        return setting and not frames.loading_data()

    def _is_state(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has a parameter's shape, as a momentum or an average has."""
        weights = (t for t, _ in self._tape.holdings.held.values() if isinstance(t, nn.Parameter))
        with private.no_torch_function():
            plain = tensor.is_floating_point() and not tensor.is_nested
            return plain and any(weight.shape == tensor.shape for weight in weights)


def _is_spread(table: torch.Tensor, batch: torch.Tensor) -> bool:
    """Return whether a tensor of several numbers is broadcast along another's first axis."""
    if table.is_nested or batch.is_nested or table.numel() < 2 or batch.dim() < 2:
        return False
    return len(batch) > 1 and (table.dim() < batch.dim() or len(table) == 1)
