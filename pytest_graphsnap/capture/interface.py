"""A call's two ends: the arguments that go in, and the output that comes back."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.distributions import Distribution, Transform

from ..errors import CaptureError
from ..graph.model import Argument
from ..graph.names import RESERVED, Namer, identifier, is_safe
from ..graph.node import Node
from ..graph.syntax import input_text, value_text
from ..graph.tags import Flag
from ..graph.values import Make, Ref, Value, keyed
from . import private, walk
from .describe import tensor_type
from .holdings import unwrap
from .scalars import Traced
from .tape import Tape, Unnameable, result_type

_DEFERRED = (types.FunctionType, types.MethodType, types.CoroutineType, partial, Iterator)
_MOST_YIELDED = 100_000
_INPUT_KINDS = (torch.Tensor, torch.Generator)
_WHOLE_NUMBERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
RULE = (
    "`inputs` is a tuple of positional arguments, a mapping of keyword arguments, or anything else "
    "as the one argument; `kwargs=` adds keyword arguments. To pass one dict or tuple as the only "
    "argument, write `(value,)`."
)


def split_inputs(inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise CaptureError(f"`kwargs=` must be a mapping, not {type(kwargs).__name__}. {RULE}")
    args = () if isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else (inputs,)
    named = dict(inputs) if isinstance(inputs, Mapping) else {}
    if twice := named.keys() & (kwargs or {}).keys():
        raise CaptureError(f"{sorted(twice)} is both in `inputs` and in `kwargs=`. Pass it once.")
    return tuple(args), named | dict(kwargs or {})


class Interface:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        target = unwrap(model).forward if isinstance(model, nn.Module) else model
        self._title = getattr(target, "__qualname__", "the callable").rpartition("<locals>.")[2]
        try:
            self._signature: inspect.Signature | None = inspect.signature(target)
        except (TypeError, ValueError):
            self._signature = None
        self._args, self._kwargs = args, kwargs
        if not all(isinstance(key, str) for key in kwargs):
            raise self.misfit() or CaptureError(f"keywords must be strings. {RULE}")
        #: The arguments' values, by the names that they have in the file.
        self.values: dict[str, Any] = {}
        self.arguments = self._name_arguments()

    def misfit(self) -> CaptureError | None:
        """Return the error to show if the inputs do not fit the signature."""
        if self._signature is None:
            return None
        try:
            self._signature.bind(*self._args, **self._kwargs)
        except TypeError as error:
            bare = [p.replace(annotation=p.empty) for p in self._signature.parameters.values()]
            shown = inspect.Signature(bare)
            return CaptureError(f"the inputs do not fit {self._title}{shown}: {error}.\n{RULE}")
        return None

    def _name_arguments(self) -> tuple[Argument, ...]:
        parameters = list(self._signature.parameters.values()) if self._signature else []
        fixed = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        spread = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        namer, arguments = Namer(RESERVED | frozenset(self._kwargs)), []
        for position, value in enumerate(self._args):
            name = fixed[position] if position < len(fixed) else f"{spread}_{position - len(fixed)}"
            name = namer(name if is_safe(name) else identifier(name) + "_")
            arguments.append(Argument(name, False, _plain(value)))
            self.values[name] = value
        order = {parameter.name: position for position, parameter in enumerate(parameters)}
        for name in sorted(self._kwargs, key=lambda key: (order.get(key, len(order)), key)):
            if is_safe(name):
                arguments.append(Argument(name, True, _plain(self._kwargs[name])))
                self.values[name] = self._kwargs[name]
        if odd := {key: self._kwargs[key] for key in sorted(self._kwargs) if not is_safe(key)}:
            arguments.append(Argument("**others", True))
            self.values["others"] = odd
        return tuple(arguments)

    def tensors(self) -> list[tuple[tuple[Value, ...], Any]]:
        """Return the input tensors and generators: whole arguments first, then nested ones."""
        found = []
        for name, value in self.values.items():
            inner = sorted(walk.tensors(value, _INPUT_KINDS), key=lambda pair: _step_order(pair[0]))
            found += [((name, *steps), tensor) for steps, tensor in inner]
        return sorted(found, key=lambda pair: len(pair[0]) > 1)

    def add_inputs(self, tape: Tape, local: bool = False) -> None:
        """Add the input nodes. With `local`, a DTensor stands for its shard."""
        inputs = self.tensors()
        for steps, tensor in inputs:
            tags = (Flag.MASK,) * _is_mask(steps, tensor)
            tape.nodes.append(
                Node("input", steps, {}, result_type(tensor), tags=tags, uid=len(tape.nodes))
            )
        for index, (_, tensor) in enumerate(inputs):
            if isinstance(tensor, torch.Generator):
                tape.generators.given(tensor, Ref(index))
            elif tape.known(tensor) is None:
                tape.bind(tensor, Ref(index))
                if local and (shard := private.local_part(tensor)) is not tensor:
                    tape.bind(
                        shard, tape.add("Tensor.to_local", (Ref(index),), {}, tensor_type(shard))
                    )


def _is_mask(steps: tuple[Value, ...], value: Any) -> bool:
    """Zeros and ones alone do not tell, since token ids in a test are often just that."""
    plain = type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested
    if not plain or value.dtype not in _WHOLE_NUMBERS or not value.numel():
        return False
    named = "mask" in path_text(str(steps[0]), steps[1:]).lower()
    if value.is_meta:
        return named
    bounds = {int(bound) for bound in value.aminmax()}
    return bounds <= {0, 1} and (named or (len(bounds) == 2 and value.dim() > 1))


def _step_order(steps: tuple[Value, ...]) -> list[tuple[int, str]]:
    return [(step, "") if type(step) is int else (-1, repr(step)) for step in steps]


def _plain(value: Any) -> str:
    short = type(value) is str and len(value) <= 24 and value.isidentifier()
    if short or value is None or type(value) in (bool, int, float):
        return value_text(value, str)
    return ""


def path_text(root: str, steps: tuple[Value, ...]) -> str:
    return input_text(root, steps).removeprefix(".")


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
        tape.unseen.deferred.append(value)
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
    if type(value).__module__ == "numpy" and tape.unseen.escaped:
        return tape.add("gap", ("an output was computed outside torch",), {}, "any")
    try:
        return tape.encode(value)
    except (Unnameable, TypeError):
        return None
