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

from ...graph.values import Make
from ..pytorch import private
from ..pytorch.private import is_hook_table
from . import walk

_EMPTY_KINDS = frozenset({dict, OrderedDict, set, list})
#: Stands for the value of an attribute or an item that does not exist.
MISSING = object()
#: An owner (a module, an argument's name, or None), and the steps from it to a value.
Location = tuple[Any, walk.Steps]


class Change(NamedTuple):
    owner: Any
    steps: walk.Steps
    before: Any
    after: Any


class Inventory:
    """Shallow copies of the watched containers, against which `changed` compares them."""

    def __init__(self) -> None:
        #: The tensors and generators outside modules' registries, with their locations.
        self.found: list[tuple[Location, Any]] = []
        self.tensors: dict[int, torch.Tensor] = {}
        #: Where each container and object was first found, by id.
        self.found_at: dict[int, Location] = {}
        self._seen: dict[int, Any] = {}
        #: Each container, its copy, its location, and whether it is an object's `__dict__`.
        self._copies: list[tuple[Any, Any, Location, bool]] = []
        self._empty: list[Any] = []
        self._modules: list[tuple[nn.Module, dict[str, Any]]] = []
        self._slots: list[tuple[Any, dict[str, Any], Location]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []

    def skip(self, values: Any) -> None:
        self._seen.update({id(value): value for value in values})

    def watch_module(self, module: nn.Module) -> None:
        """Note one module's own attributes and tensors, but not its children's."""
        attributes, location = module.__dict__.copy(), (module, ())
        atoms, empty = walk.ATOMS, self._empty
        self._copies.append((module.__dict__, attributes, location, True))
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
            elif name in private.REGISTRIES or (issubclass(kind, dict) and is_hook_table(name)):
                if isinstance(value, dict):
                    self._copies.append((value, value.copy(), location, True))
            elif id(value) not in self._seen:
                self.watch(value, (module, (Make("attr", (name,)),)))
        parameters, buffers, _, _ = private.registered(module)
        for _, tensor in parameters.items():
            if tensor is not None:
                self.watch_parameter(tensor)
        for _, tensor in buffers.items():
            if tensor is not None:
                self.watch_tensor(tensor)

    def watch(self, value: Any, location: Location) -> None:
        """Copy a container or an object, and all that it holds. Note tensors and generators."""
        owner, steps = location
        if type(value) is OrderedDict and not (value or vars(value) or id(value) in self._seen):
            # A module that is kept out of the registries has a dozen of these, for its hooks.
            self._seen[id(value)], self.found_at[id(value)] = value, location
            self._copies += (value, {}, location, False), (vars(value), {}, location, True)
        elif isinstance(value, torch.Tensor):
            self.found.append((location, value))
            self.watch_tensor(value)
        elif id(value) in self._seen or len(steps) > walk.MAX_DEPTH:
            return
        elif isinstance(value, torch.Generator):
            self.found.append((location, value))
            self.watch_opaque(value)
        else:
            self._seen[id(value)], self.found_at[id(value)] = value, location
            if isinstance(value, (dict, list, set, deque)):
                self._copies.append((value, _items(value), location, False))
            if walk.is_opaque(type(value)) or isinstance(value, random.Random):
                self.watch_opaque(value)
            else:
                if isinstance(attributes := getattr(value, "__dict__", None), dict):
                    self._copies.append((attributes, attributes.copy(), location, True))
                    if isinstance(data := attributes.get("data"), dict):  # As in UserDict.
                        self._copies.append((data, data.copy(), location, False))
                if walk.slots_of(type(value)):
                    self._slots.append((value, walk.attributes(value), location))
            for step, child in walk.compound_children(value):
                self.watch(child, (owner, (*steps, step)))

    def watch_attributes(self, value: Any, location: Location) -> None:
        """Note an object's own attributes and the items of its lists and dicts, and no deeper."""
        self._copies.append((vars(value), vars(value).copy(), location, True))
        for name, item in vars(value).items():
            if isinstance(item, dict | list):
                steps = (*location[1], Make("attr", (name,)))
                self._copies.append((item, _items(item), (location[0], steps), False))

    def watch_parameter(self, parameter: torch.Tensor) -> None:
        self.tensors[id(parameter)] = parameter

    def watch_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self.tensors and not torch.nn.parameter.is_lazy(tensor):
            self.tensors[id(tensor)] = tensor
            self._versions.append((tensor, private.version(tensor)))

    def watch_opaque(self, value: Any) -> None:
        """Hook for subclasses: an object, such as a generator or an array, is not looked into."""

    def changed(self) -> Iterator[Change]:
        """Yield each slot of a watched container that was set, swapped or removed."""
        for live, before, location, is_attributes in self._copies:
            if not same_items(live, before):
                yield from _changes(live, before, location, is_attributes)
        filled = set(map(id, filter(None, self._empty)))
        for owner, attributes in self._modules if filled else ():
            for name, live in attributes.items():
                if id(live) in filled and not is_hook_table(name):
                    steps = () if name in private.REGISTRIES else (Make("attr", (name,)),)
                    yield Change(owner, steps, MISSING, live)
        for value, before, location in self._slots:
            yield from _changes(walk.attributes(value), before, location, True)

    def written(self) -> list[torch.Tensor]:
        """Return the tensors whose write counter has moved. A module's parameters are left out."""
        return [tensor for tensor, version in self._versions if private.version(tensor) != version]


def _items(value: Any) -> Any:
    if type(value) is dict:
        return value.copy()
    return dict(value.items()) if isinstance(value, dict) else list(value)


def _changes(live: Any, before: Any, location: Location, is_attributes: bool) -> Iterator[Change]:
    owner, steps = location
    if isinstance(live, set):
        yield Change(owner, steps, before, live)
        return
    was, now = (
        {Make("attr", (key,)): item for key, item in slots.items() if type(key) is str}
        if is_attributes  # A table of hooks has other keys, and holds nothing of the model's.
        else dict(walk.children(slots))
        for slots in (before, live)
    )
    for step in now | was:
        old, new = was.get(step, MISSING), now.get(step, MISSING)
        if old is not new and not (type(old) is type(new) in walk.ATOMS and old == new):
            yield Change(owner, (*steps, step), old, new)


def same_items(live: Any, before: Any) -> bool:
    """Whether a container holds the very objects that its copy does, in the same order."""
    if len(live) != len(before):
        return False
    if not before:
        return True
    if type(before) is list:
        return all(map(is_, live, before))
    return all(map(is_, live.values(), before.values())) and all(map(is_, live, before))
