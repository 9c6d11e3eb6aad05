"""Runs a program on the CPU, within a budget."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Generator, Tensor

from ..capture.model.walk import map_leaves
from ..graph import ops
from ..graph.facts import facts
from ..graph.literals import literal_numbers
from ..graph.node import Node
from ..graph.types import tensors_in
from ..verify.answer import Reason, Refused
from ..verify.computation import Raised, Run, Settings, begin, off_by
from . import budget as limits
from .budget import Budget
from .calls import arguments_of, call, function_for, resolved
from .program import Program
from .sizing import Sizer

#: How far a stored float32 may be from what the code computed: half a step.
_STORED = 3e-8
#: The same for a Python number. Times the slack of the rule of agreement, it is one step.
_TYPED = 4e-9
#: The work of making one element of a leaf.
_SAMPLING = 2


@dataclass(frozen=True)
class Interpreter:
    """A program as a `Computation`. The program is not trusted."""

    program: Program
    budget: Budget
    sizer: Sizer
    #: The indices of the nodes whose results are rounded to their recorded dtype in every run.
    rounded: Container[int] = ()
    #: Is given each node's index, arguments and result, and returns the result to go on with.
    edit: Callable[[int, Sequence[Any], Any], Any] | None = None

    def __call__(self, values: Sequence[Tensor], settings: Settings) -> Run:
        program = self.program
        self.budget.spend(_SAMPLING * sum(value.numel() for value in values))
        state = _RunState(self._copies(values), settings, begin(settings))
        for at, node in program.indexed():
            if at == program.start:  # What the shared nodes did to the leaves does not count.
                state.values[: len(values)], state.flops = self._copies(values), 0
            state.values.append(self._step(at, node, state))
        if not program.own:
            state.values[: len(values)], state.flops = self._copies(values), 0
        try:
            results = [resolved(result, state.values) for result in program.results]
        except IndexError:  # A tuple whose length follows the values is shorter in this trial.
            raise Raised("getitem") from None
        random_state = torch.get_rng_state().tolist() if self._draws else []
        return Run(results, state.values, state.flops, random_state)

    def guards_hold(self, run: Run) -> bool:
        """Return whether the model's own checks let it get here with this run's values."""
        state = _RunState(list(run.values), Settings(), Generator())
        for at, node in enumerate(self.program.guards, len(run.values)):
            try:
                state.values.append(result := self._step(at, node, state))
            except Raised:
                break
            if node.op in ops.CHECKS:
                seen = resolved(node.args[1], [])
                now = result.tolist() if isinstance(result, Tensor) else result
                if not (now if isinstance(seen, bool) else now == seen):
                    return False
        return True

    @cached_property
    def _writes(self) -> bool:
        return any(map(ops.written, self.program.nodes))

    @cached_property
    def _draws(self) -> bool:
        return any(map(ops.draws, self.program.nodes))

    def _copies(self, values: Sequence[Tensor]) -> list[Any]:
        return [value.clone() for value in values] if self._writes else list(values)

    def _step(self, at: int, node: Node, state: _RunState) -> Any:
        settings, is_own = state.settings, at >= self.program.start
        function, noisy = function_for(node.op), is_own and settings.noise > 0
        try:
            args, kwargs = arguments_of(node, state.values, settings.dtype)
            self._pay(node, function, args, kwargs, state)
            if noisy and _rounds(node):
                args, kwargs = state.disturbed(node, args, kwargs)
            result = call(node, function, args, kwargs, settings)
            if settings.dtype and at in self.rounded:
                result = _rounded(result, node)
        except (Refused, Raised):
            raise
        except Exception as error:  # The arguments are untrusted, and torch raises every kind.
            raise Raised(node.op) from error
        if isinstance(result, Tensor):
            if node.shape is not None and result.dim() != len(node.shape):
                raise Raised(node.op)  # It is not the program that the file describes.
            if facts(node.op).uninitialised:  # What one side leaves unwritten has to show.
                result = torch.full_like(result, 77 + at % 40)
            if noisy and _is_rounded_table(node):
                result = off_by(result, max(settings.noise, _STORED), state.noise)
        return self.edit(at, args, result) if self.edit else result

    def _pay(self, node: Node, function: Any, args: Any, kwargs: Any, state: _RunState) -> None:
        """Charge a call to the budget before it runs."""
        operands = [resolved(operand, state.values) for operand in node.operands]
        elements, work, flops = self.sizer.measure(node, function, args, kwargs, operands)
        known = facts(node.op)
        if elements > limits.ELEMENTS and known.takes_lengths:
            raise Raised(node.op)  # Only this trial's integers are too large.
        if elements > limits.ELEMENTS or not (known.reorders or known.overlaps):
            state.elements += elements
        if state.elements > limits.ELEMENTS:
            raise Refused(Reason.TOO_LARGE)
        state.flops += flops
        self.budget.spend((work + limits.OVERHEAD) * (3 if state.settings.gradients else 1))


@dataclass
class _RunState:
    """The state of one run."""

    values: list[Any]
    settings: Settings
    noise: Generator
    flops: int = 0
    elements: int = 0

    def disturbed(self, node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return a call's arguments as if they had been rounded another way."""

        def disturb(value: Any) -> Any:
            if isinstance(value, Tensor):
                return off_by(value, self.settings.noise, self.noise)
            return disturb_number(value)

        def disturb_number(value: Any) -> Any:
            if node.dtype == "float64" or not _has_many_digits(value):
                return value
            upward = torch.rand((), generator=self.noise) < 0.5
            return value * (1 + _TYPED if upward else 1 - _TYPED)

        kept = int(bool(ops.written(node)))  # A tensor that is written to must not be a copy.
        args = (*args[:kept], *map_leaves(args[kept:], disturb))
        return args, {key: disturb_number(value) for key, value in kwargs.items()}


def _rounded(result: Tensor, node: Node) -> Tensor:
    """Round to the node's recorded dtype, and leave the gradient as it is."""
    if not ops.written(node):
        result = result.clone()
    with torch.no_grad():
        result.copy_(result.to(getattr(torch, str(node.dtype))))
    return result


def _rounds(node: Node) -> bool:
    return not (ops.only_moves(node) or facts(node.op).piecewise or node.op in ops.CHECKS)


def _has_many_digits(value: object) -> bool:
    """Return whether a number approximates another, as 0.79788456 does and 0.044715 does not."""
    return type(value) is float and float(f"{value:.6g}") != value


def _is_rounded_table(node: Node) -> bool:
    if node.op != "torch.tensor" or not any(t.dtype == "float32" for t in tensors_in(node.type)):
        return False
    return any(map(_has_many_digits, literal_numbers(node)))
