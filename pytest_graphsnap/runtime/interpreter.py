"""Runs one side of a question on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..capture.model.walk import leaves, map_leaves
from ..graph import ops
from ..graph.facts import Aliases, facts
from ..graph.modes import CUSTOM_GRAD, NO_GRAD, autocast_in
from ..graph.node import Node
from ..graph.types import tensors_in
from ..graph.values import Make, Ref, Sym, Value
from ..verify.answer import Reason
from . import budget as limits
from .budget import Budget, Refused
from .calls import constant_for, function_for
from .question import Program, Question
from .sizing import Sizer
from .steps import is_piecewise, literal_numbers

#: Say where a result goes, and not what it is.
_DROPPED = ("device", "layout", "pin_memory", "requires_grad", "non_blocking")
#: How far a stored constant may be from what the code computed: half a step of float32.
_STORED = 3e-8


class Raised(Exception):
    """torch refused a call."""

    def __init__(self, op: str) -> None:
        self.op = op


@dataclass(frozen=True)
class Settings:
    #: What every float is computed in. None leaves each operation its own dtype.
    dtype: torch.dtype | None = torch.float64
    #: Each operand of rounding arithmetic is off by about this share, differently for each seed.
    noise: float = 0.0
    seed: int = 0
    gradients: bool = False
    #: Whether a dropout in eval mode has an effect, as it would in training.
    training: bool = False
    #: Hears of each of the side's own nodes, with its arguments and its result.
    observer: Callable[[int, Any, Any], None] | None = None


@dataclass
class Run:
    #: The leaves, as the caller would see them afterwards, and then each node's result.
    values: list[Any]
    results: list[Any] = field(default_factory=list)
    flops: int = 0
    elements: int = 0
    random_state: list[int] = field(default_factory=list)


class Interpreter:
    def __init__(self, question: Question, budget: Budget, sizer: Sizer) -> None:
        self._question, self._budget, self._sizer = question, budget, sizer
        self._writes = any(map(ops.written, question.nodes()))
        self._draws = any(map(ops.draws, question.nodes()))
        self._noise = torch.Generator()

    def run(self, program: Program, given: Sequence[torch.Tensor], settings: Settings) -> Run:
        torch.set_default_dtype(settings.dtype or torch.float32)
        torch.default_generator.manual_seed(0)
        self._noise.manual_seed(settings.seed)
        run = Run(self._fresh(given))
        for node in self._question.shared:
            run.values.append(self._step(node, run, settings, None))
        run.values[: len(given)], run.flops = self._fresh(given), 0
        for at, node in enumerate(program.nodes):
            run.values.append(self._step(node, run, settings, at))
        try:
            run.results = [_value(result, run.values, None) for result in program.results]
        except IndexError:  # A tuple whose length follows the values is shorter in this trial.
            raise Raised("getitem") from None
        run.random_state = torch.get_rng_state().tolist() if self._draws else []
        return run

    def is_possible(self, program: Program, run: Run) -> bool:
        """Whether the model's own checks let it get here with this run's values."""
        values = Run(list(run.values))
        for node in program.guards:
            try:
                values.values.append(result := self._step(node, values, Settings(), None))
            except Raised:
                break
            if node.op in ops.CHECKS:
                seen = _value(node.args[1], [], None)
                if not (result if isinstance(seen, bool) else _plain(result) == seen):
                    return False
        return True

    def _fresh(self, given: Sequence[torch.Tensor]) -> list[Any]:
        return [tensor.clone() for tensor in given] if self._writes else list(given)

    def _step(self, node: Node, run: Run, settings: Settings, own: int | None) -> Any:
        function, values, dtype = function_for(node.op), run.values, settings.dtype
        try:
            args = _value(node.args, values, dtype)
            kwargs = {
                k: _value(v, values, dtype) for k, v in node.kwargs.items() if k not in _DROPPED
            }
            operands = [_value(operand, values, None) for operand in node.operands]
            elements, work, flops = self._sizer.measure(node, function, args, kwargs, operands)
            run.elements += elements if elements > limits.ELEMENTS or not _is_view(node) else 0
            run.flops += flops
            if run.elements > limits.ELEMENTS:
                raise Refused(Reason.TOO_LARGE)
            self._budget.spend((work + limits.OVERHEAD) * (3 if settings.gradients else 1))
            if settings.noise and own is not None and _rounds(node):
                args = self._disturbed(node, args, settings.noise)
            result = _call(node, function, args, kwargs, settings)
        except Refused:
            raise
        except Exception as error:  # The arguments are untrusted, and torch raises every kind.
            raise Raised(node.op) from error
        if facts(node.op).uninitialised and isinstance(result, torch.Tensor):
            result = torch.full_like(result, 1 if own is None else 77 + own % 40)
        if settings.noise and own is not None and _is_rounded_constant(node):
            result = self._off_by(result, max(settings.noise, _STORED))
        if settings.observer and own is not None:
            settings.observer(own, args, result)
        return result

    def _disturbed(self, node: Node, args: Any, noise: float) -> Any:
        kept = int(bool(ops.written(node)))
        return (*args[:kept], *map_leaves(args[kept:], lambda value: self._off_by(value, noise)))

    def _off_by(self, value: Any, share: float) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        draw = torch.rand(value.shape, generator=self._noise, dtype=value.dtype)
        return value * draw.sub_(0.5).mul_(4 * share).add_(1)


def _call(node: Node, function: Any, args: Any, kwargs: Any, settings: Settings) -> Any:
    if facts(node.op).dropout and not ops.draws(node):
        rate = kwargs.get("p", 0.5) if settings.training else 0
        # Smooth, keyed on the rate, and as little linear as dropping is.
        return args[0] * (1 + rate * args[0].tanh()) if rate else args[0]
    if not node.modes:
        return function(*args, **kwargs)
    autocast = None if settings.dtype else autocast_in(node.modes)
    stopped = NO_GRAD in node.modes or CUSTOM_GRAD in node.modes
    with torch.set_grad_enabled(not stopped):
        if autocast:
            with torch.autocast("cpu", constant_for(autocast.dtype)):
                return function(*args, **kwargs)
        result = function(*args, **kwargs)
    # A view that was made without gradients says that it has one, and passes none on.
    detach = stopped and not ops.written(node)
    return map_leaves(result, lambda v: v.detach() if leaves(v) else v) if detach else result


def _value(value: Value, values: list[Any], dtype: torch.dtype | None) -> Any:
    kind = type(value)
    if kind is Ref:
        found = values[value.index]
        for position in value.item:
            found = found[position]
        return found
    if kind is tuple:
        return tuple([_value(item, values, dtype) for item in value])
    if kind is Sym:
        found = constant_for(value.text)
        return dtype if dtype and getattr(found, "is_floating_point", False) else found
    if kind is not Make:
        return value
    build = {"list": list, "slice": lambda ends: slice(*ends), "complex": lambda z: complex(*z)}
    if value.kind not in build:
        raise Refused(Reason.NOT_PURE, value.kind)
    return build[value.kind](_value(value.items, values, dtype))  # type: ignore[operator]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value


def _is_view(node: Node) -> bool:
    known = facts(node.op)
    return known.reorders or known.overlaps


def _rounds(node: Node) -> bool:
    moves = facts(node.op).aliases is Aliases.FIRST or node.op in ("torch.cat", "setitem")
    return not (moves or is_piecewise(node) or node.op in ops.CHECKS)


def _is_rounded_constant(node: Node) -> bool:
    """Whether its digits are those of a float32, and not those that somebody typed."""
    if node.op != "torch.tensor" or not any(t.dtype == "float32" for t in tensors_in(node.type)):
        return False
    return any(float(f"{number:.6g}") != number for number in literal_numbers(node))
