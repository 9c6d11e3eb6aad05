"""Finds the objects that code can get at, through variables, attributes and containers."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn

from ..pytorch import private
from . import walk

_MOST_OBJECTS, _MOST_ITEMS = 5000, 256
_TRAINING = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


class Reached(NamedTuple):
    value: Any
    #: The variable, attribute, key or position under which its container, `holder`, has it.
    name: str
    holder: Reached | None


def reachable(variables: Mapping[str, Any]) -> Iterator[Reached]:
    """Yield each object once, the nearest first. A module's registries are not looked into."""
    queue = deque(Reached(value, name, None) for name, value in variables.items())
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        found = queue.popleft()
        if type(found.value) not in walk.ATOMS and id(found.value) not in seen:
            seen[id(found.value)] = found.value
            yield found
            queue += (Reached(item, name, found) for name, item in _parts(found.value).items())


def is_training_state(value: Any) -> bool:
    return issubclass(type(value), _TRAINING)


def training_state(variables: Mapping[str, Any]) -> list[Any]:
    """Return the optimizers, schedulers and scalers that can be reached."""
    return [found.value for found in reachable(variables) if is_training_state(found.value)]


def _parts(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind is types.MethodType:
        return {"self": value.__self__, "method": value.__func__}
    if kind is types.FunctionType:
        return {} if str(value.__module__).startswith("torch.") else referenced(value)
    if issubclass(kind, functools.partial):
        given = {str(position): item for position, item in enumerate(value.args)}
        return {"model": value.func, **given, **value.keywords}
    if issubclass(kind, nn.Module):
        named = vars(value).items()
        return {
            n: v for n, v in named if n not in private.REGISTRIES and not private.is_hook_table(n)
        }
    if issubclass(kind, torch.optim.Optimizer):
        return {}
    # Another kind of mapping may load, or import, what it is asked for.
    if issubclass(kind, Mapping) and not kind.__module__.startswith(("builtins", "collections")):
        return walk.attributes(value)
    steps = islice(walk.children(value), _MOST_ITEMS)
    return {walk.step_name(step): item for step, item in steps}


def referenced(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals, enclosed variables and defaults that a function names."""
    found = named_globals(function.__code__, function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = function.__defaults__ or ()
    found.update(zip(positional[len(positional) - len(defaults) :], defaults))
    return found | (function.__kwdefaults__ or {})


def named_globals(outer: types.CodeType, namespace: Mapping[str, Any]) -> dict[str, Any]:
    codes = [outer]
    names: list[str] = []
    while codes:
        code = codes.pop()
        names += code.co_names
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return {name: namespace[name] for name in names if name in namespace}
