"""What a model holds: its modules and tensors, by path."""

from __future__ import annotations

import functools
import inspect
import types
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.model import Entry
from ...graph.paths import is_index, join, natural, within
from ...graph.values import Make, Value
from ..pytorch import private
from ..pytorch.tensor_types import tensor_type
from . import walk
from .inventory import Inventory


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
    outer = {
        name: module
        for name, module in found.items()
        if not any(
            module is not other and module in set(other.modules()) for other in found.values()
        )
    }
    return {"": next(iter(outer.values()))} if len(outer) == 1 else outer


def optimizers_of(model: Any) -> list[torch.optim.Optimizer]:
    """Return the optimizers that a function, such as a training step, refers to."""
    near: list[Any] = []
    while isinstance(model, functools.partial):
        near += [*model.args, *model.keywords.values()]
        model = model.func
    if isinstance(model, types.FunctionType):
        near += _referenced(model).values()
    return [value for value in near if isinstance(value, torch.optim.Optimizer)]


def _search(value: Any, name: str, found: dict[str, nn.Module], depth: int) -> None:
    value = value.__self__ if isinstance(value, types.MethodType) else value
    inner: dict[Any, Any] = {}
    if isinstance(value, nn.Module):
        if not any(value is module for module in found.values()):
            found[name if name not in found else f"{name}_{len(found)}"] = value
    elif isinstance(value, functools.partial):
        inner = {"model": value.func, **dict(enumerate(value.args)), **value.keywords}
    elif isinstance(value, types.FunctionType):
        inner = _referenced(value)
    elif isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        inner = {f"{name}_{key}": item for key, item in items if isinstance(item, nn.Module)}
    elif not walk.is_opaque(type(value)):
        inner = {n: m for n, m in walk.attributes(value).items() if isinstance(m, nn.Module)}
    for key, item in inner.items() if depth else ():
        _search(item, str(key).replace(".", "_"), found, depth - 1)


def _referenced(function: types.FunctionType) -> dict[str, Any]:
    codes = [function.__code__]
    names: list[str] = []
    while codes:
        code = codes.pop()
        names += code.co_names
        codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return found | {p.name: p.default for p in parameters if p.default is not p.empty}


class Holdings:
    def __init__(self, model: Any) -> None:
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
        for name, root in self.roots.items():
            self._add_extra_keys(unwrap(root), name)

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

    def hold(self, value: Any, path: str, kind: str = "const") -> None:
        self.held.setdefault(id(value), (value, []))[1].append(path)
        if isinstance(value, torch.Tensor):
            lazy = torch.nn.parameter.is_lazy(value)
            frozen = kind == "param" and not value.requires_grad
            self.state[path] = Entry(kind, None if lazy else tensor_type(value), frozen)

    def hold_found(self, inventory: Inventory) -> None:
        """Hold the tensors and generators in plain attributes, where a file can name them."""
        for (module, steps), value in inventory.found:
            parts = [step.items[0] if isinstance(step, Make) else step for step in steps]
            if all(map(_is_path_part, steps)):
                for path in self.modules[id(module)][1] if module is not None else [""]:
                    if (name := join(path, ".".join(map(str, parts)))) not in self.state:
                        self.hold(value, name)

    def _tie(self) -> None:
        for _, paths in (*self.modules.values(), *self.held.values()):
            if len(paths) > 1:
                paths.sort(key=natural)
        for _, paths in self.held.values():
            saved = [p for p in paths if self.state[p].kind != "const"] if len(paths) > 1 else []
            for path in saved[1:]:
                entry = self.state[path]
                self.state[path] = Entry(entry.kind, entry.type, entry.frozen, saved[0])

    def _add_extra_keys(self, root: nn.Module, name: str) -> None:
        """Note where the checkpoint's keys are not the tensors' names: extra state, or hooks."""
        if self.wrappers or not any(private.edits_state_dict(m) for m, _ in self.modules.values()):
            return
        if any(entry.type is None for entry in self.state.values()):
            return
        saved = {join(name, key): value for key, value in root.state_dict(keep_vars=True).items()}
        for path, entry in self.state.items():
            if entry.kind != "const" and within(path, name) and path not in saved:
                self.state[path] = replace(entry, unsaved=True)
        for path, value in saved.items():
            shape = tensor_type(value) if isinstance(value, torch.Tensor) else None
            self.state.setdefault(path, Entry("extra", shape))

    def path_of_call(self, module: nn.Module, caller: str) -> str | None:
        """Name a call. A shared module goes by its names below the caller, each in turn."""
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
        """Name a tensor. One with several names goes by that in the module which reads it."""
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


def _is_path_part(step: Value) -> bool:
    """Whether a file's `Tree` can follow this step."""
    if isinstance(step, Make):
        return step.kind == "attr" and _is_path_part(step.items[0])
    if type(step) is str:
        return bool(step) and "." not in step and not is_index(step)
    return type(step) is int and 0 <= step < 10**9
