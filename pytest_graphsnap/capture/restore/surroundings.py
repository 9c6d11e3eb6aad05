"""Puts back what a callable can reach besides its model: other modules, and optimizers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..listener import Listener
from ..model.reachability import is_training_state, reachable
from .guard import Guard
from .lazy_modules import is_lazy


class Trained(Listener):
    """Has a guard save each optimizer, scheduler or scaler just before the run changes it."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def before_training(self, value: Any) -> None:
        self._guard.watch_while_running(value)


@contextmanager
def surroundings(model: Any, roots: list[nn.Module]) -> Iterator[Guard]:
    """Yield a guard of what the callable reaches outside `roots`, and restore that at the end."""
    guard = Guard()
    found = [] if isinstance(model, nn.Module) else [each.value for each in reachable({"": model})]
    own = {id(module): module for root in roots if found for module in root.modules()}
    near = [value for value in found if issubclass(type(value), nn.Module) and id(value) not in own]
    others = {
        id(module): module for root in near for module in root.modules() if id(module) not in own
    }
    guard.skip([*own.values(), *others.values()])
    for module in others.values():
        if not is_lazy(module):
            guard.watch_module(module)
    for value in found:
        if is_training_state(value):
            guard.watch(value, (None, ()))

    def stepping(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        guard.watch_while_running(optimizer)

    try:
        with register_optimizer_step_pre_hook(stepping):
            yield guard
    finally:
        guard.restore()
        guard.inner = ()  # They refer back to it, and their copies are to be freed at once.
