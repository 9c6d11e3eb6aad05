"""What a model holds: its modules and tensors, by path."""

from __future__ import annotations

import functools
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, count
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ...graph.model import Entry, Origin
from ...graph.paths import is_index, join, natural, within
from ...graph.types import TensorType
from ...graph.values import Make, Value
from ..pytorch import private
from ..pytorch.tensor_types import tensor_type
from . import walk
from .inventory import Inventory
from .reachability import referenced


@walk.by_type
def is_wrapper(kind: type) -> bool:
    parallel = issubclass(kind, nn.DataParallel | nn.parallel.DistributedDataParallel)
    return parallel or private.is_compiled(kind) or private.is_checkpoint_wrapper(kind)


def unwrap(module: Any) -> Any:
    while is_wrapper(type(module)):
        module = next(module.children())
    return module


def roots_of(model: Any) -> dict[str, nn.Module]:
    """Return the modules behind a callable. One on its own has the empty name."""
    owner = model.__self__ if isinstance(model, types.MethodType) else model
    if isinstance(owner, nn.Module):
        return {"": owner}
    if not isinstance(owner, types.FunctionType | functools.partial):
        return {n: m for n, m in walk.attributes(owner).items() if isinstance(m, nn.Module)}
    found: dict[str, nn.Module] = {}
    _search(model, "model", found, depth=3)
    several = found.values() if len(found) > 1 else ()
    nested = {id(inner) for root in several for inner in root.modules() if inner is not root}
    outer = {name: module for name, module in found.items() if id(module) not in nested}
    return {"": next(iter(outer.values()))} if len(outer) == 1 else outer


def tensors_of(module: nn.Module) -> Iterator[torch.Tensor]:
    return chain(module.parameters(), module.buffers())


def is_model(value: Any) -> bool:
    return isinstance(value, nn.Module) and next(tensors_of(value), None) is not None


