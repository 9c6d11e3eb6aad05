"""Placeholders for what a call is given besides tensors: text, lists of numbers and arrays."""

from __future__ import annotations

import os
from functools import cached_property
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ...graph.placeholders import DATA, handed_on
from ...graph.values import Value
from . import walk
from .holdings import Holdings
from .interface import Interface, path_text
from .source_code import functions_of, reads_attribute
from .vocabulary import is_spelled_with, words_in, words_of
from .walk import Steps

#: A smaller integer in a result is more likely a count or an axis than a token.
_SMALLEST_TOKEN = 100


class GivenData:
    """Tells the arguments' data from the code's own strings. Lazy, as most calls have no data."""

    def __init__(self, interface: Interface, holdings: Holdings) -> None:
        self._interface, self._holdings = interface, holdings
        self._read: dict[str, bool] = {}

    @cached_property
    def _parts(self) -> list[tuple[Steps, Any]]:
        """The strings, numbers, arrays and lists of them, each after the steps that lead to it."""
        values = self._interface.values

        def is_end(value: Any) -> bool:
            return _is_raw(value) or isinstance(value, torch.Tensor | nn.Module | int | float)

        found = walk.matching(values, is_end)
        return [(steps, v) for steps, v in found if not isinstance(v, torch.Tensor | nn.Module)]

    @cached_property
    def _code_words(self) -> frozenset[str]:
        # The file has these anyway: the modules' names, and the keys that lead to input tensors.
        steps = (step for way, _ in self._interface.tensors() for step in way[1:])
        keys = {step for step in steps if type(step) is str}
        paths = (path for _, paths in self._holdings.modules.values() for path in paths)
        return words_in([*keys, *paths]) | keys | words_of(*self._code_owners)

    @property
    def _code_owners(self) -> list[Any]:
        return [self._interface.model, *self._holdings.all_modules()]

    @cached_property
    def _functions(self) -> set[FunctionType]:
        return {function for owner in self._code_owners for function in functions_of(owner)}

    def code_reads(self, name: str) -> bool:
        """Return whether the code of the callable or of its modules reads such an attribute."""
        if name not in self._read:
            self._read[name] = reads_attribute(self._functions, name)
        return self._read[name]

    @cached_property
    def _data_words(self) -> frozenset[str]:
        """The words of the given text that the code does not have."""
        texts = walk.matching([value for _, value in self._parts], _is_text)
        return words_in(os.fsdecode(text) for _, text in texts) - self._code_words

    @cached_property
    def _tokens(self) -> frozenset[int]:
        """The integers in the given lists, short of those that a result may hold by chance."""
        lists = [value for _, value in self._parts if type(value) is list]
        numbers = walk.matching(lists, lambda value: type(value) is int)
        return frozenset(number for _, number in numbers if number >= _SMALLEST_TOKEN)

    def _is_setting(self, text: str) -> bool:
        """Return whether a module holds this plain word, as in `self.layout = "nchw"`."""
        held = (value for module in self._holdings.all_modules() for value in vars(module).values())
        return (
            text.isalpha()
            and any(type(value) is str and value == text for value in held)
            and words_in([text]).isdisjoint(self._data_words)
        )

    @property
    def has_text(self) -> bool:
        return any(_holds_text(value) for _, value in self._parts) and bool(self._data_words)

    @property
    def has_raw_data(self) -> bool:
        """Whether the call is given something that it has to make its own tensors of."""
        numbers = (v for _, v in self._parts if _is_raw(v) and not _holds_text(v))
        return any(type(value) is not tuple for value in numbers) or self.has_text

    def text(self, text: str) -> str:
        """Return a string if the code defines it, and else a placeholder."""
        return text if is_spelled_with(text, self._code_words) or self._is_setting(text) else DATA

    def is_text(self, argument: str) -> bool:
        """Return whether an argument is a string that the code does not define."""
        value = self._interface.values.get(argument)
        return type(value) is str and self.text(value) != value

    def key(self, key: Value) -> Value:
        """Return a dictionary's key, or a placeholder if it is a given token or word.

        An identifier without a number is kept, since code that we do not find may define it. Any
        other string is treated as `text` does.
        """
        if type(key) is not str:
            return DATA if type(key) is int and key in self._tokens else key
        if self.has_text and words_in([key]) & self._data_words:
            return DATA
        plain = key.replace("/", "_").isidentifier() and not any(map(str.isdigit, words_in([key])))
        return key if plain else self.text(key)

    def path_of(self, value: Any, last_step: Value = None) -> Steps | None:
        """Return the steps to the part of the arguments that a value is, or is a copy of.

        Python shares its small numbers, so those count only under the same key.
        """
        for steps, part in self._parts:
            if type(part) is not type(value):
                continue
            if isinstance(value, int | float):
                same = len(steps) > 1 and type(last_step) is str and steps[-1] == last_step
                if same and part == value:
                    return steps
            elif part is value or (
                type(value) is list and _is_flat([part, value]) and part == value
            ):
                return steps
        return None

    def placeholder(self, value: Any, last_step: Value) -> str | None:
        """Return `(data["file"])` or the like if a result is part of an argument, and else None.

        `last_step` is the key under which the result stands.
        """
        if not (_is_raw(value) or type(value) in (int, float)):
            return None
        steps = self.path_of(value, last_step)
        if steps is None and type(value) is int and value in self._tokens:
            return DATA
        if steps is None or (type(value) is str and self.text(value) == value):
            return None
        return handed_on(path_text("data", tuple(map(self.key, steps[1:]))).removeprefix("data"))


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _holds_text(value: Any) -> bool:
    return _is_text(value) or (type(value) in (list, tuple) and any(map(_holds_text, value)))


def _is_raw(value: Any) -> bool:
    """Whether a value is text, an array or a picture, or a list of those or of numbers."""
    if type(value) in (list, tuple):
        return bool(value) and all(type(item) in (int, float) or _is_raw(item) for item in value)
    return _is_text(value) or hasattr(type(value), "__array_interface__")


def _is_flat(value: Any) -> bool:
    """Whether a value is only atoms in lists and tuples, so that `==` on it gives a bool."""
    return all(map(_is_flat, value)) if type(value) in (list, tuple) else type(value) in walk.ATOMS
