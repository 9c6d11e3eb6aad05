"""The dispatch mode that puts each operation's results into the `ValueLog`."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from ...graph.facts import facts_by_name
from ...graph.run_trace import BACKWARD, PARTS, UPDATE, Role, Traced
from ..model import walk
from ..pytorch import frames, private
from .common_weights import CommonWeights
from .projections import has_values
from .value_log import ValueLog

__tracebackhide__ = True
_NUMBER_TYPES = ("Tensor", "number", "float", "Optional[number]", "Optional[float]")
_PLACEMENT = ("device", "layout", "pin_memory", "generator", "memory_format", "non_blocking")
#: Of these, the first operand is a distribution. Its samples may be equal although it is not.
_SAMPLERS = ("multinomial", "bernoulli", "normal", "poisson", "binomial")


class _Facts(NamedTuple):
    name: str
    is_view: bool
    draws: bool
    uninitialised: bool
    #: Its arguments' names, and those of the arguments that it computes with if they are numbers.
    arguments: tuple[str, ...]
    numeric: frozenset[str]


@cache
def _facts(operator: Any) -> _Facts:
    schema = private.schema_of(operator)
    name = schema.name.partition("::")[2]
    return _Facts(
        name,
        operator.is_view and name != "lift_fresh",
        torch.Tag.nondeterministic_seeded in operator.tags,
        facts_by_name(name).uninitialised,
        tuple(each.name for each in schema.arguments),
        frozenset(each.name for each in schema.arguments if str(each.type) in _NUMBER_TYPES),
    )


class ValueMode(private.DispatchMode):
    """Follows the program's operations. A backward pass or torch's optimizer counts as one."""

    def __init__(
        self, log: ValueLog, weights: CommonWeights, after: Callable[[Exception | None], None]
    ) -> None:
        """`after` is called after each operation, with the error if following it raised one."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._log, self._weights, self._after = log, weights, after
        self.is_on = self.in_model = self.has_seen_a_model = False
        #: The values that the latest backward passes began from.
        self.losses: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or type(func) is not private.Operator or private.faking():
            return func(*args, **kwargs)
        finish, error = None, None
        with private.no_torch_function():
            try:
                finish = self._prepare(func, args, kwargs, frames.in_optimizer(sys._getframe(1)))
            except Exception as caught:
                error = caught
        result = func(*args, **kwargs)
        with private.no_torch_function():
            try:
                if finish:
                    finish([each for each in walk.leaves(result) if has_values(each)])
            except Exception as caught:
                error = caught
        self._after(error)
        return result

    def _prepare(
        self, func: Any, args: Any, kwargs: dict[str, Any], in_optimizer: bool
    ) -> Callable[[list[torch.Tensor]], None] | None:
        """Look at the operands before they are overwritten. Return what to do with the results."""
        facts, log = _facts(func), self._log
        written = list(filter(has_values, private.written_by(func, args, kwargs)))
        if in_optimizer or private.current_autograd_node():
            op, sources = (UPDATE, []) if in_optimizer else (BACKWARD, self.losses)

            def invalidate(results: list[torch.Tensor]) -> None:
                for tensor in written or results:
                    log.overwritten(tensor, op, sources)

            return None if facts.is_view else invalidate
        if facts.name in ("set_", "resize_", "record_stream") or func.namespace == "profiler":
            return None
        return self._read(facts, args, kwargs, written)

    def _read(
        self, facts: _Facts, args: Any, kwargs: dict[str, Any], written: list[torch.Tensor]
    ) -> Callable[[list[torch.Tensor]], None]:
        """Log a call's operands. Return the function that logs its results."""
        log = self._log
        given = dict(zip(facts.arguments, args)) | kwargs
        tensors = [each for each in walk.leaves([*given.values()]) if has_values(each)]
        numbers = {k: float(v) for k, v in given.items() if k in facts.numeric and _is_number(v)}
        stack, first_new = log.frames(), log.count
        unread = facts.name.endswith("_like") or facts.name.startswith("new_")
        operands = [] if unread else [log.value_of(each, stack) for each in tensors]
        may_be_a_result = self.has_seen_a_model and not self.in_model
        if may_be_a_result and operands and facts.name in (private.ITEM, *_SAMPLERS):
            self._note_result(operands[0])
        carried = bool(tensors) and log.is_carried(tensors[0])
        options = [_option(v) for k, v in given.items() if k not in numbers and k not in _PLACEMENT]
        fields = {
            "operands": tuple(each.index for each in operands),
            "numbers": tuple(numbers.values()),
            "options": zlib.crc32(repr(options).encode()),
            "in_model": self.in_model,
            "carried": carried,
            "name": operands[0].name if written and operands else "",
        }

        def finish(results: list[torch.Tensor]) -> None:
            for position, tensor in enumerate(written or results):
                if facts.is_view and (same := log.known(tensor)):
                    if may_be_a_result and same.index >= first_new:  # As in `numpy()`.
                        log.mark_if_unused(same, Role.RESULT)
                    continue
                writes = []
                if not facts.is_view:
                    numbers_ = [*numbers.values()]
                    self._weights.computed(facts.name, facts.draws, numbers_, tensors, tensor)
                    writes = log.overwritten(tensor, PARTS)
                if facts.uninitialised:
                    tensor.zero_()  # What memory happened to hold would differ from run to run.
                    continue
                value = log.add(tensor, facts.name, stack, **fields)
                writes.append(value.index)
                # An operation's later results are often by-products.
                if may_be_a_result and (written or not position):
                    is_state = written and log.is_carried(tensor) and tensor.numel() > 1
                    log.mark_if_unused(value, Role.STATE if is_state else Role.RESULT)

        return finish

    def _note_result(self, value: Traced) -> None:
        if value.op == "random_":  # A seed, as a data loader draws. Common draws ignore it.
            self._log.use(value.index)
        else:
            self._log.mark(value, Role.RESULT)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _option(value: Any) -> object:
    """Return an argument as something whose `repr` is the same in every run."""
    if isinstance(value, list | tuple):
        return [_option(each) for each in value]
    if isinstance(value, torch.Tensor):
        return tuple(value.shape) if has_values(value) else None
    return value if isinstance(value, int | float | str | torch.dtype) else None
