"""Marks what enters and leaves the modules of a `focus=`, while their calls can still be seen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..canonical.focus import BY_NAME, BY_POSITION, RESULT
from ..graph.paths import matches
from ..graph.values import Make, Ref
from . import walk
from .interface import Interface, path_text
from .tape import Tape


class Boundary:
    def __init__(self, tape: Tape, globs: Sequence[str]) -> None:
        self._tape, self._globs = tape, globs
        self._entered: set[Ref] = set()

    def crossed(self, caller: str, path: str) -> bool:
        return matches(path, self._globs) and not (caller and matches(caller, self._globs))

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        interface = Interface(module, args, kwargs)
        positional = {argument.name for argument in interface.arguments if not argument.keyword}
        for steps, tensor in interface.tensors():
            ref = self._tape.known(tensor)
            if isinstance(ref, Ref) and ref not in self._entered:
                self._entered.add(ref)
                plain = steps[0] in positional and Make not in map(type, steps)
                name = path_text(str(steps[0]), steps[1:])
                self._tape.add("keep", (name, ref), {}, None, (BY_POSITION if plain else BY_NAME,))

    def leave(self, output: Any) -> None:
        for steps, tensor in walk.tensors(output):
            ref = self._tape.known(tensor)
            # A cache that is handed on counts for what is put into it, like one that is not.
            if isinstance(ref, Ref) and Make not in map(type, steps[1:]):
                self._tape.add("keep", (path_text("", steps), ref), {}, None, (RESULT,))
