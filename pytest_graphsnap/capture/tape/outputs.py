"""What a call returns, as a graph holds it."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution, Transform

from ...errors import CaptureError
from ...graph.values import Make, Value, keyed
from ..model import walk
from .tape import Tape, Unnameable
from .traced_numbers import Traced

_DEFERRED = (types.FunctionType, types.MethodType, types.CoroutineType, partial, Iterator)
_MOST_YIELDED = 100_000


def exhausted(output: Any) -> Any:
    """A generator does its work only when asked, so ask for all of it."""
    if not isinstance(output, types.GeneratorType | map | zip):
        return output
    items = list(islice(output, _MOST_YIELDED + 1))
    if len(items) > _MOST_YIELDED:
        raise CaptureError(
            f"the model yielded more than {_MOST_YIELDED:,} items. Snapshot a function that takes "
            "the first few, as `list(itertools.islice(model(x), 3))` does."
        )
    return items


def encode_output(value: Any, tape: Tape, above: tuple[int, ...] = ()) -> Value:
    """Return an output as plain containers. No class's name is kept."""
    if isinstance(value, torch.Tensor | Traced) or type(value) in walk.ATOMS:
        return _atom(value, tape)
    if id(value) in above or len(above) > walk.MAX_DEPTH:
        return None

    def each(pairs: Any) -> list[tuple[Value, Value]]:
        return [(key, encode_output(item, tape, (*above, id(value)))) for key, item in pairs]

    if isinstance(value, Mapping):
        if dataclasses.is_dataclass(value) and all(isinstance(key, str) for key in value):
            return keyed("fields", each(value.items()))
        return keyed("dict", each((_atom(key, tape), item) for key, item in value.items()))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return keyed("row", each(zip(value._fields, value)))
    if isinstance(value, list | tuple | deque):
        items = tuple(item for _, item in each(enumerate(value)))
        return items if isinstance(value, tuple) else Make("list", items)
    if isinstance(value, _DEFERRED):
        tape.outside.deferred.append(value)
        tape.add("escape", ("the output holds a function or an iterator, which was not run",), {})
        return None
    if isinstance(value, Distribution | Transform):  # Which one it is decides what it computes.
        kind = next(c for c in type(value).__mro__ if c.__module__.startswith("torch.distrib"))
        own = sorted(pair for pair in walk.attributes(value).items() if pair[0][0] != "_")
        return keyed("fields", [("kind", kind.__name__), *each(p for p in own if p[0] != "kind")])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return keyed("fields", each((n, getattr(value, n, None)) for n in walk.field_names(value)))
    if walk.is_opaque(type(value)) or not walk.attributes(value):
        return _atom(value, tape)
    # An object's flags and counters are its own affair; its tensors are the output.
    holding = [
        (name, item)
        for name, item in sorted(walk.attributes(value).items())
        if item is not value and not isinstance(item, nn.Module) and next(walk.tensors(item), None)
    ]
    return keyed("fields", each(holding))


def _atom(value: Any, tape: Tape) -> Value:
    if isinstance(value, enum.Enum):
        return value.name
    if type(value).__module__ == "numpy" and tape.outside.escaped:
        return tape.add("gap", ("an output was computed outside torch",), {}, "any")
    try:
        return tape.encode(value)
    except (Unnameable, TypeError):
        return None
