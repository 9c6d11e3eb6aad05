"""Adds to the holdings, or *adopts*, the models that a run *meets*: uses, but was not given."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from ...graph.model import Origin
from ...graph.paths import join
from ..model.holdings import is_wrapper, tensors_of
from ..model.inventory import Inventory
from ..model.reachability import Reached, named_globals, reachable
from ..pytorch import private
from ..pytorch.frames import in_functional_call, model_frames
from .node_list import NodeList


class MetModels:
    def __init__(self, tape: NodeList) -> None:
        self._tape, self._holdings = tape, tape.holdings
        self._excluded: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()

    def exclude(self, module: nn.Module) -> None:
        """Never adopt this module, such as one that the run itself builds."""
        self._excluded[id(module)] = module

    def is_new(self, module: nn.Module) -> bool:
        return id(module) not in self._holdings.modules and id(module) not in self._excluded

    def adopt_module(self, module: nn.Module) -> None:
        """Adopt the outermost model around a module that is being called or changed."""
        if not private.is_built(module) or is_wrapper(type(module)):
            return
        is_model = self._is_model(module)  # Only then search thoroughly.
        if self._adopt_around(lambda outer: any(m is module for m in outer.modules()), is_model):
            return
        if is_model:
            self._adopt(Reached(module, type(module).__name__, None))
        else:
            self.exclude(module)

    def adopt_tensor(self, tensor: torch.Tensor) -> None:
        """Adopt the model that a tensor of unknown origin belongs to, or a lone parameter."""
        weight = isinstance(tensor, nn.Parameter)
        owned = self._adopt_around(lambda m: any(t is tensor for t in tensors_of(m)), weight)
        if weight and not owned:
            found = next((each for each in self._reachable(True) if each.value is tensor), None)
            name = self._name(found) if found else self._holdings.unused("parameter")
            self._holdings.hold(tensor, name, "param", Origin.MET)
            for listener in self._tape.listeners:
                listener.met_tensor(tensor)

    def _adopt_around(self, holds: Callable[[nn.Module], bool], thorough: bool) -> bool:
        """Adopt the first reachable model that `holds` accepts. Return whether there was one."""
        for found in self._reachable(thorough):
            module = found.value
            candidate = issubclass(type(module), nn.Module) and self.is_new(module)
            if candidate and private.is_built(module) and holds(module) and self._is_model(module):
                self._adopt(found)
                return True
        return False

    def _reachable(self, thorough: bool) -> Iterator[Reached]:
        """Yield each running frame's `self`, outermost first; if `thorough`, all it reaches."""
        for frame in model_frames():
            if thorough:
                global_variables = named_globals(frame.f_code, frame.f_globals)
                yield from reachable({**frame.f_locals, **global_variables})
            elif frame.f_code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                yield Reached(owner, type(owner).__name__, None)

    def _is_model(self, module: nn.Module) -> bool:
        """Whether it has tensors of its own, which were there before the run."""
        own = [tensor for tensor in tensors_of(module) if id(tensor) not in self._holdings.held]
        if not own or in_functional_call():
            return False
        return not any(nn.parameter.is_lazy(t) or self._tape.made(t) for t in own)

    def _adopt(self, found: Reached) -> None:
        holdings = self._holdings
        modules = holdings.adopt(found.value, self._name(found, root=True), Origin.MET)
        inventory = Inventory()
        inventory.skip([*holdings.all_modules(), *holdings.wrappers])
        for module in modules:
            inventory.watch_module(module)
        holdings.hold_found(inventory)
        for listener in self._tape.listeners:
            listener.met_modules(modules)

    def _name(self, found: Reached, root: bool = False) -> str:
        """Return a free path: below a known module if there is one, or else its variable name."""
        holdings, names = self._holdings, [found.name.replace(".", "_")]
        step: Any = found.holder
        while step and id(step.value) not in holdings.modules:
            names.insert(0, step.name.replace(".", "_"))
            step = step.holder
        if step:
            return holdings.unused(join(holdings.modules[id(step.value)][1][0], ".".join(names)))
        if root and not holdings.modules and not holdings.state:
            return ""
        return holdings.unused("_".join(names[-2:] if names[-1].isdigit() else names[-1:]))
