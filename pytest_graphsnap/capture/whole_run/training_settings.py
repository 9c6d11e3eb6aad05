"""The settings of training, which a short run's values may not show: a threshold, a late rate."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial, wraps
from inspect import signature
from typing import Any

from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...graph.node import Source
from ...graph.run_trace import WHOLE_RUN, Noted
from ..pytorch import frames, mixed_precision, private
from ..pytorch.patch_table import Target, Wrapper
from ..training.group_settings import group_settings, setting
from ..training.schedule import schedules

#: The calls whose order counts, each with those of its arguments that are settings.
_CALLS = {
    Target.CLIP_NORM: ("max_norm", "norm_type"),
    Target.CLIP_VALUE: ("clip_value",),
    Target.SCALER_SCALE: (),
    Target.SCALER_UNSCALE: (),
    Target.SCALER_STEP: (),
    Target.SCALER_UPDATE: (),
}
_Stack = tuple[Source, ...]


class TrainingSettings:
    def __init__(self) -> None:
        self._calls: dict[str, _Stack] = {}
        self._autocasts: dict[str, _Stack] = {}
        self._schedulers: list[tuple[Any, _Stack]] = []
        self._schedules = 0
        #: For each optimizer: where it was made, and the sum of all its rates so far.
        self._stacks: Any = WeakIdKeyDictionary()
        self._totals: Any = WeakIdKeyDictionary()

    def made(self, optimizer: Optimizer, stack: _Stack) -> None:
        self._stacks[optimizer] = stack

    def has_optimizer(self) -> bool:
        return bool(self._stacks)

    def scheduled(self, scheduler: Any, stack: _Stack) -> None:
        self._schedulers.append((scheduler, stack))

    def called(self, text: str, stack: _Stack) -> None:
        if len(self._calls) < 32:  # A threshold may be another number in each step.
            self._calls.setdefault(text, stack)

    def calling_model(self, stack: Callable[[], _Stack]) -> None:
        """Note an autocast for a GPU around a model's call, which on a CPU changes no value."""
        for each in mixed_precision.entered.autocasts[-1:]:
            if each.device != "cpu" and mixed_precision.is_enabled_as_written(each):
                self._autocasts.setdefault(f"{each.device}, {each.fast_dtype}", stack())

    def stepped(self, optimizer: Optimizer) -> None:
        rates = (group.get("lr") for group in optimizer.param_groups)
        highest = max((rate for rate in rates if isinstance(rate, int | float)), default=0)
        self._totals[optimizer] = self._totals.get(optimizer, 0.0) + highest

    def of_optimizer(self, optimizer: Optimizer, step: int, names: Any) -> Iterator[Noted]:
        """Yield the settings of each trained parameter, and the schedules that are new."""
        whole = {"optimizer": type(optimizer).__name__, "sum of all rates": self._totals[optimizer]}
        if not type(optimizer).__module__.startswith("torch."):
            del whole["optimizer"]  # Its operations are followed, so it may be renamed.
        for group in optimizer.param_groups:
            settings = group_settings(optimizer, group) | whole
            for each in group["params"]:
                if each.requires_grad:
                    name = names.get(each) or f"a parameter of shape {tuple(each.shape)}"
                    yield Noted(step, name, settings, self._stacks.get(optimizer, ()))
        new, self._schedulers = dict(self._schedulers), []
        parts = {id(part) for each in new for part in private.scheduler_parts(each)[0]}
        for scheduler in (each for each in new if id(each) not in parts):
            self._schedules += 1
            found = {str(asdict(each)): asdict(each) for each in schedules(scheduler)}
            settings = {"schedule": [found[key] for key in sorted(found)]}
            yield Noted(WHOLE_RUN, f"scheduler {self._schedules}", settings, new[scheduler])

    def of_run(self) -> Iterator[Noted]:
        for name, found in ("clipping and scaling", self._calls), ("autocast", self._autocasts):
            stack = tuple(line for lines in found.values() for line in lines[:1])
            yield Noted(WHOLE_RUN, name, {name: "; ".join(found) or "none"}, stack)


def call_wrappers(called: Callable[[str], None]) -> Mapping[Target, Wrapper]:
    """Return patches that give `called` each call of clipping or of a scaler, as a text."""

    def wrap(target: Target, real: Any) -> Any:
        @wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            result = real(*args, **kwargs)
            given = parameters.bind(*args, **kwargs)
            given.apply_defaults()
            settings = {name: float(given.arguments[name]) for name in _CALLS[target]}
            if not settings:
                is_on = args[0].is_enabled() or mixed_precision.lost_settings(args[0]) is not None
                if is_on and not frames.called_by_torch():
                    called(f"scaler.{target.attribute}()")
            elif math.isfinite(next(iter(settings.values()))):  # Or it only measures the norm.
                listed = ", ".join(f"{name}={setting(each)}" for name, each in settings.items())
                called(f"{target.attribute}({listed})")
            return result

        parameters = signature(real)
        return call

    return {target: partial(wrap, target) for target in _CALLS}
