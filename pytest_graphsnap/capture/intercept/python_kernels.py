"""Follows the kernel of a custom operator, if it is written in Python.

The operator stays one node, which gives the result. Before it, in the mode KERNEL, stand the
kernel's operations and a "keep" of what they compute. They are compared, and nothing reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from ..model import walk
from ..pytorch import private
from ..tape.operation import Call
from .context import Context

__tracebackhide__ = True


class KernelEntry(TorchFunctionMode):
    """Runs the operator that is called in it, with the function recorder active in its kernel."""

    def __init__(
        self, context: Context, call: Call, recording: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__()
        self._status, self._tape = context.status, context.tape
        self._call, self._recording = call, recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, private.Operator | private.OperatorPacket):
            return func(*args, **kwargs or {})
        tape, call = self._tape, self._call
        with self._in_kernel(), self._writing_to_copies():
            with self._recording():
                result = private.call_operator(func, args, kwargs or {})
            with self._status.aside():
                results = tape.encode([*walk.leaves(result), *call.written])
                tape.add("keep", (f"kernel of {call.function.name}", results), {})
        return result

    @contextmanager
    def _in_kernel(self) -> Iterator[None]:
        outer, self._status.in_kernel = self._status.in_kernel, True
        try:
            with self._tape.position.in_kernel():
                yield
        finally:
            self._status.in_kernel = outer

    @contextmanager
    def _writing_to_copies(self) -> Iterator[None]:
        """Bind the written arguments to clones, so that only the operator's node writes to them."""
        tape = self._tape
        with self._status.aside():
            origins = [(tensor, tape.operand(tensor)) for tensor in self._call.written]
            for tensor, origin in origins:
                tape.bind(tensor, tape.add("torch.clone", (origin,), {}, tape.type_of(origin)))
        yield
        for tensor, origin in origins:
            tape.bind(tensor, origin)
