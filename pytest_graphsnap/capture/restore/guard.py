"""Puts back what a run changes: attributes, containers, tensors, gradients and generators.

Copying the model instead would double its memory, and fails on lazy and pruned modules.
"""

from __future__ import annotations

import random
import weakref
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..listener import Listener
from ..model import walk
from ..model.inventory import Inventory, same_items
from ..pytorch import private

#: Tensors up to this size are copied beforehand, in case a write comes that no mode sees.
_COPIED_EARLY = 2**16
#: No write to a NumPy array is seen, so all up to this many bytes are copied.
_LARGEST_ARRAY = 2**26


@dataclass(slots=True)
class _Saved:
    """A tensor before its first write: how it viewed its storage, and its flags."""

    tensor: torch.Tensor
    view: torch.Tensor
    requires_grad: bool
    leaf: bool
    version: int


class Guard(Inventory, Listener):
    """An inventory that also saves values, as a session tells it of what is about to change."""

    def __init__(self) -> None:
        super().__init__()
        #: Another guard, restored at another time, that must hear of writes too.
        self.also: Guard | None = None
        self._generators: dict[int, tuple[Any, Any]] = {}
        self._by_storage: dict[int | None, list[torch.Tensor]] = {}
        self._indexed = 0
        self._strangers: dict[int | None, weakref.ref[torch.Tensor]] = {}
        self._data: dict[int | None, tuple[torch.Tensor, Any]] = {}
        self._saved: dict[int, _Saved] = {}
        self._grads: dict[int, tuple[torch.Tensor, Any]] = {}
        self._arrays: list[tuple[Any, Any]] = []
        #: The handles of hooks that the run put on tensors.
        self._hooks: list[Any] = []
        self._written: set[int | None] = set()

    # Taking note.

    def watch_parameter(self, parameter: torch.Tensor) -> None:
        self.tensors[id(parameter)] = parameter
        if parameter.is_leaf and parameter.grad is not None:  # The model may call zero_grad.
            self._grads[id(parameter)] = (parameter, parameter.grad)

    def watch_tensor(self, tensor: torch.Tensor) -> None:
        super().watch_tensor(tensor)
        if type(tensor) is torch.Tensor and tensor.numel() <= _COPIED_EARLY:
            self._copy_data(tensor, private.storage_id(tensor))

    def watch_opaque(self, value: Any) -> None:
        if _is_writable_array(value):
            self._arrays.append((value, value.copy()))
        else:
            self.met_generator(value)

    # What a session tells.

    def hooked(self, handle: RemovableHandle) -> None:
        self._hooks.append(handle)

    def met_tensor(self, tensor: torch.Tensor) -> None:
        """Watch a tensor of unknown origin without keeping it alive, until it is written to."""
        self._strangers[private.storage_id(tensor)] = weakref.ref(tensor)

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
            self._generators[id(value)] = (write, read())

    def before_write(self, tensor: torch.Tensor, data: bool) -> None:
        """Save what a write is about to change, if that was there before the run."""
        if self.also:
            self.also.before_write(tensor, data)
        storage = private.storage_id(tensor)
        if (found := self._strangers.pop(storage, None)) and (stranger := found()) is not None:
            self.tensors.setdefault(id(stranger), stranger)
        for known in islice(reversed(self.tensors.values()), len(self.tensors) - self._indexed):
            self._by_storage.setdefault(private.storage_id(known), []).append(known)
        self._indexed = len(self.tensors)
        for known in self._by_storage.get(storage, ()):
            if storage is None and known is not tensor:
                continue
            self._written.add(storage)
            if id(known) not in self._saved:
                view = known.detach()
                flags = known.requires_grad, known.is_leaf, private.version(known)
                self._saved[id(known)] = _Saved(known, view, *flags)
            if data:
                self._copy_data(known, storage)

    def _copy_data(self, tensor: torch.Tensor, storage: int | None) -> None:
        local = private.local_part(tensor)
        key = storage or id(tensor)
        if key not in self._data and not local.is_meta:
            plain = storage and type(local) in (torch.Tensor, nn.Parameter)
            copy = local.untyped_storage().clone() if plain else local.detach().clone()
            self._data[key] = (local.detach(), copy)

    def before_backward(self) -> None:
        """Set `.grad` aside, so that a backward pass starts from none and leaves none."""
        for tensor in self.tensors.values():
            if tensor.is_leaf and tensor.requires_grad:
                self._clear_gradient(tensor)
        if self.also:
            self.also.before_backward()

    def _clear_gradient(self, leaf: torch.Tensor) -> None:
        self._grads.setdefault(id(leaf), (leaf, leaf.grad))
        leaf.grad = None

    def reached_leaf(self, leaf: torch.Tensor) -> None:
        """Do the same for a leaf that only the autograd graph leads to, such as the loss's own."""
        if id(leaf) not in self._grads and not (self.also and id(leaf) in self.also.tensors):
            self._clear_gradient(leaf)

    # Putting back.

    def restore(self) -> None:
        for live, before, _, _ in self._copies:
            if not same_items(live, before):
                _refill(live, before)
        for live in filter(None, self._empty):
            live.clear()
        for value, before, _ in self._slots:
            for name in walk.slots_of(type(value)):
                if name in before:
                    object.__setattr__(value, name, before[name])
                elif hasattr(value, name):
                    object.__delattr__(value, name)
        for write, state in self._generators.values():
            write(state)
        for handle in self._hooks:
            handle.remove()
        self._restore_tensors()
        for array, before in self._arrays:
            array[...] = before

    def _restore_tensors(self) -> None:
        touched = self._written | {private.storage_id(tensor) for tensor in self.written()}
        for key, (view, copy) in self._data.items():
            if isinstance(copy, torch.Tensor):
                if key in touched or None in touched:
                    view.copy_(copy)
            elif key in touched:
                storage = view.untyped_storage()
                if storage.nbytes() != copy.nbytes():
                    storage.resize_(copy.nbytes())
                storage.copy_(copy)
        for saved in self._saved.values():
            tensor = saved.tensor
            if saved.leaf and not tensor.is_leaf and not private.is_view(tensor):
                tensor.detach_()
            if _geometry(tensor) != _geometry(saved.view):
                tensor.data = saved.view
            if tensor.is_leaf and tensor.requires_grad != saved.requires_grad:
                tensor.requires_grad_(saved.requires_grad)
                tensor.grad = tensor.grad if saved.requires_grad else None
            private.set_version(tensor, saved.version)
        for tensor, grad in self._grads.values():
            tensor.grad = grad


def _is_writable_array(value: Any) -> bool:
    plain = type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"
    return plain and value.flags.writeable and value.nbytes <= _LARGEST_ARRAY


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    storage = private.storage_id(tensor)
    place = (tensor.stride(), tensor.storage_offset()) if storage else ()
    return (storage, tensor.shape, tensor.dtype, *place)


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
