"""A call's arguments, under the names that they have in a file."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...errors import CaptureError
from ...graph.model import Argument
from ...graph.names import RESERVED, Namer, identifier, is_safe
from ...graph.syntax import input_text, value_text
from ...graph.values import Value
from . import walk
from .holdings import is_model, unwrap
from .reachability import is_training_state

_INPUT_KINDS = (torch.Tensor, torch.Generator)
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
    def __init__(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], step: bool = False
    ) -> None:
        """With `step`, tensors in an optimizer among the arguments count as state, not inputs."""
        self.model, self._step = model, step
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
        namer, arguments = Namer(RESERVED, self._kwargs), []
        for position, value in enumerate(self._args):
            name = fixed[position] if position < len(fixed) else f"{spread}_{position - len(fixed)}"
            name = namer(name if is_safe(name) else identifier(name) + "_")
            arguments.append(Argument(name, False, _literal_text(value)))
            self.values[name] = value
        order = {parameter.name: position for position, parameter in enumerate(parameters)}
        for name in sorted(self._kwargs, key=lambda key: (order.get(key, len(order)), key)):
            if is_safe(name):
                arguments.append(Argument(name, True, _literal_text(self._kwargs[name])))
                self.values[name] = self._kwargs[name]
        if unsafe := {key: self._kwargs[key] for key in sorted(self._kwargs) if not is_safe(key)}:
            arguments.append(Argument("**others", True))
            self.values["others"] = unsafe
        return tuple(arguments)

    def tensors(self) -> list[tuple[tuple[Value, ...], Any]]:
        """Return the input tensors and generators: whole arguments first, then nested ones."""
        found = []
        for name, value in self.values.items():
            parts = walk.matching(value, self._ends_search)
            inner = [pair for pair in parts if isinstance(pair[1], _INPUT_KINDS)]
            inner.sort(key=lambda pair: _step_order(pair[0]))
            found += [((name, *steps), tensor) for steps, tensor in inner]
        return sorted(found, key=lambda pair: len(pair[0]) > 1)

    def _ends_search(self, value: Any) -> bool:
        state = is_model(value) or (self._step and is_training_state(value))
        return state or isinstance(value, _INPUT_KINDS)


def _step_order(steps: tuple[Value, ...]) -> list[tuple[int, str]]:
    return [(step, "") if type(step) is int else (-1, repr(step)) for step in steps]


def _literal_text(value: Any) -> str:
    """Return the text of a number, a flag or a short word, and "" for any other argument."""
    short = type(value) is str and len(value) <= 24 and value.isidentifier()
    if short or value is None or type(value) in (bool, int, float):
        return value_text(value, str)
    return ""


def path_text(root: str, steps: tuple[Value, ...]) -> str:
    return input_text(root, steps).removeprefix(".")
