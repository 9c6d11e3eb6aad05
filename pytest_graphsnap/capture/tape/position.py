"""Where a run is: in which module call, and in which modes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...graph.modes import (
    CUSTOM_GRAD,
    KERNEL,
    NO_GRAD,
    OFF,
    OFF_ANYWHERE,
    Autocast,
    Modes,
    OtherAutocast,
)
from ...graph.node import Calls
from ..pytorch import mixed_precision, private
from ..pytorch.frames import grad_switch, handed_on_by_torch

_CHECKPOINT = "checkpoint"
#: The modes of a node, for each value of `Position._grad`.
_GRAD_MODES: dict[str, Modes] = {
    "": (),
    _CHECKPOINT: (),
    NO_GRAD: (NO_GRAD,),
    KERNEL: (KERNEL, NO_GRAD),
}


class Position:
    def __init__(self, device: str = "cpu") -> None:
        self.calls: Calls = ()
        self.module = ""
        #: The device type whose autocast state counts.
        self.device = device
        #: Whether the run has entered an autocast of which `enabled=` is unknown.
        self.met_unknown_autocast = False
        self.met_reentrant_checkpoint = False
        self._counts: dict[str, int] = {}
        # Grad mode as the model's own code sets it, so that a test may run under no_grad or not.
        self._grad = ""
        self._restores: dict[int, str] = {}
        self._inference = torch.is_inference_mode_enabled()

    def enter(self, path: str) -> Calls:
        outer = self.calls
        count = self._counts[path] = self._counts.get(path, -1) + 1
        self.calls, self.module = (*outer, (path, count)), path
        return outer

    def leave(self, outer: Calls) -> None:
        self.calls, self.module = outer, outer[-1][0] if outer else ""

    @contextmanager
    def in_kernel(self) -> Iterator[None]:
        """Mark the nodes that are added inside as those of a custom operator's kernel."""
        outer, self._grad = self._grad, KERNEL
        try:
            yield
        finally:
            self._grad = outer

    def grad_switched(self, enabled: bool) -> None:
        """Update the grad mode that nodes get, as the model's code calls `set_grad_enabled`."""
        if self._grad == KERNEL:
            return
        switch = grad_switch()
        if switch.undoing and switch.manager in self._restores:
            self._grad = self._restores.pop(switch.manager)
            return
        if switch.made:
            self._restores.pop(switch.manager, None)
        self._restores.setdefault(switch.manager, self._grad)
        if not switch.by_checkpointing:
            self._grad = "" if enabled else NO_GRAD
        elif not self._grad:  # Checkpointing turns gradients off only to get them later.
            self._grad, self.met_reentrant_checkpoint = _CHECKPOINT, True

    def modes(self) -> Modes:
        modes = _GRAD_MODES[self._grad]
        if not self._grad and not self._inference and not private.forward_ad_enabled():
            if torch.is_inference_mode_enabled():
                modes = (NO_GRAD,)
            elif not handed_on_by_torch():
                modes = (CUSTOM_GRAD,)
        if mixed_precision.entered.autocasts or private.any_autocast_enabled():
            return tuple(sorted((*self._autocasts(), *modes), key=str))
        return modes

    def _autocasts(self) -> Iterator[Autocast]:
        """Yield the autocast in force, and the innermost one for each other device."""
        if torch.is_autocast_enabled(self.device):
            yield Autocast(_name(torch.get_autocast_dtype(self.device)))
        innermost = {each.device: each for each in mixed_precision.entered.autocasts}
        for device, autocast in innermost.items():
            enabled = mixed_precision.is_enabled_as_written(autocast)
            if device != self.device:
                self.met_unknown_autocast |= mixed_precision.was_built_unheard(autocast)
                yield OtherAutocast(_name(autocast.fast_dtype) if enabled else OFF, device)
            elif _is_computed(autocast.device) and not enabled:
                yield OFF_ANYWHERE


def _is_computed(text: str) -> bool:
    """Return whether a name such as "cpu" is no literal of the code. Python interns those."""
    return sys.intern(text) is not text


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
