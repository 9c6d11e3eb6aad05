"""Marks what enters and leaves the modules of a `focus=`, while their calls can still be seen."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ..graph.paths import covers
from ..graph.tags import Flag
from ..graph.values import Make, Ref
from .listener import Listener, ModuleCall
from .model import walk
from .model.interface import Interface, path_text
from .tape.tape import Tape


@walk.by_type
def _methods_of(kind: type) -> list[str]:
    names = {name for base in kind.__mro__ for name in vars(base)} - set(dir(nn.Module))
    plain = (n for n in (*names, "forward") if inspect.isfunction(inspect.getattr_static(kind, n)))
    return sorted(name for name in plain if not name.startswith("__"))


class FocusMarks(Listener):
    def __init__(self, tape: Tape, globs: Sequence[str]) -> None:
        self._tape, self._globs = tape, globs
        self._entered: set[Ref] = set()

    def follows(self, path: str, caller: str) -> bool:
        return covers(path, self._globs) and not covers(caller, self._globs)

    def methods(self) -> Iterator[tuple[nn.Module, str]]:
        """Yield each way into a focused module other than a call of it, such as `encode`."""
        for module, paths in self._tape.holdings.modules.values():
            scripted = isinstance(module, torch.jit.ScriptModule)
            if not scripted and any(covers(path, self._globs) for path in paths):
                yield from ((module, name) for name in _methods_of(type(module)))

    def entered(self, call: ModuleCall) -> None:
        interface = Interface(call.callee, call.args, call.kwargs)
        positional = {argument.name for argument in interface.arguments if not argument.keyword}
        for steps, tensor in interface.tensors():
            ref = self._tape.known(tensor)
            in_object = Make in map(type, steps)
            # Every layer gets the whole cache, and one mark for each of its tensors is enough.
            if isinstance(ref, Ref) and not (in_object and ref in self._entered):
                self._entered.add(ref)
                plain = steps[0] in positional and not in_object
                name = path_text(str(steps[0]), steps[1:])
                way = Flag.BY_POSITION if plain else Flag.BY_NAME
                self._tape.add("keep", (name, ref), {}, None, (way,))

    def left(self, call: ModuleCall, output: Any) -> None:
        for steps, tensor in walk.tensors(output):
            ref = self._tape.known(tensor)
            # A cache that is handed on counts for what is put into it, like one that is not.
            if isinstance(ref, Ref) and Make not in map(type, steps[1:]):
                self._tape.add("keep", (path_text("", steps), ref), {}, None, (Flag.RESULT,))
