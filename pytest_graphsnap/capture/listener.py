"""The callbacks through which a session reports on a run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..graph.snapshot import Recording


@dataclass(frozen=True, slots=True)
class ModuleCall:
    path: str
    #: The module, or the method of it that was called.
    callee: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Listener:
    """Override the callbacks that you need. What a listener does with tensors is not recorded."""

    def observing(self) -> AbstractContextManager[object]:
        """Return a context manager that is entered while the model runs."""
        return contextlib.nullcontext()

    # Module calls of the forward pass.

    def follows(self, path: str, caller: str) -> bool:
        """Whether to get `entered` and `left` for a call of the module `path` from `caller`."""
        return False

    def methods(self) -> Iterable[tuple[nn.Module, str]]:
        """Return methods, such as `encode`, whose calls count as calls of their module."""
        return ()

    def entered(self, call: ModuleCall) -> None: ...

    def left(self, call: ModuleCall, output: Any) -> None: ...

    def returned(self, output: Any) -> None:
        """Called with the output of the whole call."""

    def read_on_host(self) -> None:
        """Called when Python reads a tensor's values, which on a GPU would synchronise."""

    # What is about to change.

    def before_write(self, tensor: torch.Tensor, data: bool) -> None:
        """Called before a write. If `data` is false, only shape, strides or flags change."""

    def met_tensor(self, tensor: torch.Tensor) -> None:
        """Called with a tensor that is neither the model's, an input, nor a recorded result."""

    def met_modules(self, modules: Sequence[nn.Module]) -> None:
        """Called with the modules of another model that the run turns out to use."""

    def met_generator(self, value: torch.Generator) -> None: ...

    def hooked(self, handle: RemovableHandle) -> None:
        """Called with the handle of a hook that the model put on a leaf tensor."""

    # The backward pass.

    def differentiating(self) -> AbstractContextManager[object]:
        """Return a context manager that is entered while the loss and its backward pass run."""
        return contextlib.nullcontext()

    def before_backward(self) -> None:
        """Called before the model runs its own backward pass, if no joint graph records it."""

    def before_training(self, value: Any) -> None:
        """Called with an optimizer, a scheduler or a scaler that is about to change."""

    def reached_leaf(self, leaf: torch.Tensor) -> None:
        """Called with a leaf tensor that is about to get a gradient."""

    def gradient(self, name: str, value: torch.Tensor) -> None: ...

    # The end.

    def recorded(self, recording: Recording) -> None:
        """Called with the finished recording. A warm-up, a probe and a failed run have none."""
