"""Looks inside containers and plain objects.

A *step* is a key, an index or an attribute that leads from a value to one of its parts.
"""

from __future__ import annotations

import enum
import gc
import logging
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Set, ValuesView
from functools import lru_cache
from typing import Any, TypeVar

import torch

from ...graph.values import Make, Value

Result = TypeVar("Result")
Steps = tuple[Value, ...]


def by_type(function: Callable[[type], Result]) -> Callable[[type], Result]:
    """Decorate a function of a class with a cache."""
    return lru_cache(maxsize=1024)(function)


ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
MAX_DEPTH = 12
#: Objects of these packages belong to the process, not to the model, and must not be put back.
_MACHINERY = (
    "torch.distributed", "torch._", "torch.cuda", "torch.fx", "torch.jit", "torch.utils.data",
    "logging", "threading", "queue", "concurrent", "multiprocessing", "asyncio", "socket", "_io",
    "io", "weakref", "numpy", "pathlib", "_pytest", "unittest", "random",
)  # fmt: skip
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.Tensor)
_NOT_SEARCHED = (*_CODE, types.FrameType, torch.nn.Module, logging.Logger)
_MOST_SEARCHED = 100_000


@by_type
def is_opaque(kind: type) -> bool:
    """Whether objects of a class are not looked into: atoms, code, tensors and `_MACHINERY`."""
    package = f"{kind.__module__}."
    machinery = any(package.startswith(n if n.endswith("_") else n + ".") for n in _MACHINERY)
    return kind in ATOMS or issubclass(kind, _CODE) or machinery or _is_ours(kind)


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
    elif isinstance(value, (list, tuple, deque)):
        yield from enumerate(value)
    elif not is_opaque(type(value)):
        for name, item in attributes(value).items():
            yield Make("attr", (name,)), item


def step_name(step: Value) -> str:
    """Return the attribute's name, the key or the position in a step, as text."""
    return str(step.items[0] if isinstance(step, Make) else step)


def compound_children(value: Any) -> list[tuple[Value, Any]]:
    """As `children`, without the atoms, of which a configuration has thousands."""
    kind = type(value)
    if kind is list or kind is tuple or kind is dict:
        if ATOMS.issuperset(map(type, value.values() if kind is dict else value)):
            return []
    elif not (isinstance(value, (Mapping, list, tuple, deque)) or is_opaque(kind)):
        found = attributes(value).items()
        return [(Make("attr", (name,)), item) for name, item in found if type(item) not in ATOMS]
    return [pair for pair in children(value) if type(pair[1]) not in ATOMS]


def tensors(value: Any) -> Iterator[tuple[Steps, Any]]:
    """Yield each tensor in a value, after the steps that lead to it."""
    return matching(value, lambda item: isinstance(item, torch.Tensor))


def matching(value: Any, wanted: Callable[[Any], bool]) -> Iterator[tuple[Steps, Any]]:
    """Yield the outermost parts of a value that are wanted, after the steps that lead to them."""
    seen: set[int] = set()
    stack: list[tuple[Steps, Any]] = [((), value)]
    while stack:
        steps, item = stack.pop()
        if wanted(item):
            yield steps, item
        elif type(item) not in ATOMS and id(item) not in seen and len(steps) < MAX_DEPTH:
            seen.add(id(item))
            stack += reversed([((*steps, step), child) for step, child in children(item)])


def buried(
    value: Any, order: Callable[[Any], Any], skipped: Iterable[int] = ()
) -> Iterator[torch.Tensor]:
    """Yield the tensors in any container, also one without steps, as a set, sorted by `order`."""
    seen, stack = {*skipped} - {id(value)}, [value]
    while stack and len(seen) < _MOST_SEARCHED:
        item = stack.pop()
        if type(item) in ATOMS or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            yield item
        elif isinstance(item, list | tuple) and not hasattr(item, "__dict__"):
            stack += reversed(item)
        elif isinstance(item, KeysView | ValuesView):
            stack += reversed(list(item))
        elif not isinstance(item, _NOT_SEARCHED) and not _is_ours(type(item)):
            parts = gc.get_referents(item)
            is_set = isinstance(item, Set)  # Its own order follows addresses, which vary.
            stack += sorted(parts, key=order, reverse=True) if is_set else parts[::-1]


def _is_ours(kind: type) -> bool:
    """Whether a class is of this package. Its objects would lead to the whole recording."""
    return str(kind.__module__).startswith(__name__.partition(".")[0] + ".")


def leaves(value: Any) -> list[torch.Tensor]:
    """Return the tensors in nested lists and tuples, as an operation takes and gives them."""
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, (list, tuple)) else ():
        if type(item) is torch.Tensor:
            found.append(item)
        elif type(item) not in ATOMS:
            found += [item] if isinstance(item, torch.Tensor) else leaves(item)
    return found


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
