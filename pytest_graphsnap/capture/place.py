"""Where the run is: in which module call, on which line, and in which modes."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType

import torch

from ..graph.modes import BACKWARD, CUSTOM_GRAD, NO_GRAD, Autocast, Modes
from ..graph.node import Calls, Node, Source
from ..graph.paths import lineage
from . import private

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_TORCH, _OURS, "<eval_with_key>", contextlib.__file__)
_FRAMEWORKS = tuple(
    os.path.join(_TORCH, *parts)
    for parts in (("distributed", "fsdp"), ("nn", "parallel", "distributed.py"))
)
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_GRAD_MODE = os.path.join(_TORCH, "autograd", "grad_mode.py")
_FUNCTION = os.path.join(_TORCH, "autograd", "function.py")
_HOOKS = os.path.join(_TORCH, "utils", "hooks.py")
_REPORTING = ("print", "warn", "warning", "warning_once", "info", "debug", "error")


def user_line(boundary: FrameType | None = None) -> Source | None:
    """Return the innermost line of the stack that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        name = frame.f_code.co_filename
        if not name.startswith(_LIBRARIES):
            return name, frame.f_lineno
        frame = frame.f_back
    return None


def framework_step(boundary: FrameType | None) -> str | None:
    """Return the functions of FSDP or DDP that are running, unless they have called the model."""
    frame: FrameType | None = sys._getframe(1)
    names = []
    while frame is not None and frame is not boundary and frame.f_code.co_name != "_call_impl":
        if frame.f_code.co_filename.startswith(_FRAMEWORKS):
            names.append(frame.f_code.co_name)
        frame = frame.f_back
    return " ".join(names) or None


def _files_since_engine(boundary: FrameType | None = None) -> Iterator[str]:
    """Yield the file of each call that the autograd engine has led to, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not boundary and frame.f_code.co_name != "_engine_run_backward":
        yield frame.f_code.co_filename
        frame = frame.f_back


def recomputing(boundary: FrameType | None) -> bool:
    """Whether activation checkpointing is running a forward again."""
    return _CHECKPOINT in _files_since_engine(boundary)


def called_back() -> bool:
    """Whether the autograd engine has called a user's Python: a hook or a custom backward."""
    return any(not file.startswith(_LIBRARIES) for file in _files_since_engine())


def in_communication_hook() -> bool:
    """Whether a wrapper's work is being done by a user's Python, or by one of DDP's hooks."""
    return called_back() or any("ddp_comm_hooks" in file for file in _files_since_engine())


def _handed_on_by_torch() -> bool:
    """Whether this is the view that one of torch's own Functions, as for a hook, gives back."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_OURS, _FUNCTION)):
        frame = frame.f_back
    return frame.f_code.co_filename.startswith((_HOOKS, _CHECKPOINT, *_FRAMEWORKS))


def only_asserts() -> bool:
    """Whether the statement that is testing a value can do nothing but raise or report."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename.startswith(_OURS) or frame.f_code.co_name == "__contains__"
    ):
        frame = frame.f_back
    return frame.f_lineno in _asserting_lines(frame.f_code)


@lru_cache(maxsize=256)
def _asserting_lines(code: CodeType) -> frozenset[int]:
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        tree = ast.parse(textwrap.dedent("".join(inspect.getblock(lines))))
    except Exception:  # No source, or a fragment. A branch is the safe reading.
        return frozenset()
    found: set[int] = set()
    for node in ast.walk(tree):
        guard = isinstance(node, ast.If) and not node.orelse and _harmless(node.body)
        if isinstance(node, ast.Assert | ast.If) and (guard or isinstance(node, ast.Assert)):
            found.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return frozenset(line + code.co_firstlineno - 1 for line in found)


def _harmless(body: list[ast.stmt]) -> bool:
    def reports(statement: ast.stmt) -> bool:
        match statement:
            case ast.Expr(ast.Call(func=ast.Name(name) | ast.Attribute(attr=name))):
                return name in _REPORTING
        return False

    return isinstance(body[-1], ast.Raise) or all(map(reports, body))


class Place:
    def __init__(self) -> None:
        self.calls: Calls = ()
        self.module = ""
        #: The device type whose autocast state counts.
        self.device = "cpu"
        self._counts: Counter[str] = Counter()
        # Grad mode as the model's own code sets it, so that a test may run under no_grad or not.
        self._grad = ""
        self._restores: dict[int, str] = {}
        self._inference = torch.is_inference_mode_enabled()

    def enter(self, path: str) -> Calls:
        outer = self.calls
        self.calls, self.module = (*outer, (path, self._counts[path])), path
        self._counts[path] += 1
        return outer

    def leave(self, outer: Calls) -> None:
        self.calls, self.module = outer, outer[-1][0] if outer else ""

    def grad_switched(self, enabled: bool) -> None:
        frame: FrameType | None = sys._getframe(1)
        manager = None
        while frame and frame.f_code.co_filename.startswith((_OURS, _GRAD_MODE)):
            manager = frame if frame.f_code.co_filename == _GRAD_MODE else manager
            frame = frame.f_back
        key = id(manager.f_locals.get("self")) if manager else 0
        if manager and manager.f_code.co_name in ("__exit__", "__call__") and key in self._restores:
            self._grad = self._restores.pop(key)
            return
        if manager and manager.f_code.co_name == "__init__":
            self._restores.pop(key, None)
        self._restores.setdefault(key, self._grad)
        if not (frame and frame.f_code.co_filename == _CHECKPOINT):
            self._grad = "" if enabled else NO_GRAD
        elif not self._grad:  # Checkpointing turns gradients off only to get them later.
            self._grad = "checkpoint"

    def modes(self) -> Modes:
        modes: Modes = (NO_GRAD,) if self._grad == NO_GRAD else ()
        if not self._grad and not self._inference and not private.forward_ad_enabled():
            if torch.is_inference_mode_enabled():
                modes = (NO_GRAD,)
            elif not _handed_on_by_torch():
                modes = (CUSTOM_GRAD,)
        if private.any_autocast_enabled() and torch.is_autocast_enabled(self.device):
            return (Autocast(str(torch.get_autocast_dtype(self.device))[6:]), *modes)
        return modes


class CallGrouper:
    """Makes a call of each unbroken run of nodes in one module."""

    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        self._open: Calls = ()
        self._count = 0
        self._backward = False

    def calls(self, node: Node) -> Calls:
        backward = BACKWARD in node.modes
        paths = [path for path in lineage(node.module) if path in self._modules]
        pairs = zip(self._open if backward == self._backward else (), paths)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0][0] == pair[1], pairs))
        self._count += 1
        self._open = (*self._open[:kept], *((path, self._count) for path in paths[kept:]))
        self._backward = backward
        return self._open
