"""Notices where the model's code compares a size with a number, or cuts an axis into chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import combinations
from operator import itemgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...graph.conditions import Sizes
from ...graph.formulas import Arithmetic, Formula, value_of
from ..pytorch.patch_table import Target, patched
from .turns import COMPARISONS, Rule, Turns, Watched, rule_of

#: A shape for any sizes.
Shape = tuple[Formula | None, ...]
_LEN = len


class SizeWatcher(TorchFunctionMode):
    """Gives the model sizes that follow the inputs'. They are known by their shape or value."""

    def __init__(self, sizes: Sizes, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.turns = Turns(sizes)
        self.saw_len = False
        named = {name: size for name, size in sizes.items() if size > 1}
        self._plain: dict[int, Rule] = {size: itemgetter(name) for name, size in named.items()}
        #: What an integer tensor may hold: a length, or the last position.
        self._counts: dict[int, Rule] = {
            size - 1: partial(value_of, Arithmetic("-", name, 1)) for name, size in named.items()
        }
        self._counts |= self._plain
        for pair in combinations(named, 2):  # A graph does not keep each reshape.
            rows = partial(value_of, Arithmetic("*", *pair))
            self._plain.setdefault(rows(sizes), rows)
        self._shapes = {
            tuple(None if f is None else value_of(f, sizes) for f in shape): shape
            for shape in reversed(shapes)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        result = func(*args, **kwargs)
        if not args or not isinstance(tensor := args[0], torch.Tensor):
            return result
        if type(result) is torch.Size:
            return torch.Size(self._followed(result))
        if name in ("size", "numel") and type(result) is int:
            shape = self._shape(tensor)
            return math.prod(shape) if name == "numel" else shape[(*args, *kwargs.values())[1]]
        if name == "len":
            self.saw_len |= Watched in map(type, self._shape(tensor)[:1])
        elif name == "item" and isinstance(result, int) and int(result) in self._counts:
            return Watched.of(self._counts[int(result)], self.turns)
        elif name in COMPARISONS and len(args) == 2:
            if (a := self._count(tensor)) and (b := rule_of(args[1], self.turns)):
                self.turns.compared(name, a, b)
        elif name in ("split", "getitem", "setitem"):
            for size, chunk in _cuts(name, self._shape(tensor), args[1:], kwargs):
                if type(size) is Watched and type(chunk) is int:
                    self.turns.cut(size.rule, abs(chunk))
        return result

    def _shape(self, tensor: torch.Tensor) -> list[Any]:
        return [] if tensor.is_nested else self._followed(tensor.shape)

    def _followed(self, shape: torch.Size) -> list[Any]:
        if any(type(size) is not int for size in shape):  # It depends on values.
            formulas: Shape = ()
        else:
            formulas = self._shapes.get(tuple(shape), ())
        found = list(shape)
        for at, size in enumerate(shape):
            if formulas and isinstance(formula := formulas[at], str | Arithmetic):
                found[at] = Watched.of(partial(value_of, formula), self.turns)
            elif type(size) is int and size in self._plain:
                found[at] = Watched.of(self._plain[size], self.turns)
        return found

    def _count(self, tensor: torch.Tensor) -> Rule | None:
        whole = tensor.dtype in (torch.int32, torch.int64) and not tensor.is_meta
        return self._counts.get(int(tensor)) if whole and not tensor.dim() else None


def _cuts(name: str, shape: list[Any], args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each axis that a call cuts, and where."""
    if name == "split":
        given = [*args, *(value for key, value in kwargs.items() if key != "dim")]
        yield shape[kwargs.get("dim", given[1] if given[1:] else 0)] if shape else 0, given[0]
        return
    parts = [p for p in (args[0] if type(args[0]) is tuple else args[:1]) if p is not None]
    end = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    for size, part in (*zip(shape, parts[:end]), *zip(shape[::-1], parts[:end:-1])):
        if type(part) is slice:
            yield from ((size, part.start), (size, part.stop))


@contextmanager
def len_as_a_size() -> Iterator[None]:
    """The built-in `len` makes a plain number of whatever a tensor answers."""

    def length(value: Any, /) -> int:
        return value.shape[0] if type(value) is torch.Tensor and value.dim() else _LEN(value)

    with patched({Target.LEN: lambda _: length}):
        yield
