"""Lazy modules, whose initialisation is neither recorded nor undone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from ..listener import Listener
from ..status import Status
from .guard import Guard


def is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


class LazyModules(Listener):
    """Stops recording while a lazy module's own hook initialises it, and then saves its state."""

    def __init__(self, modules: list[nn.Module], status: Status, guard: Guard) -> None:
        self._modules, self._status, self._guard = modules, status, guard
        self._hooks: dict[int, ExitStack] = {}
        self._aside = ExitStack()

    @contextmanager
    def observing(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._modules:
                hooks = self._hooks[id(module)] = stack.enter_context(ExitStack())
                hooks.enter_context(module.register_forward_pre_hook(self._before, prepend=True))
                hooks.enter_context(module.register_forward_pre_hook(self._after))
                hooks.enter_context(module.register_forward_hook(self._resume, always_call=True))
            yield

    def _before(self, module: nn.Module, _: Any) -> None:
        self._aside.enter_context(self._status.aside())

    def _resume(self, *_: Any) -> None:
        """Record again. If initialising raises, torch calls this and skips `_after`."""
        self._aside.close()

    def _after(self, module: nn.Module, _: Any) -> None:
        self._resume()
        self._hooks[id(module)].close()
        with self._status.aside():
            self._guard.watch_module(module)
