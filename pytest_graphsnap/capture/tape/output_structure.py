"""What a call returns, as a graph holds it."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution, Transform

from ...errors import CaptureError
from ...graph.gaps import KEY_ORDER
from ...graph.placeholders import DATA
from ...graph.tags import Flag
from ...graph.values import KEYED, Make, Ref, Value, keyed
from ..model import walk
from ..model.interface import path_text
from .tape import Tape, Unnameable
from .traced_numbers import Traced

_DEFERRED = (types.FunctionType, types.MethodType, types.CoroutineType, partial, Iterator)
_MOST_YIELDED = 100_000


class _Name(str):
    """The name of one of torch's classes. Unlike other strings, it is never hidden as data."""


def exhausted(output: Any) -> Any:
    """Return a lazy output, such as a generator, as a list, so that its work is recorded."""
    if not isinstance(output, types.GeneratorType | map | zip):
        return output
    items = list(islice(output, _MOST_YIELDED + 1))
    if len(items) > _MOST_YIELDED:
        raise CaptureError(
            f"the model yielded more than {_MOST_YIELDED:,} items. Snapshot a function that takes "
            "the first few, as `list(itertools.islice(model(x), 3))` does."
        )
    return items


def encode_output(output: Any, tape: Tape) -> Value:
    structure = Structure(tape, partial(_encode_leaf, tape))
    encoded = structure.of(output)
    for name, results in structure.buried:
        tape.add("keep", (name, results), {})
    for name, keys in structure.orders:  # A memo, so that a plain dict may take its place.
        tape.add("keep", (KEY_ORDER + name, keys), {}, None, (Flag.MEMO,))
    return encoded


class Structure:
    """Writes a result as plain containers. Only torch's distributions keep their class's name."""

    def __init__(
        self,
        tape: Tape,
        leaf: Callable[[Any], Value],
        is_leaf: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        self._tape, self._leaf, self._is_leaf = tape, leaf, is_leaf
        #: The name of each container with results that a file cannot show in it, and those results.
        self.buried: list[tuple[str, Value]] = []
        #: The name and the keys of each OrderedDict.
        self.orders: list[tuple[str, Value]] = []

    def of(self, value: Any, steps: tuple[Value, ...] = (), above: tuple[int, ...] = ()) -> Value:
        if placeholder := self._tape.given.placeholder(value, steps[-1] if steps else None):
            return placeholder
        plain = isinstance(value, torch.Tensor | Traced) or type(value) in walk.ATOMS
        if plain or isinstance(value, _DEFERRED) or self._is_leaf(value):
            return self._leaf(value)
        if id(value) in above:
            return None
        kind, parts = _parts(value) if len(above) <= walk.MAX_DEPTH else ("too deep", [])
        keys = [key for key, _ in parts]
        if kind == "dict":
            keys = self._keys(keys)
        items = []
        for at, (key, (_, item)) in enumerate(zip(keys, parts)):
            step = key if kind in KEYED and type(key) in (str, int) else at
            items.append(self.of(item, (*steps, step), (*above, id(value))))
        self._note_unwritten(value, steps, keys, (*above, *(id(item) for _, item in parts)))
        if kind in KEYED:
            return keyed(kind, zip(keys, items))
        if kind in ("list", "tuple"):
            return tuple(items) if kind == "tuple" else Make(kind, tuple(items))
        return self._leaf(value) if kind == "leaf" else None

    def _note_unwritten(
        self, value: Any, steps: tuple[Value, ...], keys: list[Value], written: tuple[int, ...]
    ) -> None:
        """Note what a container has that its syntax does not show: more results, or an order."""
        if results := buried_results(value, self._tape, written):
            self.buried.append((path_text("return", steps), results))
        if type(value) is OrderedDict and len(keys) > 1:
            self.orders.append((path_text("return", steps), tuple(keys)))

    def _keys(self, keys: list[Any]) -> list[Value]:
        """Return a dictionary's keys. Those that are data are numbered."""
        shown = (self._tape.given.key(k) if type(k) in (str, int) else self._leaf(k) for k in keys)
        return [f"{DATA} {at}" if key == DATA else key for at, key in enumerate(shown)]


def _parts(value: Any) -> tuple[str, list[tuple[Any, Any]]]:
    """Return the kind of container that a value counts as, and its keys and items."""
    if isinstance(value, Mapping):
        named = dataclasses.is_dataclass(value) and all(isinstance(key, str) for key in value)
        return "fields" if named else "dict", list(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "row", list(zip(value._fields, value))
    if isinstance(value, list | tuple | deque):
        return "tuple" if isinstance(value, tuple) else "list", list(enumerate(value))
    if isinstance(value, Distribution | Transform):
        return "fields", _distribution_fields(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return "fields", [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    if walk.is_opaque(type(value)) or not walk.attributes(value):
        return "leaf", []
    return "fields", _tensor_fields(value)


def _distribution_fields(value: Distribution | Transform) -> list[tuple[str, Any]]:
    """Return torch's class of a distribution, which decides what it computes, and its arguments."""
    kind = next(c for c in type(value).__mro__ if c.__module__.startswith("torch.distrib"))
    public = sorted(pair for pair in walk.attributes(value).items() if pair[0][0] != "_")
    return [("kind", _Name(kind.__name__)), *(pair for pair in public if pair[0] != "kind")]


def _tensor_fields(value: Any) -> list[tuple[str, Any]]:
    """Return an object's attributes that hold tensors. Its flags and counters are no output."""
    return [
        (name, item)
        for name, item in sorted(walk.attributes(value).items())
        if item is not value and not isinstance(item, nn.Module) and next(walk.tensors(item), None)
    ]


def buried_results(value: Any, tape: Tape, skipped: Iterable[int] = ()) -> tuple[Ref, ...]:
    """Return the results in a container that a file has no syntax for."""

    def refs(tensors: Iterable[torch.Tensor]) -> tuple[Ref, ...]:
        return tuple(ref for ref in map(tape.known, tensors) if isinstance(ref, Ref))

    def order(item: Any) -> list[tuple[int, ...]]:
        return [(ref.index, *ref.item) for ref in refs(t for _, t in walk.tensors(item))]

    return refs(walk.buried(value, order, skipped))


def _encode_leaf(tape: Tape, value: Any) -> Value:
    if isinstance(value, _DEFERRED):
        tape.outside.kept_alive.append(value)
        tape.add("escape", ("the output holds a function or an iterator, which was not run",), {})
        return None
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, str) and type(value) is not _Name:
        return tape.given.text(str.__str__(value))
    if type(value).__module__ == "numpy" and tape.outside.escaped:
        return tape.add("gap", ("an output was computed outside torch",), {}, "any")
    try:
        return tape.encode(value)
    except (Unnameable, TypeError):
        return None
