"""Puts back what a run changes: attributes, containers, tensors, gradients and generators.

Copying the model instead would double its memory, and fails on lazy and pruned modules.
"""

from __future__ import annotations

import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import is_
from typing import Any

import torch
from torch import nn

from ..graph.values import Make, Value
from . import private, walk

_EMPTY_KINDS = (dict, OrderedDict, set, list)
#: Tensors up to this size are copied beforehand, in case a write comes that no mode sees.
_COPIED_EARLY = 2**16
#: No write to a NumPy array is seen, so all up to this many bytes are copied.
_LARGEST_ARRAY = 2**26

#: Whose a container is, and the steps from that owner to it.
Home = tuple[Any, tuple[Value, ...]]


@dataclass(slots=True)
class _Saved:
    """A tensor before its first write: how it viewed its storage, and its flags."""

    tensor: torch.Tensor
    view: torch.Tensor
    requires_grad: bool
    leaf: bool
    version: int


class Guard:
    def __init__(self) -> None:
        #: What was found outside modules' registries, with its home.
        self.found: list[tuple[Home, Any]] = []
        self.tensors: dict[int, torch.Tensor] = {}
        #: Another guard, restored at another time, that must hear of writes too.
        self.also: Guard | None = None
        self._seen: dict[int, Any] = {}
        self._copies: list[tuple[Any, Any, Home, bool]] = []
        self._empty: list[Any] = []
        self._empty_homes: list[tuple[Any, Any]] = []
        self._slots: list[tuple[Any, dict[str, Any], Home]] = []
        self._generators: dict[int, tuple[Any, Any]] = {}
        self._by_storage: dict[int | None, list[torch.Tensor]] = {}
        self._indexed = 0
        self._strangers: dict[int | None, weakref.ref[torch.Tensor]] = {}
        self._data: dict[int | None, tuple[torch.Tensor, Any]] = {}
        self._saved: dict[int, _Saved] = {}
        self._grads: dict[int, tuple[torch.Tensor, Any]] = {}
        self._arrays: list[tuple[Any, Any]] = []
        #: The handles of hooks that the run put on tensors.
        self.hooks: list[Any] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._written: set[int | None] = set()

    # Taking note.

    def skip(self, values: Any) -> None:
        self._seen.update({id(value): value for value in values})

    def watch_module(self, module: nn.Module) -> None:
        """Note one module's own attributes and tensors, but not its children's."""
        attributes, atoms = module.__dict__, walk.ATOMS
        self._copies.append((attributes, attributes.copy(), (module, ()), True))
        for name, value in attributes.items():
            kind = type(value)
            if kind in atoms:
                continue
            if kind in _EMPTY_KINDS and not value:
                self._empty.append(value)
                self._empty_homes.append((module, name))
            elif name in private.REGISTRIES or (name[:1] == "_" and "_hooks" in name):
                if isinstance(value, dict):
                    self._copies.append((value, value.copy(), (module, ()), True))
            else:
                self.watch(value, (module, (Make("attr", (name,)),)))
        parameters, buffers, _, _ = private.registered(module)
        for _, tensor in parameters.items():
            if tensor is not None:
                self.tensors[id(tensor)] = tensor
                if tensor.is_leaf and tensor.grad is not None:  # The model may call zero_grad.
                    self._grads[id(tensor)] = (tensor, tensor.grad)
        for _, tensor in buffers.items():
            if tensor is not None:
                self.watch_tensor(tensor)

    def watch(self, value: Any, home: Home) -> None:
        owner, steps = home
        if isinstance(value, torch.Tensor):
            self.found.append((home, value))
            self.watch_tensor(value)
        elif id(value) in self._seen or len(steps) > walk.MAX_DEPTH:
            return
        elif self.watch_generator(value):
            self.found.append((home, value))
        else:
            self._seen[id(value)] = value
            if _is_writable_array(value):
                self._arrays.append((value, value.copy()))
            if isinstance(value, dict | list | set | deque):
                items = dict(value.items()) if isinstance(value, dict) else list(value)
                self._copies.append((value, items, home, False))
            if not walk.is_opaque(type(value)):
                if isinstance(attributes := getattr(value, "__dict__", None), dict):
                    self._copies.append((attributes, attributes.copy(), home, True))
                    if isinstance(data := attributes.get("data"), dict):  # As in UserDict.
                        self._copies.append((data, data.copy(), home, False))
                if walk.slots_of(type(value)):
                    self._slots.append((value, walk.attributes(value), home))
            for step, child in walk.children(value):
                if type(child) not in walk.ATOMS:
                    self.watch(child, (owner, (*steps, step)))

    def watch_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.tensors and not torch.nn.parameter.is_lazy(tensor):
            self.tensors[id(tensor)] = tensor
            self._versions.append((tensor, private.version(tensor)))
            if type(tensor) is torch.Tensor and tensor.numel() <= _COPIED_EARLY:
                self._copy_data(tensor, private.storage_id(tensor))

    def watch_stranger(self, tensor: torch.Tensor) -> None:
        """Watch a tensor of unknown origin without keeping it alive, until it is written to."""
        self._strangers[private.storage_id(tensor)] = weakref.ref(tensor)

    def watch_generator(self, value: Any) -> bool:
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
            return False
        if id(value) not in self._generators:
            self._generators[id(value)] = (write, read())
        return True

    def before_write(self, tensor: torch.Tensor, data: bool = True) -> None:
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

    def clear_gradients(self) -> None:
        """Set `.grad` aside, so that a backward pass starts from none and leaves none."""
        for tensor in self.tensors.values():
            if tensor.is_leaf and tensor.requires_grad:
                self.clear_gradient(tensor)
        if self.also:
            self.also.clear_gradients()

    def clear_gradient(self, leaf: torch.Tensor) -> None:
        self._grads.setdefault(id(leaf), (leaf, leaf.grad))
        leaf.grad = None

    def clear_if_unknown(self, leaf: torch.Tensor) -> None:
        """Do the same for a leaf that only the autograd graph leads to, such as the loss's own."""
        if id(leaf) not in self._grads and not (self.also and id(leaf) in self.also.tensors):
            self.clear_gradient(leaf)

    # Looking at what changed.

    def changed(self) -> Iterator[tuple[Home, Any]]:
        """Yield each value that the run put into a watched container, with its new home."""
        for live, before, (owner, steps), named in self._copies:
            if _same(live, before) or isinstance(live, set):
                continue
            old = before if isinstance(before, dict) else dict(enumerate(before))
            keys = live if isinstance(live, dict) else range(len(live))
            for (step, item), key in zip(walk.children(live), keys):
                if old.get(key) is not item:
                    yield (owner, (*steps, Make("attr", (key,)) if named else step)), item
        if any(self._empty):
            for live, (owner, name) in zip(self._empty, self._empty_homes):
                if live and "_hooks" not in name:
                    yield (
                        (owner, () if name in private.REGISTRIES else (Make("attr", (name,)),)),
                        live,
                    )
        for value, before, (owner, steps) in self._slots:
            for name, item in walk.attributes(value).items():
                if before.get(name) is not item:
                    yield (owner, (*steps, Make("attr", (name,)))), item

    def written_unseen(self) -> list[torch.Tensor]:
        return [
            tensor
            for tensor, version in self._versions
            if private.version(tensor) != version
            and private.storage_id(tensor) not in self._written
        ]

    # Putting back.

    def restore(self) -> None:
        for live, before, _, _ in self._copies:
            if not _same(live, before):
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
        for handle in self.hooks:
            handle.remove()
        self._restore_tensors()
        for array, before in self._arrays:
            array[...] = before

    def _restore_tensors(self) -> None:
        touched = self._written | {private.storage_id(t) for t in self.written_unseen()}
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


def _same(live: Any, before: Any) -> bool:
    if len(live) != len(before):
        return False
    if type(before) is list:
        return all(map(is_, live, before))
    return all(map(is_, live.values(), before.values())) and all(map(is_, live, before))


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
