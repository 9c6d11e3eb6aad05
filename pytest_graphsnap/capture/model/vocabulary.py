"""Tells the strings that code defines from those that came from data.

A string is the code's if each of its words occurs in a string constant of that code, so
`f"loss_{i}"` is, and a file's name is not.
"""

from __future__ import annotations

import inspect
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .source_code import functions_of

#: Runs of letters, and numbers too long to be a layer's index.
_WORD = re.compile(r"[^\W\d_]+|\d{3,}")
#: A longer constant is a docstring or a message.
_LONGEST_CONSTANT = 60
_LONGEST_INDEX = 2


def words_in(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(word for text in texts for word in _WORD.findall(text.casefold()))


def is_spelled_with(text: str, words: frozenset[str]) -> bool:
    """Whether `words` has a text or all its words. A text without words must be a short index."""
    own = words_in([text])
    return text in words or (own <= words if own else len(text) <= _LONGEST_INDEX)


def words_of(*values: Any) -> frozenset[str]:
    """Return the words in the code of some functions, or of some objects and their classes."""
    functions = frozenset[types.FunctionType]().union(*map(functions_of, values))
    defaults = [(f.__defaults__, tuple((f.__kwdefaults__ or {}).values())) for f in functions]
    owners = {type(v.__self__ if inspect.ismethod(v) else v) for v in values}
    members = (m for kind in owners for base in kind.__mro__ for m in vars(base).values())
    return _words_of_constants([*defaults, *members, *(each.__code__ for each in functions)])


def _words_of_constants(constants: Iterable[Any]) -> frozenset[str]:
    """Return the strings in some constants, and the words of those that have no space."""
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
