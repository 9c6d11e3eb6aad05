"""Saves, restores and seeds the global random generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


class RandomState:
    """The global generators of torch, its accelerator, `random` and NumPy, as they are now."""

    def __init__(self) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._accelerator = _accelerator()
        self._devices = _device_states(self._accelerator)
        numpy = sys.modules.get("numpy")
        self._numpy = state = numpy and numpy.random.get_state()
        if isinstance(state, tuple):  # NumPy takes a list back fifty times as fast as its array.
            self._numpy = (state[0], state[1].tolist(), *state[2:])

    def restore(self) -> None:
        random.setstate(self._python)
        seeded = torch.initial_seed()
        torch.set_rng_state(self._torch)
        if self._devices:
            for device, state in enumerate(self._devices):
                self._accelerator.set_rng_state(state, device)
        elif self._accelerator and (seeded != torch.initial_seed() or _in_use(self._accelerator)):
            # It had no state yet. `torch.manual_seed` would have started it from the CPU's seed.
            _seed_devices(self._accelerator, torch.initial_seed())
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)


def python_states() -> list[Any]:
    """Return the states of `random` and, once it is imported, of NumPy, as values to compare."""
    states: list[Any] = [random.getstate()]
    if numpy := sys.modules.get("numpy.random"):
        state = numpy.get_state(legacy=False)["state"].values()
        states.append([part.tobytes() if hasattr(part, "tobytes") else part for part in state])
    return states


def initial_seed() -> int:
    return torch.initial_seed()


def seed_everything(seed: int) -> None:
    """Seed the generators that `RandomState` restores, and no others."""
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if accelerator := _accelerator():
        _seed_devices(accelerator, seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _accelerator() -> Any:
    """Return `torch.cuda`, `torch.mps` or the like, if torch was built for one."""
    device = torch.accelerator.current_accelerator()
    module: Any = device and torch.get_device_module(device)
    usable = hasattr(module, "is_initialized") or (module and module.is_available())
    return module if usable and hasattr(module, "get_rng_state") else None


def _in_use(accelerator: Any) -> bool:
    """Reading the state of CUDA would start it, after which the process could not fork."""
    return not hasattr(accelerator, "is_initialized") or accelerator.is_initialized()


def _device_states(accelerator: Any) -> list[torch.Tensor]:
    if not (accelerator and _in_use(accelerator)):
        return []
    return [accelerator.get_rng_state(device) for device in range(accelerator.device_count())]


def _seed_devices(accelerator: Any, seed: int) -> None:
    getattr(accelerator, "manual_seed_all", accelerator.manual_seed)(seed)
