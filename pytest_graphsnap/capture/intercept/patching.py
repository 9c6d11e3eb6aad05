"""Swaps an attribute for a while."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import Any

#: An owner, the name of its attribute, and what that is to be.
Patch = tuple[Any, str, Any]


def patched(owner: Any, name: str, replacement: Any) -> AbstractContextManager[None]:
    return all_patched([(owner, name, replacement)])


@contextmanager
def all_patched(patches: Iterable[Patch]) -> Iterator[None]:
    with ExitStack() as undo:
        for owner, name, replacement in patches:
            before = vars(owner).get(name)
            _assign(owner, name, replacement)
            undo.callback(_put_back, owner, name, before)
        yield


def _put_back(owner: Any, name: str, before: Any) -> None:
    if before is not None:
        _assign(owner, name, before)
    elif name in vars(owner):  # The model may have deleted it.
        delattr(owner, name)


def _assign(owner: Any, name: str, value: Any) -> None:
    """For a special method, `setattr` works out a slot anew in each of thousands of subclasses.

    That is needless where one Python function replaces another, since the slot stays the same.
    """
    before = vars(owner).get(name)
    if type(owner) is type and type(before) is type(value) is FunctionType and name[:2] == "__":
        (namespace,) = gc.get_referents(vars(owner))
        namespace[name] = value
        owner.__doc__ = owner.__doc__  # Any assignment makes Python forget what it has looked up.
    else:
        setattr(owner, name, value)
