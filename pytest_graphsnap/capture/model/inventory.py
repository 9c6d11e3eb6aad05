"""What a model or its inputs hold before a call, and what is different after it."""

from __future__ import annotations

import random
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import nn

from ...graph.values import Make, Value
from ..pytorch import private
from . import walk

_EMPTY_KINDS = frozenset({dict, OrderedDict, set, list})
#: What a slot holds that is not there.
MISSING = object()
#: Whose a container is, and the steps from that owner to it.
Home = tuple[Any, tuple[Value, ...]]


class Change(NamedTuple):
    owner: Any
    steps: tuple[Value, ...]
    before: Any
    after: Any


class Inventory:
    def __init__(self) -> None:
        #: The tensors and generators outside modules' registries, with their homes.
        self.found: list[tuple[Home, Any]] = []
        self.tensors: dict[int, torch.Tensor] = {}
        #: Where each container and object was first found, by id.
        self.homes: dict[int, Home] = {}
        self._seen: dict[int, Any] = {}
        self._copies: list[tuple[Any, Any, Home, bool]] = []
        self._empty: list[Any] = []
        self._modules: list[tuple[nn.Module, dict[str, Any]]] = []
        self._slots: list[tuple[Any, dict[str, Any], Home]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []

    def skip(self, values: Any) -> None:
        self._seen.update({id(value): value for value in values})

    def watch_module(self, module: nn.Module) -> None:
        """Note one module's own attributes and tensors, but not its children's."""
        attributes, atoms, empty, home = (
            module.__dict__.copy(),
            walk.ATOMS,
            self._empty,
            (module, ()),
        )
        self._copies.append((module.__dict__, attributes, home, True))
        self._modules.append((module, attributes))
        names: Iterable[str] = attributes
        if tables := private.empty_hook_tables(module):
            empty += tables
            names = filterfalse(private.HOOK_TABLES.__contains__, attributes)
        for name in names:
            kind = type(value := attributes[name])
            if kind in _EMPTY_KINDS and not value:
                empty.append(value)
            elif kind in atoms:
                continue
            elif name in private.REGISTRIES or private.is_hook_table(name):
                if isinstance(value, dict):
                    self._copies.append((value, value.copy(), home, True))
            elif id(value) not in self._seen:
                self.watch(value, (module, (Make("attr", (name,)),)))
        parameters, buffers, _, _ = private.registered(module)
        for _, tensor in parameters.items():
            if tensor is not None:
                self.watch_parameter(tensor)
        for _, tensor in buffers.items():
            if tensor is not None:
                self.watch_tensor(tensor)

    def watch(self, value: Any, home: Home) -> None:
        owner, steps = home
        if type(value) is OrderedDict and not (value or vars(value) or id(value) in self._seen):
            # A module that is kept out of the registries has a dozen of these, for its hooks.
            self._seen[id(value)], self.homes[id(value)] = value, home
            self._copies += (value, {}, home, False), (vars(value), {}, home, True)
        elif isinstance(value, torch.Tensor):
            self.found.append((home, value))
            self.watch_tensor(value)
        elif id(value) in self._seen or len(steps) > walk.MAX_DEPTH:
            return
        elif isinstance(value, torch.Generator):
            self.found.append((home, value))
            self.watch_opaque(value)
        else:
            self._seen[id(value)], self.homes[id(value)] = value, home
            if isinstance(value, (dict, list, set, deque)):
                items = _items(value)
                self._copies.append((value, items, home, False))
            if walk.is_opaque(type(value)) or isinstance(value, random.Random):
                self.watch_opaque(value)
            else:
                if isinstance(attributes := getattr(value, "__dict__", None), dict):
                    self._copies.append((attributes, attributes.copy(), home, True))
                    if isinstance(data := attributes.get("data"), dict):  # As in UserDict.
                        self._copies.append((data, data.copy(), home, False))
                if walk.slots_of(type(value)):
                    self._slots.append((value, walk.attributes(value), home))
            for step, child in walk.compound_children(value):
                self.watch(child, (owner, (*steps, step)))

    def watch_attributes(self, value: Any, home: Home) -> None:
        """Note an object's own attributes and the items of its lists and dicts, and no deeper."""
        self._copies.append((vars(value), vars(value).copy(), home, True))
        for name, item in vars(value).items():
            if isinstance(item, dict | list):
                steps = (*home[1], Make("attr", (name,)))
                self._copies.append((item, _items(item), (home[0], steps), False))

    def watch_parameter(self, parameter: torch.Tensor) -> None:
        self.tensors[id(parameter)] = parameter

    def watch_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.tensors and not torch.nn.parameter.is_lazy(tensor):
            self.tensors[id(tensor)] = tensor
            self._versions.append((tensor, private.version(tensor)))

    def watch_opaque(self, value: Any) -> None:
        """Hear of an object that is not looked into, such as a generator or an array."""

    def changed(self) -> Iterator[Change]:
        """Yield each slot of a watched container that was set, swapped or removed."""
        for live, before, home, named in self._copies:
            if not same_items(live, before):
                yield from _changes(live, before, home, named)
        filled = set(map(id, filter(None, self._empty)))
        for owner, attributes in self._modules if filled else ():
            for name, live in attributes.items():
                if id(live) in filled and not private.is_hook_table(name):
                    steps = () if name in private.REGISTRIES else (Make("attr", (name,)),)
                    yield Change(owner, steps, MISSING, live)
        for value, before, home in self._slots:
            yield from _changes(walk.attributes(value), before, home, True)

    def written(self) -> list[torch.Tensor]:
        """Return the tensors that were written to, seen or not. Parameters are left out."""
        return [tensor for tensor, version in self._versions if private.version(tensor) != version]


def _items(value: Any) -> Any:
    if type(value) is dict:
        return value.copy()
    return dict(value.items()) if isinstance(value, dict) else list(value)


def _changes(live: Any, before: Any, home: Home, named: bool) -> Iterator[Change]:
    owner, steps = home
    if isinstance(live, set):
        yield Change(owner, steps, before, live)
        return
    was, now = (
        {Make("attr", (key,)): item for key, item in slots.items() if type(key) is str}
        if named  # A table of hooks has other keys, and holds nothing of the model's.
        else dict(walk.children(slots))
        for slots in (before, live)
    )
    for step in now | was:
        old, new = was.get(step, MISSING), now.get(step, MISSING)
        if old is not new and not (type(old) is type(new) in walk.ATOMS and old == new):
            yield Change(owner, (*steps, step), old, new)


def same_items(live: Any, before: Any) -> bool:
    if len(live) != len(before):
        return False
    if not before:
        return True
    if type(before) is list:
        return all(map(is_, live, before))
    return all(map(is_, live.values(), before.values())) and all(map(is_, live, before))
