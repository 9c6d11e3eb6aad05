"""Looks inside containers and plain objects."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import torch

from ...graph.values import Make, Value

Result = TypeVar("Result")


def by_type(function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Remember an answer about a class."""
    return lru_cache(maxsize=1024)(function)


ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
MAX_DEPTH = 12
#: Their state belongs to a running machine, not to the model, and must not be put back.
_MACHINERY = (
    "torch.distributed", "torch._", "torch.cuda", "torch.fx", "torch.jit", "torch.utils.data",
    "logging", "threading", "queue", "concurrent", "multiprocessing", "asyncio", "socket", "_io",
    "io", "weakref", "numpy", "pathlib", "_pytest", "unittest", "random",
)  # fmt: skip
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.Tensor)


@by_type
def is_opaque(kind: type) -> bool:
    home = f"{kind.__module__}."
    machinery = any(home.startswith(n if n.endswith("_") else n + ".") for n in _MACHINERY)
    return kind in ATOMS or issubclass(kind, _CODE) or machinery


@by_type
def slots_of(kind: type) -> tuple[str, ...]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return tuple(
        name
        for name, member in members
        if isinstance(member, types.MemberDescriptorType)
        and "__slots__" in vars(member.__objclass__)
    )


def attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", None) or {})
    found.update({n: getattr(value, n) for n in slots_of(type(value)) if hasattr(value, n)})
    return {name: item for name, item in found.items() if isinstance(name, str)}


def children(value: Any) -> Iterator[tuple[Value, Any]]:
    """Yield what a value holds, each after the step that leads to it."""
    if isinstance(value, Mapping):
        for position, (key, item) in enumerate(value.items()):
            yield key if type(key) in (str, int, bool) else Make("nth", (position,)), item
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif not is_opaque(type(value)):
        for name, item in attributes(value).items():
            yield Make("attr", (name,)), item


def tensors(value: Any, kinds: Any = torch.Tensor) -> Iterator[tuple[tuple[Value, ...], Any]]:
    """Yield each tensor in a value, after the steps that lead to it."""
    seen: set[int] = set()
    stack: list[tuple[tuple[Value, ...], Any]] = [((), value)]
    while stack:
        steps, item = stack.pop()
        if isinstance(item, kinds):
            yield steps, item
        elif type(item) not in ATOMS and id(item) not in seen and len(steps) < MAX_DEPTH:
            seen.add(id(item))
            stack += reversed([((*steps, step), child) for step, child in children(item)])


def leaves(value: Any) -> list[torch.Tensor]:
    """Return the tensors in nested lists and tuples, as an operation takes and gives them."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [t for item in value for t in leaves(item)] if isinstance(value, list | tuple) else []


def map_leaves(value: Any, change: Any) -> Any:
    """Rebuild an operation's arguments or results with `change` applied to all but containers."""
    kind = type(value)
    if kind is dict:
        return {key: map_leaves(item, change) for key, item in value.items()}
    if kind is slice:
        return slice(change(value.start), change(value.stop), change(value.step))
    if isinstance(value, list | tuple):
        items = [map_leaves(item, change) for item in value]
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    return change(value)


def field_names(value: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(value)]
