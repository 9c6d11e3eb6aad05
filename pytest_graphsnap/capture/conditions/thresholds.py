"""Notices where the model's code compares a size with a number, or cuts an axis into chunks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import combinations
from operator import itemgetter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...graph.conditions import Condition, Sizes, When
from ...graph.formulas import Arithmetic, Formula, value_of
from ..pytorch.frames import user_frame
from .watched_int import COMPARISONS, Crossings, SizeFunction, WatchedInt, function_of

#: A shape for any sizes.
Shape = tuple[Formula | None, ...]
_MOST_THRESHOLDS = 8
#: How many thresholds are found one behind the other.
_DEEPEST = 3


class ThresholdSearch:
    """Finds the sizes at which a call goes another way.

    `watch` runs the call at some sizes and in some mode, and also says whether it returned.
    """

    def __init__(
        self, watch: Callable[[Sizes, When | None], tuple[Crossings, bool]], sizes: Sizes
    ) -> None:
        self._watch, self._sizes = watch, sizes
        self.unvaried: list[str] = []

    def run(self, other_mode: When | None) -> list[Condition]:
        """Return the thresholds to record, of both modes. Those left out go into `unvaried`."""
        found, beyond = set[Condition](), set[Condition]()
        for mode in dict.fromkeys((None, other_mode)):
            crossings, returned = self._watch(self._sizes, mode)
            if not (returned or mode):
                self.unvaried.append("thresholds: the call raises when its sizes are watched")
            new = crossings.thresholds - found
            found |= new | crossings.chunks
            for _ in range(_DEEPEST - 1):
                passed = _in_order(new)[:_MOST_THRESHOLDS]
                new = {later for one in passed for later in self._behind(one, mode)} - found
                found |= new
            beyond |= {one for one in new if self._behind(one, mode) - found}
        ordered = _in_order(found)
        if skipped := len(ordered[_MOST_THRESHOLDS:]):
            self.unvaried.append(f"thresholds: {skipped:,} more were found than are recorded")
        self.unvaried += [f"thresholds: more lie {one}" for one in _in_order(beyond)]
        return ordered[:_MOST_THRESHOLDS]

    def _behind(self, threshold: Condition, mode: When | None) -> set[Condition]:
        """Return the thresholds of the same axis that are looked at only past this one."""
        if threshold.when is not When.ABOVE:
            return set()
        crossings, _ = self._watch(threshold.resolved(self._sizes), mode)
        name, bound = threshold.sizes[0]
        later = (one for one in crossings.thresholds if one.when is not When.BELOW)
        return {one for one in later if one.sizes[0][0] == name and one.sizes[0][1] > bound}


def _in_order(conditions: set[Condition]) -> list[Condition]:
    return sorted(conditions, key=lambda condition: (condition.sizes, condition.when))


class SizeWatcher(TorchFunctionMode):
    """Answers the model's questions about sizes with integers that report their comparisons.

    A size is recognised by the whole shape that it is in, or else by its value.
    """

    def __init__(self, sizes: Sizes, shapes: Sequence[Shape]) -> None:
        super().__init__()
        self.crossings = Crossings(sizes)
        #: The globals of the modules that call `len` on a tensor whose first size is watched.
        self.len_callers: dict[int, dict[str, Any]] = {}
        named = {name: size for name, size in sizes.items() if size > 1}
        self._plain: dict[int, SizeFunction] = {
            size: itemgetter(name) for name, size in named.items()
        }
        #: What an integer tensor may hold: a length, or the last position.
        self._counts: dict[int, SizeFunction] = {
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
        if name == "item" and isinstance(result, int) and int(result) in self._counts:
            return WatchedInt.of(self._counts[int(result)], self.crossings)
        self._observe(name, tensor, args[1:], kwargs)
        return result

    def _observe(self, name: str, tensor: torch.Tensor, args: Any, kwargs: Any) -> None:
        """Note what a call does with a size that it does not hand to Python."""
        if name == "len" and WatchedInt in map(type, self._shape(tensor)[:1]):
            if (caller := user_frame()) and "len" not in caller.f_globals:
                self.len_callers[id(caller.f_globals)] = caller.f_globals
        elif name in COMPARISONS and len(args) == 1:
            if (a := self._count(tensor)) and (b := function_of(args[0], self.crossings)):
                self.crossings.compared(name, a, b)
        elif name in ("split", "getitem", "setitem"):
            for size, chunk in _cuts(name, self._shape(tensor), args, kwargs):
                if type(size) is WatchedInt and type(chunk) is int:
                    self.crossings.cut(size.function, abs(chunk))

    @contextmanager
    def following_len(self) -> Iterator[None]:
        """Shadow `len` in the modules that called it, since the built-in returns a plain int."""
        with ExitStack() as undo:
            for namespace in self.len_callers.values():
                namespace["len"] = _len_as_a_size
                undo.callback(namespace.pop, "len", None)
            yield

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
                found[at] = WatchedInt.of(partial(value_of, formula), self.crossings)
            elif type(size) is int and size in self._plain:
                found[at] = WatchedInt.of(self._plain[size], self.crossings)
        return found

    def _count(self, tensor: torch.Tensor) -> SizeFunction | None:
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


def _len_as_a_size(value: Any, /) -> int:
    return value.shape[0] if type(value) is torch.Tensor and value.dim() else len(value)
