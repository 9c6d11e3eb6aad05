"""Puts back what a run changes: attributes, containers, tensors, gradients and generators.

Copying the model instead would double its memory, and fails on lazy and pruned modules.
"""

from __future__ import annotations

import pickle
import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..listener import Listener
from ..model import walk
from ..model.inventory import MISSING, Inventory, same_items
from ..pytorch import private
from .saved_tensors import SavedTensors

#: No write to a NumPy array is seen, so all up to this many bytes are copied.
_LARGEST_ARRAY = 2**26


class Guard(Inventory, Listener):
    """An inventory that also saves tensors' values before they change, and can `restore` all."""

    def __init__(self, early_weights: bool = True) -> None:
        """Without `early_weights`, a weight is saved only when a write to it is announced."""
        super().__init__()
        #: Other guards, restored at other times, that must be told of writes too.
        self.also: Sequence[Guard] = ()
        #: Guards that are restored before this one. What they have saved, they saved earlier.
        self.inner: Sequence[Guard] = ()
        self._saved = SavedTensors(early_weights)
        #: By id: a generator's getter and setter, and its state before the run.
        self._generators: dict[int, tuple[Any, Any, Any]] = {}
        self._taken_over: list[Any] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._classes: list[tuple[nn.Module, type[nn.Module]]] = []
        #: The handles of hooks that the run put on tensors.
        self._hooks: list[Any] = []
        self._met: list[nn.Module] = []
        self._first_hook = RemovableHandle.next_id

    # Saving.

    def watch_module(self, module: nn.Module) -> None:
        super().watch_module(module)
        self._classes.append((module, type(module)))  # A parametrization swaps it.

    def watch_parameter(self, parameter: torch.Tensor) -> None:
        super().watch_parameter(parameter)
        self._saved.watch(parameter, weight=True)

    def watch_tensor(self, tensor: torch.Tensor) -> None:
        super().watch_tensor(tensor)
        if not any(tensor in guard._saved for guard in self.inner):
            self._saved.watch(tensor, weight=isinstance(tensor, nn.Parameter))

    def watch_while_running(self, value: Any) -> None:
        """Watch an object, such as an optimizer, from inside the model's code."""
        with private.no_dispatch_mode(), private.no_torch_function():
            self.watch(value, (None, ()))

    def watch_opaque(self, value: Any) -> None:
        if _is_writable_array(value):
            self._arrays.append((value, value.copy()))
        else:
            self.met_generator(value)

    def take_over(self, inventory: Inventory) -> None:
        """Also restore the containers of another inventory. `changed` does not list them."""
        self._taken_over += inventory._copies

    def drew_in_python(self) -> bool:
        """Return whether a `random.Random` or a NumPy generator of the model's has advanced."""
        return any(
            not isinstance(state, torch.Tensor) and pickle.dumps(read()) != pickle.dumps(state)
            for read, _, state in self._generators.values()
        )

    # A session's callbacks.

    def hooked(self, handle: RemovableHandle) -> None:
        self._hooks.append(handle)

    def met_tensor(self, tensor: torch.Tensor) -> None:
        self._saved.watch_unknown(tensor)

    def met_modules(self, modules: Sequence[nn.Module]) -> None:
        self.skip(modules)
        self._met += modules
        for module in modules:
            self.watch_module(module)

    def met_generator(self, value: Any) -> None:
        read: Callable[[], Any]
        write: Callable[[Any], Any]
        kind = type(value)
        if issubclass(kind, torch.Generator) or kind.__module__ == "numpy.random.mtrand":
            read, write = value.get_state, value.set_state
        elif issubclass(kind, random.Random) and kind is not random.SystemRandom:
            read, write = value.getstate, value.setstate
        elif kind.__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
            bits = value.bit_generator
            read, write = partial(getattr, bits, "state"), partial(setattr, bits, "state")
        else:
            return
        if id(value) not in self._generators:
            self._generators[id(value)] = (read, write, read())

    def before_write(self, tensor: torch.Tensor, data: bool) -> None:
        """Save what a write is about to change, if that was there before the run."""
        for guard in (self, *self.also):
            guard._saved.before_write(tensor, data)

    def before_backward(self) -> None:
        """Set `.grad` aside, so that a backward pass starts from none and leaves none."""
        for guard in (self, *self.also):
            guard._saved.clear_gradients()

    def reached_leaf(self, leaf: torch.Tensor) -> None:
        """Save and clear the `.grad` of a leaf that only the autograd graph leads to."""
        if not any(leaf in guard._saved for guard in (self, *self.also)):
            self._saved.watch(leaf, early=False)
            leaf.grad = None

    # Putting back.

    def restore(self) -> None:
        # The earliest copy of a thing counts.
        for live, before, _, _ in reversed(self._copies + self._taken_over):
            if not same_items(live, before):
                _refill(live, before)
        for live in filter(None, self._empty):
            live.clear()
        for value, before, _ in self._slots:
            for name in walk.slots_of(type(value)):
                if name in before:
                    if getattr(value, name, MISSING) is not before[name]:  # It may be read-only.
                        object.__setattr__(value, name, before[name])
                elif hasattr(value, name):
                    object.__delattr__(value, name)
        for _, write, state in self._generators.values():
            write(state)
        for handle in self._hooks:
            handle.remove()
        for module, kind in reversed(self._classes):
            if type(module) is not kind:
                module.__class__ = kind
        for module in self._met:  # The run may have hooked it before it was met.
            for table, key in private.hooks_since(module, self._first_hook):
                del table[key]
        self._saved.restore()
        for array, before in self._arrays:
            array[...] = before


def _is_writable_array(value: Any) -> bool:
    plain = type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"
    return plain and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY


def _refill(live: Any, before: Any) -> None:
    if isinstance(live, dict):
        # Subclasses such as transformers' outputs forbid these methods.
        base: Any = OrderedDict if isinstance(live, OrderedDict) else dict
        base.clear(live)
        for key, value in before.items():
            base.__setitem__(live, key, value)
    else:
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(before)
