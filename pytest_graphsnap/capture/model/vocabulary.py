"""Tells the strings that code defines from those that came from data.

A string is the code's if each of its words occurs in a string constant of that code, so
`f"loss_{i}"` is, and a file's name is not.
"""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ...graph.traversal import reachable
from . import walk
from .reachability import referenced

#: Runs of letters, and numbers too long to be a layer's index.
_WORD = re.compile(r"[^\W\d_]+|\d{3,}")
#: A longer constant is a docstring or a message.
_LONGEST_CONSTANT = 60
_LONGEST_INDEX = 2


def words_in(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(word for text in texts for word in _WORD.findall(text))


def is_spelled_with(text: str, words: frozenset[str]) -> bool:
    own = words_in([text])
    return text in words or (own <= words if own else len(text) <= _LONGEST_INDEX)


def words_of(value: Any) -> frozenset[str]:
    """Return the words in the code of a function, or of an object's class and own functions."""
    if isinstance(value, functools.partial):
        return words_of(value.func)
    if isinstance(value, types.MethodType):
        return words_of(value.__func__) | words_of(value.__self__)
    if isinstance(value, types.FunctionType):
        return _words_of_functions([value])
    own = (item for item in walk.attributes(value).values() if type(item) is types.FunctionType)
    return _words_of_class(type(value)) | _words_of_functions(own)


@walk.by_type
def _words_of_class(kind: type) -> frozenset[str]:
    members = [member for base in kind.__mro__ for member in vars(base).values()]
    unwrapped = (getattr(m, "__func__", None) or getattr(m, "fget", m) for m in members)
    functions = (each for each in unwrapped if type(each) is types.FunctionType)
    return _words_of_functions(functions) | _words_of_constants(members)


def _words_of_functions(functions: Iterable[types.FunctionType]) -> frozenset[str]:
    """Return the words in some functions, and in the functions that they name."""

    def named(function: types.FunctionType) -> Iterator[types.FunctionType]:
        return (each for each in referenced(function).values() if type(each) is types.FunctionType)

    found = list(reachable(functions, named))
    defaults = [(f.__defaults__, tuple((f.__kwdefaults__ or {}).values())) for f in found]
    return _words_of_constants([*defaults, *(function.__code__ for function in found)])


def _words_of_constants(constants: Iterable[Any]) -> frozenset[str]:
    """A phrase counts only as a whole, or messages would make all of English the code's."""
    strings = set(_strings(constants))
    return words_in(text for text in strings if " " not in text).union(strings)


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str and len(constant) <= _LONGEST_CONSTANT:
            yield constant
        elif type(constant) in (tuple, frozenset):
            yield from _strings(constant)
        elif type(constant) is types.CodeType:
            yield from _strings(constant.co_consts)
