"""Puts a model into another mode or precision for one run, and back without a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ...errors import CaptureError
from ...graph.traversal import reachable
from ..meta_device import run_on_meta
from ..model import walk
from ..pytorch import private
from ..pytorch.patch_table import Target, patched
from ..restore.guard import Guard
from ..restore.random_state import RandomState, seed_everything

#: In a run without weights, a result of more bytes than this has no values either.
_LARGEST = 2**27
_DATA_PTR = torch.Tensor.data_ptr


class NotSettable(CaptureError):
    """The model cannot be put into this condition. A file may hold the message."""


class _WriteAnnouncer(private.DispatchMode):
    """Tells a guard of each tensor that is about to be written to."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._guard = guard

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for at, formal in enumerate(private.schema_of(func).arguments):
            if formal.alias_info and formal.alias_info.is_write:
                for tensor in walk.leaves(args[at] if at < len(args) else kwargs.get(formal.name)):
                    self._guard.before_write(tensor, True)
        return func(*args, **kwargs)


@contextmanager
def in_mode(modules: Sequence[nn.Module], training: bool) -> Iterator[None]:
    """Put the modules into train or eval mode, and afterwards undo all that this changed.

    A model's own `train()` is called, since it may freeze layers or merge weights.
    The generators are seeded, so that layers which drop at random do so alike in every run.
    """
    guard, random = Guard(), RandomState()
    guard.skip(modules)
    for module in modules:
        guard.watch_module(module)
    inner = {id(child) for module in modules for child in module.children()}
    try:
        with _WriteAnnouncer(guard):
            for module in modules:
                if id(module) not in inner:
                    _set_mode(module, training)
        seed_everything(0)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        guard.restore()
        random.restore()


def _set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train(training)
    except NotImplementedError:
        raise NotSettable("the model's mode cannot be set") from None


def _weights(modules: Iterable[nn.Module]) -> list[torch.Tensor]:
    held = (t for m in modules for t in (*m.parameters(False), *m.buffers(False)))
    tensors = list({id(tensor): tensor for tensor in held}.values())
    if any(type(tensor) not in private.PLAIN_TENSORS for tensor in tensors):
        raise NotSettable("the model's weights are of a tensor subclass")
    return tensors


@contextmanager
def in_dtype(modules: Sequence[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    """Cast as `model.to(dtype)` does. The original values are set aside, and put back exactly."""
    with ExitStack() as undo:
        for tensor in _weights(modules):
            if tensor.is_floating_point() and tensor.itemsize > 1:
                if tensor.is_leaf and tensor.grad is not None:
                    undo.callback(setattr, tensor, "grad", tensor.grad)
                    tensor.grad = None
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = tensor.data.to(dtype)
        yield


@contextmanager
def without_weights(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Have only integers, masks and small tables computed, so that a long input costs little."""
    twins = {
        id(weight): nn.Parameter(torch.empty_like(weight, device="meta"), weight.requires_grad)
        for weight in _weights(modules)
        if isinstance(weight, nn.Parameter)
    }
    with ExitStack() as undo:
        for module in modules:
            for name, weight in list(module.named_parameters("", False, remove_duplicate=False)):
                undo.callback(setattr, module, name, weight)
                setattr(module, name, twins[id(weight)])
        undo.enter_context(patched({Target.DATA_PTR: lambda _: _address}))
        with _LargeOnMeta():  # type: ignore[no-untyped-call]
            yield


def _address(tensor: torch.Tensor) -> int:
    if tensor.is_meta:  # A kernel would follow a null pointer.
        raise NotSettable("a tensor without values has no address")
    return _DATA_PTR(tensor)


class _LargeOnMeta(private.DispatchMode):
    """Gives a large result its shape, and no values."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        real = not any(tensor.is_meta for tensor in walk.leaves(args)) or "device" in kwargs
        if real and not func.is_view and not private.schema_of(func).is_mutable:
            # What has no meta kernel is sized by values, and so no larger than its operands.
            with contextlib.suppress(Exception):
                result = run_on_meta(func, args, kwargs)
                if any(t.numel() * t.itemsize > _LARGEST for t in walk.leaves(result)):
                    return result
        return func(*args, **kwargs)


def reached_parameters(output: Any) -> set[int] | None:
    """Return the ids of the leaves that a backward pass would reach; None if only one can tell."""
    tensors = [tensor for _, tensor in walk.tensors(output)]
    roots = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    nodes = list(reachable(roots, lambda node: (n for n, _ in node.next_functions if n)))
    if any("Checkpoint" in node.name() for node in nodes):
        return None  # The reentrant kind makes its graph when it is run.
    return {*map(id, tensors), *(id(node.variable) for node in nodes if hasattr(node, "variable"))}
