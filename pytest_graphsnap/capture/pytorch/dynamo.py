"""The private parts of Dynamo that `compile=` uses. tests/capture/test_compile.py covers each.

Importing Dynamo takes seconds, so each function does that itself.
"""

from __future__ import annotations

import copy
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from traceback import FrameSummary
from typing import Any, cast
from unittest import mock

import torch
from torch import nn

from . import private
from .frames import is_ours
from .patch_table import Target, patched

#: This many variants of one function may be compiled, whatever the process has compiled before.
_VARIANTS = 4096


def _dynamo() -> Any:
    import torch._dynamo

    return torch._dynamo


def obstacle() -> str | None:
    """Return why graph breaks cannot be recorded in this process, or None if they can."""
    dynamo = _dynamo()
    if not hasattr(dynamo.symbolic_convert.InstructionTranslatorBase, "log_graph_break"):
        return f"torch {torch.__version__} does not tell of its graph breaks. Upgrade torch"
    if dynamo.config.disable or not dynamo.is_dynamo_supported():
        return "Dynamo is turned off here. Unset TORCH_COMPILE_DISABLE and TORCHDYNAMO_DISABLE"
    return None


def eagerly() -> AbstractContextManager[object]:
    """Return a context in which compiled code runs as written. It does not import Dynamo."""
    used = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if used else nullcontext()


def without_our_hooks() -> AbstractContextManager[object]:
    """Return a context without our optimizer hooks, which Dynamo would trace."""
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    others = {key: hook for key, hook in hooks.items() if not _is_ours(hook)}
    return cast(AbstractContextManager[object], mock.patch.dict(hooks, others, clear=True))


def _is_ours(hook: Any) -> bool:
    return hasattr(hook, "__code__") and is_ours(hook.__code__.co_filename)


def hearing_breaks(
    callback: Callable[[list[FrameSummary], str], None],
) -> AbstractContextManager[None]:
    """Return a context in which each graph break calls `callback(stack, reason)`."""

    def wrap(log: Any) -> Any:
        def log_graph_break(self: Any, code_options: Any, reason: str, exc: Any) -> None:
            cause = exc  # A break in a loop is raised again, as one that skips the frame.
            while hasattr(cause.__cause__, "real_stack"):
                cause = cause.__cause__
            stack = getattr(cause, "real_stack", None) or [self.frame_summary()]
            callback(list(stack), getattr(cause, "gb_type", None) or type(cause).__name__)
            log(self, code_options, reason, exc)

        return log_graph_break

    return patched({Target.GRAPH_BREAK: wrap})


def running_modules() -> Iterator[nn.Module]:
    """Yield the modules whose calls are on the stack, the innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def announcing_writes(announce: Callable[[torch.Tensor], None]) -> Any:
    """Return a mode, hidden from Dynamo, that announces writes to tensors it did not see made."""
    made: set[int | None] = set()

    def handle(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, private.Operator):
            for tensor in private.written_by(func, args, kwargs or {}):
                if private.storage_id(tensor) not in made:
                    announce(tensor)
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            given = {private.storage_id(arg) for arg in args if isinstance(arg, torch.Tensor)}
            made.update({private.storage_id(result)} - given)
        return result

    class Writes(private.DispatchMode):
        __torch_dispatch__ = torch.compiler.disable(handle)

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

    return Writes()  # type: ignore[no-untyped-call]


@contextmanager
def borrowed(backend: Callable[..., Any]) -> Iterator[None]:
    """Compile everything with `backend`, and afterwards restore Dynamo's caches and counters.

    `torch._dynamo.reset()` would also forget what the user has compiled.
    """
    dynamo = _dynamo()
    frames, before = dynamo.convert_frame, dynamo.convert_frame.input_codes
    limits = {"recompile_limit": _VARIANTS, "accumulated_recompile_limit": _VARIANTS}
    with ExitStack() as stack:
        for owner, name, value in (
            (frames, "input_codes", frames.Tracker()),
            (frames, "output_codes", frames.Tracker()),
            (frames, "FRAME_COUNTER", frames.FRAME_COUNTER),
            (logging.getLogger("torch.__trace"), "disabled", True),  # pytest would print it.
            (dynamo.pgo, "_CODE_STATE", None),
            (dynamo.pgo, "_INIT_CODE_STATE", None),
            (
                dynamo.resume_execution.ContinueExecutionCache,
                "cache",
                dynamo.utils.ExactWeakKeyDictionary(),
            ),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        for table in (
            frames.FRAME_COMPILE_COUNTER,
            dynamo.utils.counters,
            dynamo.utils.guard_failures,
            dynamo.eval_frame.cached_backends,
        ):
            saved = {
                key: copy.copy(value) if isinstance(value, list | dict) else value
                for key, value in table.items()
            }
            stack.callback(table.update, saved)
            stack.callback(table.clear)
        reasons = dynamo.utils.graph_break_reasons
        stack.callback(reasons.__delitem__, slice(len(reasons), None))
        stack.callback(_forget, frames.input_codes, before, backend)
        stack.enter_context(dynamo.config.patch(suppress_errors=False, **limits))
        stack.enter_context(torch.compiler.set_stance("default", force_backend=backend))
        yield


def _forget(touched: Any, before: Any, backend: Callable[..., Any]) -> None:
    """Drop what `backend` compiled from the `touched` code objects. The user's entries stay."""
    dynamo = _dynamo()
    for code in filter(None, (reference() for reference in touched.seen)):
        if code not in before:
            dynamo.eval_frame.reset_code(code)
            continue
        for entry in dynamo.eval_frame._debug_get_cache_entry_list(code):
            guards = entry.guard_manager
            if entry.backend is backend and guards.extra_state is not None:
                gone = dynamo.guards.DeletedGuardManagerWrapper("compiled for a snapshot")
                # As if it were another object's, so that it uses up none of their recompilations.
                gone.id_matched_objs = {"": weakref.ref(torch)}
                guards.extra_state.invalidate(entry, gone)
