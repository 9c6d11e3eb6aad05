"""Redirects a Python function in place, by its writable `__code__`.

Assigning to `Module.__call__` makes Python update each of the hundreds of subclasses that a model
library defines, which costs a tenth of a small model's capture. This leaves the class alone.
"""

from __future__ import annotations

from types import CodeType, FunctionType
from typing import Any


def _forward(*args: Any, _graphsnap_target: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return _graphsnap_target(*args, **kwargs)


def _forward_with_a_cell() -> CodeType:
    """Return the same code with one free variable, which it never uses."""
    cell = None

    def forward(*args: Any, _graphsnap_target: Any, **kwargs: Any) -> Any:
        nonlocal cell
        __tracebackhide__ = True
        return _graphsnap_target(*args, **kwargs)

    return forward.__code__


#: By the size of a function's closure, which its code must match. `super()` takes one cell.
_FORWARDERS = (_forward.__code__, _forward_with_a_cell())


class FunctionBody:
    """Makes a function's code look like an attribute, so that `patched_methods` can patch it.

    Reading `function` gives a copy. Assigning another function redirects the original to that, and
    assigning the copy puts it back.
    """

    __slots__ = ("_own",)

    def __init__(self, own: FunctionType) -> None:
        self._own = own

    @staticmethod
    def fits(value: Any) -> bool:
        return type(value) is FunctionType and len(value.__closure__ or ()) < len(_FORWARDERS)

    @property
    def function(self) -> Any:
        """A copy, which goes on doing what the function does now."""
        own = self._own
        copy = FunctionType(own.__code__, own.__globals__, None, own.__defaults__, own.__closure__)
        copy.__kwdefaults__, copy.copy_of = own.__kwdefaults__, own  # type: ignore[attr-defined]
        return copy

    @function.setter
    def function(self, new: Any) -> None:
        # In this order, a call from another thread never finds a forwarder without its target.
        own = self._own
        # `functools.wraps` passes `copy_of` on to a wrapper, which has other globals.
        if getattr(new, "copy_of", None) is own and new.__globals__ is own.__globals__:
            own.__code__, own.__kwdefaults__ = new.__code__, new.__kwdefaults__
        else:
            own.__kwdefaults__ = {**(own.__kwdefaults__ or {}), "_graphsnap_target": new}
            own.__code__ = _FORWARDERS[len(own.__closure__ or ())]