def _search(value: Any, name: str, found: dict[str, nn.Module], depth: int) -> None:
    """Add the modules that a callable refers to, up to `depth` steps away, to `found`."""
    value = value.__self__ if isinstance(value, types.MethodType) else value
    inner: dict[Any, Any] = {}
    if isinstance(value, nn.Module):
        if not any(value is module for module in found.values()):
            found[name if name not in found else f"{name}_{len(found)}"] = value
    elif isinstance(value, functools.partial):
        inner = {"model": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif isinstance(value, types.FunctionType):
        inner = referenced(value)
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        inner = {f"{name}_{key}": item for key, item in items if isinstance(item, nn.Module)}
    elif not walk.is_opaque(type(value)):
        inner = {n: m for n, m in walk.attributes(value).items() if isinstance(m, nn.Module)}
    for key, item in inner.items() if depth else ():
        _search(item, str(key).replace(".", "_"), found, depth - 1)


class Holdings:
    """The modules and tensors behind a callable, and `state`, the graph's table of tensors."""

    def __init__(self, model: Any, arguments: Mapping[str, Any] | None = None) -> None:
        self.roots = roots_of(model)
        #: Each module once, wrappers left out, with all its paths.
        self.modules: dict[int, tuple[nn.Module, list[str]]] = {}
        self.wrappers: list[nn.Module] = []
        #: Each tensor or generator once, with all its paths.
        self.held: dict[int, tuple[Any, list[str]]] = {}
        self.state: dict[str, Entry] = {}
        self._calls: Counter[tuple[int, str]] = Counter()
        for name, root in self.roots.items():
            self._add(root, name, ())
        self._tie()
        self._origins: dict[int, Origin | None] = {}
        for steps, module in walk.matching(arguments or {}, is_model):
            self._add_passed(module, steps)

    def all_modules(self) -> list[nn.Module]:
        return [module for module, _ in self.modules.values()]

    def origin_of(self, module: nn.Module | None) -> Origin | None:
        return self._origins.get(id(module))

    def unused(self, path: str) -> str:
        """Return this path, or one like it that nothing has yet."""
        taken = {*self.state, *(p for _, paths in self.modules.values() for p in paths)}
        names = chain([path], (f"{path}_{number}" for number in count(2)))
        return next(name for name in names if name not in taken)

    def adopt(self, root: nn.Module, name: str, origin: Origin | None) -> list[nn.Module]:
        """Add a model that the callable does not hold. Return the modules that are new."""
        modules, paths = len(self.modules), len(self.state)
        self.roots[name] = root
        self._add(root, name, ())
        self._tie()
        for path in list(self.state)[paths:]:
            self.state[path] = replace(self.state[path], origin=origin)
        new = self.all_modules()[modules:]
        self._origins |= {id(module): origin for module in new}
        return new

    def _add_passed(self, module: nn.Module, steps: tuple[Value, ...]) -> None:
        """Adopt a model among the arguments, or mark its tensors if it is already held.

        `steps` lead to it from the arguments. Its tensors count as PASSED only if their paths are
        these steps, by which a replay of the file finds them among its own arguments.
        """
        if id(unwrap(module)) not in self.modules:
            wanted = ".".join(walk.step_name(step).replace(".", "_") for step in steps)
            name = self.unused(wanted)
            findable = self.unused(steps[0]) == steps[0] or self.roots.get("") is None
            self.adopt(module, name, Origin.PASSED if name == wanted and findable else Origin.MET)
            return
        for tensor in tensors_of(module):
            for path in self.held[id(tensor)][1] if id(tensor) in self.held else ():
                entry = self.state[path]
                self.state[path] = replace(entry, origin=entry.origin or Origin.MET)

    def _add(self, module: nn.Module, path: str, above: tuple[int, ...]) -> None:
        while is_wrapper(type(module)):
            self.wrappers.append(module)
            module = next(module.children())
        if id(module) in above:
            return
        self.modules.setdefault(id(module), (module, []))[1].append(path)
        parameters, buffers, children, transient = private.registered(module)
        prefix = path + "." if path else ""
        for name, tensor in parameters.items():
            if tensor is not None:
                self.hold(tensor, prefix + name, "param")
        for name, tensor in buffers.items():
            if tensor is not None:
                self.hold(tensor, prefix + name, "const" if name in transient else "buffer")
        for name, child in children.items():
            if child is not None:
                self._add(child, prefix + name, (*above, id(module)))

    def hold(
        self, value: Any, path: str, kind: str = "const", origin: Origin | None = None
    ) -> None:
        """Register a tensor or a generator under a path, and give a tensor its row in `state`."""
        self.held.setdefault(id(value), (value, []))[1].append(path)
        if (plain := type(value) is nn.Parameter) or isinstance(value, torch.Tensor):
            described = tensor_type(value) if plain or not is_lazy(value) else None
            frozen = kind == "param" and not value.requires_grad
            self.state[path] = _entry(kind, described, frozen, origin)

    def hold_found(self, inventory: Inventory) -> None:
        """Hold the tensors and generators in plain attributes, where a file can name them."""
        for (module, steps), value in inventory.found:  # `steps` lead from `module` to `value`.
            parts = list(map(walk.step_name, steps))
            # Skip the weights of a module in a plain list, which is adopted on its first use.
            if all(map(_is_path_part, steps)) and set(parts).isdisjoint(private.REGISTRIES):
                for path in self.modules[id(module)][1] if module is not None else [""]:
                    name = join(path, ".".join(parts))
                    _, paths = self.held.get(id(value), (value, ()))
                    if name not in self.state and name not in paths:
                        self.hold(value, name, origin=self.origin_of(module))

    def _tie(self) -> None:
        """Sort each object's paths, and mark a saved tensor's later paths as tied to its first."""
        for _, paths in (*self.modules.values(), *self.held.values()):
            if len(paths) > 1:
                paths.sort(key=natural)
        for _, paths in self.held.values():
            rows = [p for p in paths if p in self.state] if len(paths) > 1 else []
            saved = [path for path in rows if self.state[path].kind != "const"]
            for path in saved[1:]:
                self.state[path] = replace(self.state[path], tied=saved[0])

    def path_of_call(self, module: nn.Module, caller: str) -> str | None:
        """Return a call's path. A shared module takes its paths below the caller, each in turn."""
        known = self.modules.get(id(module))
        if known is None:
            return None
        paths = known[1]
        if len(paths) == 1:
            return paths[0]
        near = [path for path in paths if within(path, caller)] or paths
        depth = min(path.count(".") for path in near)
        near = [path for path in near if path.count(".") == depth]
        self._calls[id(module), caller] += 1
        return near[(self._calls[id(module), caller] - 1) % len(near)]

    def path_of(self, value: Any, reader: str) -> str | None:
        """Return a held value's path. Of several, prefer one within the module `reader`."""
        known = self.held.get(id(value))
        if known is None:
            return None
        paths = known[1]
        if len(paths) == 1:
            return paths[0]
        saved = [p for p in paths if p in self.state and self.state[p].kind != "const"] or paths
        return next((path for path in saved if within(path, reader)), saved[0])

    def classes(self) -> dict[str, str]:
        return {path: type(m).__name__ for m, paths in self.modules.values() for path in paths}


@functools.lru_cache(maxsize=1024)
def _entry(kind: str, described: TensorType | None, frozen: bool, origin: Origin | None) -> Entry:
    """Return a cached row. Equal layers then share theirs, and are quick to compare."""
    return Entry(kind, described, frozen, origin=origin)


def _is_path_part(step: Value) -> bool:
    """Whether an attribute, key or index can be one part of a dotted path, with no ambiguity."""
    if isinstance(step, Make):
        return step.kind == "attr" and _is_path_part(step.items[0])
    if type(step) is str:
        return bool(step) and "." not in step and not is_index(step)
    return type(step) is int and 0 <= step < 10**9
