"""Swaps an attribute for a while."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any


@contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    before = vars(owner).get(name)
    _assign(owner, name, replacement)
    try:
        yield
    finally:
        delattr(owner, name) if before is None else _assign(owner, name, before)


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
