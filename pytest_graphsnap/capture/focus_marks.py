"""Marks what enters and leaves the modules of a `focus=`, while their calls can still be seen."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..graph.paths import covers, is_index, join, relative, within
from ..graph.syntax import state_text
from ..graph.tags import Flag, Tag
from ..graph.values import ELLIPSIS, Make, Ref, Sym, Value
from .listener import Listener, ModuleCall
from .model import walk
from .model.holdings import Holdings
from .model.interface import Interface, path_text
from .model.inventory import Inventory
from .tape.left_behind import left_in_arguments, plain_value
from .tape.output_structure import Structure
from .tape.tape import Tape


@walk.by_type
def _methods_of(kind: type) -> list[str]:
    names = {name for base in kind.__mro__ for name in vars(base)} - set(dir(nn.Module))
    plain = (n for n in (*names, "forward") if inspect.isfunction(inspect.getattr_static(kind, n)))
    return sorted(name for name in plain if not name.startswith("__"))


def _shared_with_the_rest(holdings: Holdings, globs: Sequence[str]) -> list[tuple[str, Any]]:
    """Return, by path, the focused modules' attributes that another module holds too."""
    inside: list[tuple[str, Any]] = []
    outside: set[int] = set()
    for module, paths in holdings.modules.values():
        held = {name: v for name, v in vars(module).items() if not walk.is_opaque(type(v))}
        if covers(paths[0], globs):
            inside += [(join(paths[0], name), value) for name, value in held.items()]
        else:
            outside.update(map(id, held.values()))
    return [(path, value) for path, value in inside if id(value) in outside]


class FocusMarks(Listener):
    """Adds a "keep" node for each argument and result of a focused module's call."""

    def __init__(self, tape: Tape, globs: Sequence[str]) -> None:
        self._tape, self._globs = tape, globs
        self._entered: set[Ref] = set()
        self._shared = _shared_with_the_rest(tape.holdings, globs)
        #: What the arguments of each open call held when it began.
        self._arguments: dict[int, Inventory] = {}

    def follows(self, path: str, caller: str) -> bool:
        return covers(path, self._globs) and not covers(caller, self._globs)

    def methods(self) -> Iterator[tuple[nn.Module, str]]:
        """Yield the focused modules' own methods, such as `encode`, which count as calls too."""
        for module, paths in self._tape.holdings.modules.values():
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and any(covers(path, self._globs) for path in paths):
                yield from ((module, name) for name in _methods_of(type(module)))

    def entered(self, call: ModuleCall) -> None:
        interface = Interface(call.callee, call.args, call.kwargs)
        positional = [argument.name for argument in interface.arguments if not argument.keyword]
        nested: dict[int, list[str]] = {}
        for steps, tensor in interface.tensors():
            ref = self._tape.known(tensor)
            in_object = Make in map(type, steps)
            # Every layer gets the whole cache, and one mark for each of its tensors is enough.
            if isinstance(ref, Ref) and not (in_object and ref in self._entered):
                self._entered.add(ref)
                plain = steps[0] in positional and not in_object
                name = path_text(str(steps[0]), steps[1:])
                self._keep(name, ref, Flag.BY_POSITION if plain else Flag.BY_NAME)
                if plain and steps[1:]:
                    nested.setdefault(positional.index(steps[0]), []).append(
                        path_text("", steps[1:])
                    )
        for position, ways in nested.items():  # An argument may be renamed, but not its keys.
            self._keep(f"argument {position}", tuple(ways))
        arguments = self._arguments[id(call)] = Inventory()
        arguments.skip(module for module, _ in self._tape.holdings.modules.values())
        for name, value in interface.values.items():
            arguments.watch(value, (name, ()))
        for path, value in self._shared:  # The caller sees these, as it sees an argument.
            if within(path, call.path):
                arguments.watch(value, (state_text(relative(path, call.path)), ()))

    def left(self, call: ModuleCall, output: Any) -> None:
        arguments, marked = self._arguments.pop(id(call)), set()
        for steps, tensor in walk.tensors(output):
            ref = self._tape.known(tensor)
            # Skip a returned cache object. What the call put into it is marked below.
            if isinstance(ref, Ref) and Make not in map(type, steps[1:]):
                marked.add(ref)
                self._keep(path_text("", steps), ref, Flag.RESULT)
        if not isinstance(output, torch.Tensor):
            self._keep_structure(output, arguments, marked)
        layer = next((int(part) for part in reversed(call.path.split(".")) if is_index(part)), None)
        for kept in left_in_arguments(self._tape, arguments):
            # A layer's own slot of a cache has one name in all layers, so that they fold.
            steps = tuple(Sym("i") if type(s) is int and s == layer else s for s in kept.steps)
            self._keep(kept._replace(steps=steps).name, kept.value, *kept.tags, Flag.GIVEN)

    def _keep_structure(self, output: Any, arguments: Inventory, marked: set[Ref]) -> None:
        def leaf(value: Any) -> Value:
            if not isinstance(value, torch.Tensor):
                return plain_value(value, self._tape)
            origin = self._tape.known(value)
            return origin if isinstance(origin, Ref) and origin not in marked else ELLIPSIS

        def handed_on(value: Any) -> bool:
            return id(value) in arguments.found_at and not isinstance(value, tuple | list | Mapping)

        structure = Structure(self._tape, leaf, handed_on)
        self._keep("return", structure.of(output))
        for name, results in structure.buried:
            self._keep(name, results)

    def _keep(self, name: str, value: Value, *tags: Tag) -> None:
        self._tape.add("keep", (name, value), {}, None, tags)
