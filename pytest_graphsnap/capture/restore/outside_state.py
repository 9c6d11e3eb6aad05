"""What a call changes outside its model and its inputs, and so for the calls after it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ...graph.gaps import COUNTER
from ...graph.tags import Flag
from ...graph.values import Make, Ref
from ..listener import Listener
from ..model import walk
from ..model.holdings import tensors_of
from ..model.inventory import Inventory
from ..model.reachability import Reached, is_training_state, reachable, referenced
from ..pytorch import private
from ..tape.buffer_values import branches_on_counter
from ..tape.left_behind import keep_settings, plain_value
from ..tape.tape import Tape
from .guard import Guard
from .random_state import RandomState

#: torch's switches for the whole process, each with its getter and its setter.
_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "torch.is_grad_enabled()": (torch.is_grad_enabled, torch.set_grad_enabled),
    "torch.get_default_dtype()": (torch.get_default_dtype, torch.set_default_dtype),
}
_PYTHON_DRAW = "the code draws from Python's or NumPy's generator, which is not followed"
_BOUND_EARLY = "a method such as `scheduler.step` was bound before the call, and so is no event"
_HOOK_LEFT = "the call leaves a hook on a module; `warmup=1` records what that does"


class OutsideState(Listener):
    """Records and undoes changes to torch's switches, and to objects such as a moving average.

    An object counts if the callable can reach it, and the run writes to or replaces a tensor that
    it holds. Any other, such as a cache that the run only fills, stays as the run leaves it.
    """

    def __init__(self, tape: Tape, model: Any, guard: Guard, random: RandomState) -> None:
        """`random` is the state that the run starts from."""
        # The tape holds its listeners, and a cycle would keep the run's tensors alive.
        self._tape: Tape = weakref.proxy(tape)
        self._model, self._guard, self._random = model, guard, random
        found = [] if isinstance(model, nn.Module) else list(reachable({"": model}))
        self._bound_early = any(_is_bound_event(each.value) for each in found)
        self._holders = [_Holder(each) for each in found if _is_holder(each.value, guard)]
        self._written: set[int | None] = set()
        self._switched: dict[str, Any] = {}
        self._drew = self._counted = False
        self._first_hook = RemovableHandle.next_id

    @contextmanager
    def observing(self) -> Iterator[None]:
        switches = {name: get() for name, (get, _) in _SWITCHES.items()}
        counts = _integers_of(self._model)
        try:
            yield
        finally:
            self._drew = self._random.drew_in_python()
            self._counted = _integers_of(self._model) != counts
            for name, (get, set_) in _SWITCHES.items():
                if get() != switches[name]:
                    self._switched[name] = get()
                    set_(switches[name])
            self._holders = [each for each in self._holders if self._is_updated(each)]
            for holder in self._holders:
                self._guard.take_over(holder.inventory)

    def before_write(self, tensor: torch.Tensor, data: bool) -> None:
        if self._holders:
            self._written.add(private.storage_id(tensor))

    def returned(self, output: Any) -> None:
        tape, modules = self._tape, self._tape.holdings.all_modules()
        if self._drew or self._guard.drew_in_python():
            tape.declare_gap(_PYTHON_DRAW)
        if any(map(self._has_new_hook, filter(private.has_call_hooks, modules))):
            tape.declare_gap(_HOOK_LEFT)
        if self._bound_early:
            tape.declare_gap(_BOUND_EARLY)
        if self._counted or branches_on_counter(tape):
            tape.declare_gap(COUNTER)
        for name, value in self._switched.items():
            tape.add("keep", (name, plain_value(value, tape)), {}, None, (Flag.SETTING,))
        for holder in self._holders:
            changes = list(holder.inventory.changed())
            keep_settings(tape, changes, holder.value)
            # What it now holds is put back, but is still a result that the call has left somewhere.
            tape.outside.kept_alive += [change.after for change in changes]
            for origin in map(tape.known, holder.replaced()):
                if type(origin) is Ref and origin.index in tape.outside.origins:
                    tape.outside.origins[origin.index].replaced = True

    def _has_new_hook(self, module: nn.Module) -> bool:
        """Return whether the run left a hook on a module. FSDP adds its own on the first call."""
        hooks = (table[key] for table, key in private.hooks_since(module, self._first_hook))
        packages = (getattr(getattr(hook, "hook", hook), "__module__", "") for hook in hooks)
        return any(not str(package).startswith("torch.distributed.") for package in packages)

    def _is_updated(self, holder: _Holder) -> bool:
        """Whether the run wrote to one of its tensors, or used one and replaced it."""
        written = not self._written.isdisjoint(map(private.storage_id, holder.tensors))
        return written or any(map(self._tape.known, holder.replaced()))


class _Holder:
    """An object outside the model that holds tensors, with its attributes as before the run."""

    def __init__(self, found: Reached) -> None:
        self.value, self.tensors = found.value, list(_tensors_in(found.value))
        self.inventory = Inventory()
        self.inventory.watch_attributes(found.value, (None, (Make("attr", (found.name,)),)))

    def replaced(self) -> list[torch.Tensor]:
        """Return the tensors that it held, and holds no longer."""
        now = set(map(id, _tensors_in(self.value)))
        return [tensor for tensor in self.tensors if id(tensor) not in now]


def _is_holder(value: Any, guard: Guard) -> bool:
    kind = type(value)
    if walk.is_opaque(kind) or issubclass(kind, nn.Module) or is_training_state(value):
        return False
    return id(value) not in guard.found_at and next(_tensors_in(value), None) is not None


def _is_bound_event(value: Any) -> bool:
    """Whether it is a bound method of a scheduler or the like, which our patches would miss.

    An optimizer's `step` is not missed, since it is patched inside its decorator.
    """
    if type(value) is not MethodType or not is_training_state(value.__self__):
        return False
    return value.__name__ != "step" or not isinstance(value.__self__, torch.optim.Optimizer)


def _tensors_in(holder: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in an object's attributes, and in its lists, dicts and modules."""
    for value in getattr(holder, "__dict__", {}).values():
        items = value.values() if isinstance(value, dict) else [value]
        for item in value if isinstance(value, list | tuple) else items:
            if issubclass(type(item), torch.Tensor):
                yield item
            elif issubclass(type(item), nn.Module):
                yield from tensors_of(item)


def _integers_of(model: Any) -> list[int]:
    """Return the integers in the global and enclosed variables that a function names."""
    variables = referenced(model) if isinstance(model, FunctionType) else {}
    return [value for value in variables.values() if type(value) is int]
