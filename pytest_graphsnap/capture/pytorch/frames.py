"""What the Python stack tells of who is calling.

It relies on the paths of torch's files and the names of its private functions, each for the reason
beside it. tests/capture/test_frames.py has a test for each.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from ...graph.node import Source
from .private import is_built

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
# fx gives the code that it generates this file name.
_LIBRARIES = (_TORCH, _OURS, "<eval_with_key>", contextlib.__file__)
# To a mode, what FSDP and DDP do looks like the model's own work.
_FRAMEWORKS = tuple(
    os.path.join(_TORCH, *parts)
    for parts in (("distributed", "fsdp"), ("nn", "parallel", "distributed.py"))
)
# Nothing public says that a forward is running for the second time.
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
# A mode is told the new grad mode, but not whether a block begins or ends.
_GRAD_MODE = os.path.join(_TORCH, "autograd", "grad_mode.py")
# A module's backward hook wraps its tensors in an autograd.Function that is no user's.
_FUNCTION = os.path.join(_TORCH, "autograd", "function.py")
_HOOKS = os.path.join(_TORCH, "utils", "hooks.py")
# While it runs, a module holds tensors that are not its own.
_STATELESS = os.path.join(_TORCH, "nn", "utils", "stateless.py")
# Some initialisers return at once on the meta device, and no mode is told of their arguments.
_INIT = os.path.join(_TORCH, "nn", "init.py")
# A module that a data loader calls transforms the data.
_DATA = os.path.join(_TORCH, "utils", "data")
# The operations of torch's optimizers differ under `foreach`, and are not followed one by one.
_OPTIM = os.path.join(_TORCH, "optim")
# The function that calls the model.
_RUN = os.path.join(_OURS, "capture", "run.py")
_LIVE_RUNS = (
    os.path.join(_OURS, "verify", "live", "subject.py"),
    os.path.join(_OURS, "relations", "parallel", "launch.py"),
)
# Its functions get the handle of a collective, and wait for it or return it.
_C10D = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
# Where a wrapper's work ends and the model's begins, and where the backward pass begins.
_MODULE_CALL, _ENGINE = "_call_impl", "_engine_run_backward"
_SPREAD = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def user_line(base_frame: FrameType | None = None, ours: int = 0) -> Source | None:
    """Return the innermost line of the stack that is neither torch's nor ours.

    `ours` is how many of the callers are known to be our own.
    """
    frame: FrameType | None = sys._getframe(ours + 1)
    while frame is not None and frame is not base_frame:
        if is_users(name := frame.f_code.co_filename):
            return name, frame.f_lineno
        frame = frame.f_back
    return None


def user_frame() -> FrameType | None:
    """Return the innermost frame that is neither torch's nor ours."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if is_users(frame.f_code.co_filename)), None)


