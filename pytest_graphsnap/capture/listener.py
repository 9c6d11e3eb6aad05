"""What a session tells those who subscribe to it."""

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
    """Override what you want to hear of. What a listener does with tensors is not recorded."""

    def observing(self) -> AbstractContextManager[object]:
        """Return what is to be in force while the model runs."""
        return contextlib.nullcontext()

    # Module calls of the forward pass.

    def follows(self, path: str, caller: str) -> bool:
        """Whether to be told of this call's beginning and end."""
        return False

    def methods(self) -> Iterable[tuple[nn.Module, str]]:
        """Return methods, such as `encode`, that count as a call of their module where followed."""
        return ()

    def entered(self, call: ModuleCall) -> None: ...

    def left(self, call: ModuleCall, output: Any) -> None: ...

    def returned(self, output: Any) -> None:
        """Hear of the whole call's output."""

    def read_on_host(self) -> None:
        """Hear that Python is given a tensor's values, for which it would wait on a GPU."""

    # What is about to change.

    def before_write(self, tensor: torch.Tensor, data: bool) -> None:
        """Without `data`, only its shape, strides or flags will change."""

    def met_tensor(self, tensor: torch.Tensor) -> None:
        """Hear of a tensor that is neither the model's, an input, nor a recorded result."""

    def met_modules(self, modules: Sequence[nn.Module]) -> None:
        """Hear of the modules of a model that the run has come across."""

    def met_generator(self, value: torch.Generator) -> None: ...

    def hooked(self, handle: RemovableHandle) -> None:
        """Hear of a hook that the model put on a leaf."""

    # The backward pass.

    def differentiating(self) -> AbstractContextManager[object]:
        """Return what is to be in force while the loss and its backward pass run."""
        return contextlib.nullcontext()

    def before_backward(self) -> None:
        """Hear that the model is about to run a pass of its own, which no joint graph will hold."""

    def before_training(self, value: Any) -> None:
        """Hear of an optimizer, a scheduler or a scaler that is about to change."""

    def reached_leaf(self, leaf: torch.Tensor) -> None:
        """Hear of a tensor that is about to get a gradient."""

    def gradient(self, name: str, value: torch.Tensor) -> None: ...

    # The end.

    def recorded(self, recording: Recording) -> None:
        """Hear of the result. A warm-up, a probe and a run that raises have none."""
