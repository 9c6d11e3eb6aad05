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
        self._numpy = _numpy_state() if "numpy" in sys.modules else None

    def drew_in_python(self) -> bool:
        """Return whether the generator of `random` or of NumPy has advanced since."""
        if random.getstate() != self._python:
            return True
        return self._numpy is not None and _numpy_state() != self._numpy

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


def _numpy_state() -> dict[str, Any]:
    """Return NumPy's state with lists for its arrays, which it takes back fifty times as fast."""
    state: dict[str, Any] = sys.modules["numpy"].random.get_state(legacy=False)
    parts = state["state"].items()
    state["state"] = {key: p.tolist() if hasattr(p, "tolist") else p for key, p in parts}
    return state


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
    """Whether it has started. Reading CUDA's state would start it, and rule out a later fork."""
    return not hasattr(accelerator, "is_initialized") or accelerator.is_initialized()


def _device_states(accelerator: Any) -> list[torch.Tensor]:
    if not (accelerator and _in_use(accelerator)):
        return []
    return [accelerator.get_rng_state(device) for device in range(accelerator.device_count())]


def _seed_devices(accelerator: Any, seed: int) -> None:
    getattr(accelerator, "manual_seed_all", accelerator.manual_seed)(seed)
