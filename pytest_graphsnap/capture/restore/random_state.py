"""Saves, restores and seeds the global random generators."""

from __future__ import annotations

import random
import sys

import torch


class RandomState:
    """The global generators of torch, `random` and NumPy, as they are now."""

    def __init__(self) -> None:
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        numpy = sys.modules.get("numpy")
        self._numpy = state = numpy and numpy.random.get_state()
        if isinstance(state, tuple):  # NumPy takes a list back fifty times as fast as its array.
            self._numpy = (state[0], state[1].tolist(), *state[2:])

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        if self._cuda is not None:
            torch.cuda.set_rng_state_all(self._cuda)
        if self._numpy is not None:
            sys.modules["numpy"].random.set_state(self._numpy)


def initial_seed() -> int:
    return torch.initial_seed()


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