def user_stack(start: FrameType | None = None) -> list[tuple[str, int, str]]:
    """Return the file, line and function of the user's frames in a live run, innermost first.

    In a backward pass those are the frames of its hooks and custom functions. A caller that takes
    `*args, **kwargs`, as a decorator's wrapper does, is left out.
    """
    frame: FrameType | None = start or sys._getframe(1)
    found: list[tuple[str, int, str]] = []
    while frame and (code := frame.f_code).co_filename not in _LIVE_RUNS:
        if code.co_name == _ENGINE:
            break
        if is_users(code.co_filename) and not (found and code.co_flags & _SPREAD == _SPREAD):
            found.append((code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back
    return found


def entered_function(frame: FrameType) -> str:
    """Return the function by which the user's code entered torch, or "" if it is not in there."""
    name = ""
    for each, _ in traceback.walk_stack(frame):
        code = each.f_code
        if is_users(code.co_filename) or code.co_filename in _LIVE_RUNS:
            break
        if code.co_flags & _SPREAD != _SPREAD or not name:
            name = code.co_name
    return name


def called_by_c10d() -> bool:
    """Whether the operator that a mode is running was called by a `torch.distributed` function."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((file for file in files if not is_ours(file)), "") == _C10D


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


@lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def asking_initialiser() -> tuple[str, dict[str, Any]] | None:
    """Return the name and the arguments of the function in `torch.nn.init` that called a mode."""
    frame = sys._getframe(2)
    return (frame.f_code.co_name, frame.f_locals) if frame.f_code.co_filename == _INIT else None


def _frames_of_run() -> Iterator[FrameType]:
    """Yield the frames below the one in run.py that called the model, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _RUN:
        yield frame
        frame = frame.f_back


def model_frames() -> list[FrameType]:
    """Return the frames of the model's code and of torch, the outermost first."""
    return [f for f in _frames_of_run() if not is_ours(f.f_code.co_filename)][::-1]


def in_optimizer(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OPTIM)


def loading_data() -> bool:
    return any(frame.f_code.co_filename.startswith(_DATA) for frame in _frames_of_run())


def within_module_call() -> bool:
    return any(frame.f_code.co_name == _MODULE_CALL for frame in _frames_of_run())


def calling_model(module: nn.Module) -> nn.Module | None:
    """Return the outermost model that holds this module, and one of whose methods is running."""
    for frame in model_frames():
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if issubclass(type(owner), nn.Module) and owner is not module:
            assert owner is not None
            if is_built(owner) and any(each is module for each in owner.modules()):
                return owner  # type: ignore[no-any-return]
    return None


def called_by_torch() -> bool:
    """Whether the caller of this function was itself called by torch's Python, or by ours."""
    return sys._getframe(2).f_code.co_filename.startswith((_TORCH, _OURS))


def device_readers() -> list[CodeType]:
    """Return the function that is asking about a device, and its caller if it is a getter."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    codes = [frame.f_code]
    if frame.f_back and "device" in frame.f_code.co_name:
        codes.append(frame.f_back.f_code)
    return [code for code in codes if is_users(code.co_filename)]


def in_functional_call() -> bool:
    return any(frame.f_code.co_filename == _STATELESS for frame in _frames_of_run())


def framework_step(base_frame: FrameType | None) -> str | None:
    """Return the functions of FSDP or DDP that are running, unless they have called the model."""
    frame: FrameType | None = sys._getframe(1)
    names = []
    while frame is not None and frame is not base_frame and frame.f_code.co_name != _MODULE_CALL:
        if frame.f_code.co_filename.startswith(_FRAMEWORKS):
            names.append(frame.f_code.co_name)
        frame = frame.f_back
    return " ".join(names) or None


def _files_since_engine(base_frame: FrameType | None = None) -> Iterator[str]:
    """Yield the file of each call that the autograd engine has led to, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not base_frame and frame.f_code.co_name != _ENGINE:
        yield frame.f_code.co_filename
        frame = frame.f_back


def recomputing(base_frame: FrameType | None) -> bool:
    """Whether activation checkpointing is running a forward again."""
    return _CHECKPOINT in _files_since_engine(base_frame)


def called_back() -> bool:
    """Whether the autograd engine has called a user's Python: a hook or a custom backward."""
    return any(map(is_users, _files_since_engine()))


def in_communication_hook() -> bool:
    """Whether a wrapper's work is being done by a user's Python, or by one of DDP's hooks."""
    return called_back() or any("ddp_comm_hooks" in file for file in _files_since_engine())


def handed_on_by_torch() -> bool:
    """Whether the caller is one of torch's own autograd Functions: a hook's, FSDP's or the like."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_OURS, _FUNCTION)):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith((_HOOKS, _CHECKPOINT, *_FRAMEWORKS))


class GradSwitch(NamedTuple):
    """Who is switching gradients on or off."""

    #: The id of the context manager, or 0 without one.
    manager: int
    #: Whether it is being constructed, and whether it is restoring the earlier mode.
    made: bool
    undoing: bool
    by_checkpointing: bool


def grad_switch() -> GradSwitch:
    frame: FrameType | None = sys._getframe(1)
    manager, method = 0, ""
    while frame and frame.f_code.co_filename.startswith((_OURS, _GRAD_MODE)):
        if frame.f_code.co_filename == _GRAD_MODE:
            manager, method = id(frame.f_locals.get("self")), frame.f_code.co_name
        frame = frame.f_back
    checkpointing = frame is not None and frame.f_code.co_filename == _CHECKPOINT
    undoing = method in ("__exit__", "__call__")
    return GradSwitch(manager, method == "__init__", undoing, checkpointing)


def testing_frame() -> FrameType:
    """Return the innermost frame outside this package: the one that reads a tensor's value."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_OURS) or frame.f_code.co_name == "__contains__"
    ):
        frame = frame.f_back
    return frame


def reduction_name(boxed: Any) -> str:
    """Return "sum" or the like for a ReduceOp. torch 2.9 cannot say, so there read the stack."""
    if hasattr(boxed, "op"):
        return str(torch.distributed.ReduceOp.RedOpType(boxed.op()).name).lower()
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != _ENGINE:
        if frame.f_code.co_filename == _C10D and "opts" in frame.f_locals:
            return str(frame.f_locals["opts"].reduceOp.op.name).lower()
        frame = frame.f_back
    return "sum"  # DDP's reducer, which is C++.


def running_fsdp_group() -> tuple[nn.Module, float | None] | None:
    """Return the module that FSDP2 is communicating for, and the divisor set for its gradients."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_filename.endswith("_fsdp_param_group.py"):
            group = frame.f_locals.get("self")
            if hasattr(group, "gradient_divide_factor"):
                return group.modules[0], group.gradient_divide_factor
        frame = frame.f_back
    return None
