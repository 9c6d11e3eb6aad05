"""Lazy modules, whose initialisation is neither recorded nor undone."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import nn

from .recorder import Recorder


def is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def watch_once_initialised(lazy: list[nn.Module], recorder: Recorder, stack: ExitStack) -> None:
    """Step aside while each module's own hook initialises it, and guard it from then on."""
    waiting = {id(module) for module in lazy}
    aside = ExitStack()
    stack.callback(aside.close)

    def before(module: nn.Module, _: Any) -> None:
        if id(module) in waiting:
            aside.enter_context(recorder.aside())

    def after(module: nn.Module, _: Any) -> None:
        if id(module) in waiting:
            waiting.remove(id(module))
            for handle in handles.pop(id(module)):
                handle.remove()
            recorder.guard.watch_module(module)
            aside.close()

    handles = {
        id(m): (
            m.register_forward_pre_hook(before, prepend=True),
            m.register_forward_pre_hook(after),
        )
        for m in lazy
    }
    for handle in (handle for pair in handles.values() for handle in pair):
        stack.callback(handle.remove)
