"""Ends a recording on an error of ours, so that the program which is being recorded runs on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import CaptureError
from ...text import limits
from ..intercept.context import Context

__tracebackhide__ = True
#: Room for what is added between two operations.
_MOST_NODES = limits.MAX_NODES - 5_000


class _Spy:
    """Wraps a function, and keeps the result of its first call or the fact that this raised."""

    def __init__(self, function: Any) -> None:
        self.__wrapped__, self.results, self.raised = function, list[Any](), False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.results:
            return self.__wrapped__(*args, **kwargs)
        self.raised = True
        result = self.__wrapped__(*args, **kwargs)
        self.results, self.raised = [result], False
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _give_up(context: Context, error: Exception) -> None:
    """Stop recording, and keep the first error to report in place of the snapshot."""
    context.status.failure = context.status.failure or error
    for tape in filter(None, (context.tape, context.joint)):
        tape.closed = True


@contextmanager
def own_work(context: Context) -> Iterator[None]:
    """Do work of our own, unrecorded. An error in it ends the recording, and not the program."""
    try:
        with context.status.aside():
            yield
    except Exception as error:
        _give_up(context, error)


def run_once(
    context: Context, record: Callable[[Any], Any], function: Any, args: Any, kwargs: Any
) -> Any:
    """Have `record` run the function. It runs exactly once, even if recording it raises."""
    if len(context.tape.nodes) + len(context.joint.nodes if context.joint else ()) > _MOST_NODES:
        _give_up(context, CaptureError(f"it runs more than {_MOST_NODES:,} operations"))
    if context.tape.closed:
        return function(*args, **kwargs)
    spy = _Spy(function)
    try:
        return record(spy)
    except Exception as error:
        if spy.raised:
            raise
        _give_up(context, error)
    return spy.results[0] if spy.results else function(*args, **kwargs)
