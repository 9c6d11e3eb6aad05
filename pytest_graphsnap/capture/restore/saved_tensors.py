"""Saves tensors, and puts back their values, dtypes, shapes, flags and gradients."""

from __future__ import annotations

import ctypes
import sys
import weakref
from dataclasses import dataclass

import torch
from torch import nn

from ..pytorch import private

#: Up to this many bytes are copied beforehand, in case a write comes that no mode is told about.
#: The rest is copied when a write is announced.
EARLY_WEIGHTS, EARLY_OTHERS = 2**25, 2**28
_Memory = ctypes.c_char * sys.maxsize


@dataclass(slots=True)
class _Saved:
    tensor: torch.Tensor
    requires_grad: bool
    leaf: bool
    grad: torch.Tensor | None
    version: int
    storage: int | None
    #: How it viewed its storage. A subclass is asked only before a write, as that runs its code.
    view: torch.Tensor | None


class _Copy:
    """The bytes of one storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._size = storage, storage.nbytes()
        dtype = torch.uint8 if self._size % 8 else torch.int64
        self._live = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        self._before = self._live.clone()

    def restore(self) -> None:
        if self._storage.nbytes() != self._size:
            self._storage.resize_(self._size)
        if not torch.equal(self._live, self._before):  # The memory may be read-only.
            self._storage.copy_(self._before.untyped_storage())


class _HostCopy:
    """The bytes of a CPU storage, which Python copies and compares three times as fast as torch."""

    __slots__ = ("_before", "_storage")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self._before = bytes(_bytes_of(storage))

    def restore(self) -> None:
        storage, before = self._storage, self._before
        if storage.nbytes() != len(before):
            storage.resize_(len(before))
        if not before.startswith(_bytes_of(storage)):  # The memory may be read-only.
            ctypes.memmove(storage.data_ptr(), before, len(before))


def _bytes_of(storage: torch.UntypedStorage) -> memoryview:
    return memoryview(_Memory.from_address(storage.data_ptr()))[: storage.nbytes()]


def _copy_of(storage: torch.UntypedStorage, on_cpu: bool) -> _Copy | _HostCopy:
    return _HostCopy(storage) if on_cpu and storage.data_ptr() else _Copy(storage)


class SavedTensors:
    def __init__(self, early_weights: bool = True) -> None:
        self._saved: dict[int, _Saved] = {}
        self._by_storage: dict[int | None, list[_Saved]] = {}
        self._storages: dict[int, _Copy | _HostCopy] = {}
        self._subclasses: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._unknown: dict[int | None, dict[int, weakref.ref[torch.Tensor]]] = {}
        #: The bytes that may still be copied early, by whether the tensor is a weight.
        self._budget = {True: EARLY_WEIGHTS if early_weights else 0, False: EARLY_OTHERS}

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._saved

    def watch(self, tensor: torch.Tensor, early: bool = True, weight: bool = False) -> None:
        """Save a tensor's metadata. If `early`, copy its values now, as far as the budget goes."""
        plain = type(tensor) in private.PLAIN_TENSORS
        if id(tensor) in self._saved or (not plain and nn.parameter.is_lazy(tensor)):
            return
        leaf, storage = tensor.is_leaf, private.storage_id(tensor)
        grad, view = tensor.grad if leaf else None, tensor.detach() if plain else None
        version = private.version(tensor)
        saved = _Saved(tensor, tensor.requires_grad, leaf, grad, version, storage, view)
        self._saved[id(tensor)] = saved
        self._by_storage.setdefault(storage, []).append(saved)
        if early and plain and storage and storage not in self._storages and not tensor.is_meta:
            memory = tensor.untyped_storage()
            if (size := memory.nbytes()) <= self._budget[weight]:
                self._budget[weight] -= size
                self._storages[storage] = _copy_of(memory, tensor.is_cpu)
        for part in () if plain else private.packed_parts(tensor).values():
            self.watch(part, early, weight)
        if grad is not None:
            self.watch(grad, early, weight)

    def watch_unknown(self, tensor: torch.Tensor) -> None:
        """Note a tensor of unknown origin weakly, and save it only once it is about to change."""
        self._unknown.setdefault(private.storage_id(tensor), {})[id(tensor)] = weakref.ref(tensor)
        if tensor.is_leaf and tensor.requires_grad:
            self.watch(tensor, early=False)

    def before_write(self, tensor: torch.Tensor, data: bool) -> None:
        """Save each watched tensor on this one's storage; with `data`, its values too."""
        storage = private.storage_id(tensor)
        for found in self._unknown.pop(storage, {}).values():
            if (unknown := found()) is not None:
                self.watch(unknown, early=False)
        for saved in self._by_storage.get(storage, ()):
            if storage is not None or saved.tensor is tensor:
                if saved.view is None:
                    saved.view = saved.tensor.detach()
                if data or saved.view.is_sparse:  # Its axes are moved by writing to its indices.
                    self._copy(saved.view, storage)

    def _copy(self, tensor: torch.Tensor, storage: int | None) -> None:
        local = private.local_part(tensor)
        if local.is_meta:
            return
        if local.is_sparse and type(local) in private.PLAIN_TENSORS:
            for part in private.sparse_parts(local):
                self._copy(part, private.storage_id(part))
        elif storage and type(local) in private.PLAIN_TENSORS:
            if storage not in self._storages:
                self._storages[storage] = _copy_of(local.untyped_storage(), local.is_cpu)
        elif id(tensor) not in self._subclasses:
            self._subclasses[id(tensor)] = (local.detach(), local.detach().clone())

    def clear_gradients(self) -> None:
        for saved in self._saved.values():
            if saved.tensor.is_leaf and saved.tensor.requires_grad:
                saved.tensor.grad = None

    def restore(self) -> None:
        for view, copy in reversed(self._subclasses.values()):
            view.copy_(copy)
        for storage in self._storages.values():
            storage.restore()
        for saved in self._saved.values():
            _restore_metadata(saved)
        for saved in self._saved.values():  # torch takes only a gradient of the tensor's own type.
            if saved.leaf and saved.tensor.is_leaf and saved.tensor.grad is not saved.grad:
                saved.tensor.grad = saved.grad


def _restore_metadata(saved: _Saved) -> None:
    tensor = saved.tensor
    if saved.leaf and not tensor.is_leaf and not private.is_view(tensor):
        tensor.detach_()
    if saved.view is not None and not _same_geometry(tensor, saved.view, saved.storage):
        tensor.data = saved.view
    if tensor.is_leaf and tensor.requires_grad != saved.requires_grad:
        tensor.requires_grad_(saved.requires_grad)
    if private.version(tensor) != saved.version:
        private.set_version(tensor, saved.version)


def _same_geometry(a: torch.Tensor, b: torch.Tensor, storage: int | None) -> bool:
    """Whether `a` views memory as `b` does. `storage` is the id of the storage of `b`."""
    if private.storage_id(a) != storage or a.dtype is not b.dtype:
        return False
    if a.is_nested or b.is_nested:
        return a.is_nested and b.is_nested
    if not storage:  # A write gives a sparse tensor other indices and values than its alias has.
        return a.shape == b.shape and not a.is_sparse
    return (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())
