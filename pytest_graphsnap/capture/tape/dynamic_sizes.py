"""Works out which sizes of a result are *uncertain*, that is, depend on values.

Comparing sizes cannot tell: eight selected rows look like a width of eight. So the operation runs
again on meta tensors with other values for the uncertain sizes, and what moves is uncertain too.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from ...graph.types import TensorType, Type, tensors_in
from ..meta_device import result_shapes
from ..model import walk
from ..pytorch.functions import Function
from .tape import Tape
from .traced_numbers import TracedInt, plain

#: Has many divisors, so that a reshape still fits.
_EXTRA = 840
_RESIZES: tuple[Callable[[int], int], ...] = (lambda size: 3 * size, lambda size: size + _EXTRA)

#: For each tensor of a result, its uncertain axes.
Axes = list[set[int]]


def mark(result: Type, axes: Axes) -> Type:
    """Return a type with None for the sizes of these axes."""
    return _marked(result, iter(axes)) if any(axes) else result


def _marked(part: Type, remaining: Iterator[set[int]]) -> Type:
    if isinstance(part, tuple):
        return tuple([_marked(item, remaining) for item in part])
    if not isinstance(part, TensorType):
        return part
    found = next(remaining, ())
    return replace(part, shape=tuple(None if a in found else n for a, n in enumerate(part.shape)))


def _is_mask(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.bool, torch.uint8)


def _is_count(value: Any) -> bool:
    """Whether a value is an integer that the run computed: a traced one, or a 0-d tensor."""
    scalar = isinstance(value, torch.Tensor) and not value.dim() and not value.is_floating_point()
    return isinstance(value, TracedInt) or (scalar and value.dtype is not torch.bool)


class Probe:
    """Finds the uncertain axes of one call's results."""

    def __init__(
        self, tape: Tape, function: Function, func: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        self.tape, self.name, self.facts, self.function = tape, function.name, function.facts, func
        self.args, self.kwargs, self.results = args, kwargs, walk.leaves(result)
        #: Whether the number of results depends on values.
        self.count_varies = False

    def axes(self, operands: list[Any], named: dict[str, Any]) -> Axes:
        """`operands` and `named` are the arguments as `Plan.bind` gives them."""
        given = [*operands, *named.values()]
        if self.name in ("getitem", "index"):
            return self._indexed(given[0], given[1])
        own = self._introduced(operands, named) if self.facts.value_sized else None
        if own is None:
            return self._inherited(given, named) if self.tape.dynamic else []
        shape = self.tape.dynamic_shape(given[0]) or ()
        uncertain = {axis for axis, size in enumerate(shape) if size is None}
        like_input = [t.dim() == len(shape) for t in self.results]
        return [found | uncertain if like else found for found, like in zip(own, like_input)]

    def _introduced(self, operands: list[Any], named: dict[str, Any]) -> Axes | None:
        """Return the axes that an operation such as `nonzero` sizes by values, or None if none."""
        name, count = self.name, len(self.results)
        rank = self.results[0].dim() if count else 0
        axis = (named.get("dim") or 0) % max(rank, 1)
        if name == "where" and len(self.args) + len(self.kwargs) > 1:
            return None
        if name == "repeat_interleave":
            repeats = named.get("repeats", operands[-1])
            varies = isinstance(repeats, torch.Tensor) and "output_size" not in named
            return [{axis}] if varies else None
        if name == "one_hot":
            return None if "num_classes" in named else [{rank - 1}]
        if "unique" in name:  # It gives values, perhaps the inverse (of the input's shape), counts.
            inverse = name.startswith("_") or name == "unique_dim" or named.get("return_inverse")
            axes: list[set[int]] = [{axis}, set(), {0}] if inverse else [{axis}, {0}]
            return axes[:count]
        if name == "_pad_packed_sequence":
            return [{int(bool(named.get("batch_first")))}, set()]
        return [{0} for _ in self.results]

    def _meta(self, tensor: torch.Tensor, resize: Callable[[int], int]) -> torch.Tensor:
        known = self.tape.dynamic_shape(tensor) or tensor.shape
        shape = [resize(real) if size is None else real for size, real in zip(known, tensor.shape)]
        return torch.empty(shape, dtype=tensor.dtype, device="meta")

    def _inherited(self, given: list[Any], named: dict[str, Any]) -> Axes:
        """Return the axes that change when the arguments' uncertain sizes do."""
        values: list[int] = []
        self._resized(lambda size: values.append(size) or size)  # type: ignore[func-returns-value]
        if not values:
            return []
        for resize in _RESIZES:
            if any(resize(value) == value for value in values):
                continue
            shapes = _try_shapes(self.function, *self._resized(resize))
            if shapes is not None:
                self.count_varies = len(shapes) != len(self.results)
                real = [tensor.shape for tensor in self.results]
                return _differing(real, shapes + shapes[-1:] * len(real))
        if self.name in ("split", "split_with_sizes", "narrow", "topk"):
            first = self.tape.dynamic_shape(given[0]) or ()
            uncertain = {axis for axis, size in enumerate(first) if size is None}
            return [uncertain | {named.get("dim", 0) % t.dim()} for t in self.results]
        return self._guessed(values)

    def _resized(self, resize: Callable[[int], int]) -> Any:
        """Return the arguments as meta tensors, with `resize` applied to each uncertain size."""
        first = self.args[0] if self.args else None

        def change(value: Any) -> Any:
            sized = self.facts.takes_sizes and (value is not first or self.facts.factory)
            if isinstance(value, TracedInt) or (sized and _is_count(value) and not value.is_meta):
                return resize(int(plain(value)))
            return self._meta(value, resize) if isinstance(value, torch.Tensor) else plain(value)

        args = [tuple(arg) if isinstance(arg, torch.Size) else arg for arg in self.args]
        return walk.map_leaves((args, self.kwargs), change)

    def _guessed(self, values: list[int]) -> Axes:
        """Return the axes whose size is no certain size of an argument. It needs no meta kernel."""
        certain = {1}
        for tensor in walk.leaves([self.args, list(self.kwargs.values())]):
            certain.update(size for size in self.tape.dynamic_shape(tensor) or tensor.shape if size)
        literal = [v for arg in self.args if isinstance(arg, list | tuple) for v in arg]
        certain.update(value for value in (*self.args, *literal) if type(value) is int)
        certain -= set(values)
        return [{a for a, n in enumerate(t.shape) if n not in certain} for t in self.results]

    def _indexed(self, source: torch.Tensor, index: Any) -> Axes:
        """Return the axes of `x[index]` that differ if masks and computed slices select more."""
        parts = list(index) if isinstance(index, tuple) or self.name == "index" else [index]
        parts = [slice(None) if p is None and self.name == "index" else p for p in parts]
        if not self.tape.dynamic and not any(map(_is_mask, parts)):
            return []
        probes = []
        for size, span in ((1, slice(0, 0)), (_EXTRA, slice(None))):
            changed: list[Any] = []
            for part in parts:
                if _is_mask(part) and part.dim():
                    changed += [torch.empty(size, dtype=torch.long, device="meta")] * part.dim()
                elif _is_count(part) or type(part) is int:
                    changed.append(0)
                elif isinstance(part, slice):
                    moving = any(map(_is_count, (part.start, part.stop, part.step)))
                    changed.append(span if moving else part)
                else:
                    tensor = isinstance(part, torch.Tensor)
                    changed.append(self._meta(part, lambda _, n=size: n) if tensor else part)  # type: ignore[misc]
            meta = self._meta(source, lambda _, n=size: n)  # type: ignore[misc]
            probes.append(_try_shapes(torch.Tensor.__getitem__, (meta, tuple(changed)), {}))
        if probes[0] is None or probes[1] is None:
            return [set(range(tensor.dim())) for tensor in self.results]
        return _differing(probes[0], probes[1])


def _try_shapes(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        return result_shapes(function, args, kwargs)
    return None


def _differing(first: list[Any], second: list[Any]) -> Axes:
    return [
        {axis for axis in range(len(a)) if len(a) != len(b) or a[axis] != b[axis]}
        for a, b in zip(first, second)
    ]


def uncertain_axes(result: Type) -> Axes:
    return [{a for a, size in enumerate(t.shape) if size is None} for t in tensors_in(result)]
