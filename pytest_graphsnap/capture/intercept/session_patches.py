"""The patches that are in force while a session observes, for what no mode is told about."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..distributed import wrappers
from ..pytorch.binding import from_function
from ..pytorch.frames import framework_step
from ..pytorch.functions import Function, Kind
from ..pytorch.patch_table import Target, Wrapper, patched, patched_methods
from ..status import Status
from ..tape.device_branches import note_device_read
from .context import Context
from .function_mode import FunctionRecorder
from .module_calls import followed_methods, module_patches
from .raw_kernels import RawAccess

__tracebackhide__ = True
_DTENSOR_OPERATIONS = {
    Target.FROM_LOCAL: "torch.distributed.tensor.DTensor.from_local",
    Target.TO_LOCAL: "Tensor.to_local",
    Target.REDISTRIBUTE: "Tensor.redistribute",
    Target.FULL_TENSOR: "Tensor.full_tensor",
}


@contextmanager
def patches(context: Context, recorder: FunctionRecorder) -> Iterator[None]:
    """Patch torch for one session, and have compiled and scripted code run as it is written."""
    with (
        without_compiling(),
        # A GPU's backward pass would run in another thread, where modules and frames are not seen.
        torch.autograd.set_multithreading_enabled(False),
        # The optimising executor would run other operations from the third call on.
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        patched_methods(followed_methods(context)),
        patched(_wrappers(context, recorder)),
    ):
        yield


@contextmanager
def without_compiling() -> Iterator[None]:
    """Keep Dynamo from tracing the recorder, without importing it for models that never do."""
    with ExitStack() as stance, ExitStack() as patch:

        def eager_from_first_use(real: Any) -> Any:
            def first_compile(*args: Any, **kwargs: Any) -> Any:
                if torch.compile is first_compile:  # As when flex_attention imports Dynamo.
                    patch.close()
                    stance.enter_context(torch.compiler.set_stance("force_eager"))
                return real(*args, **kwargs)

            return first_compile

        if "torch._dynamo.eval_frame" in sys.modules:
            stance.enter_context(torch.compiler.set_stance("force_eager"))
        else:
            patch.enter_context(patched({Target.COMPILE: eager_from_first_use}))
        yield


def _wrappers(context: Context, recorder: FunctionRecorder) -> dict[Target, Wrapper]:
    found = module_patches(context) | RawAccess(context).patches()
    found[Target.AS_SUBCLASS] = partial(_aliasing, context, 0)
    found[Target.MAKE_SUBCLASS] = partial(_aliasing, context, 1)
    found[Target.CUDA_IS_AVAILABLE] = partial(_reading_device, context)
    if joint := context.joint:
        found[Target.PUSH_PACK_HOOKS] = joint.marking_pack_hooks
    if context.status.distributed:
        found |= context.pending.patches()
        for target, op in _DTENSOR_OPERATIONS.items():
            found[target] = partial(_as_operation, context.status, recorder, op)
        if wrappers.replicas(context.tape.holdings) and dist.get_backend() == "fake":
            found[Target.ALL_REDUCE] = wrappers.answering
    return found


def _reading_device(context: Context, real: Any) -> Any:
    def is_available() -> Any:
        if context.status.is_recording() and not context.status.in_backward:
            note_device_read(context.tape)
        return real()

    return is_available


def _aliasing(context: Context, position: int, real: Any) -> Any:
    """Wrap a function that returns another object for the tensor at `position`."""
    status = context.status

    def alias(*args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        if len(args) > position and status.is_our_thread():
            if not status.inside:
                with status.aside():
                    context.tape.alias(args[position], result)
            if context.joint:
                context.joint.alias(args[position], result)
        return result

    return alias


def _as_operation(status: Status, recorder: FunctionRecorder, op: str, real: Any) -> Any:
    """Wrap a function so that a call of it is recorded as the one node `op`."""
    function = Function(op, Kind.OPERATION, from_function(real))

    def method(*args: Any, **kwargs: Any) -> Any:
        if status.inside or status.in_backward or framework_step(status.base_frame):
            return real(*args, **kwargs)
        return recorder.record(function, real, args, kwargs)

    return method
