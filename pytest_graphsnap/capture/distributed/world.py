"""The process group: whether there is one, and a fake one."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ...errors import CaptureError, SettingsError
from ..pytorch import private


def active() -> bool:
    return dist.is_available() and dist.is_initialized()


def real_rank() -> int | None:
    """Return this process's rank, if it is one of several real ones."""
    several = active() and dist.get_world_size() > 1 and dist.get_backend() != "fake"
    return dist.get_rank() if several else None


@contextmanager
def fake_world(world_size: int, rank: int = 0) -> Iterator[None]:
    if type(world_size) is not int or type(rank) is not int or not 0 <= rank < world_size:
        raise SettingsError(
            f"fake_world({world_size!r}, rank={rank!r}) needs whole numbers, with the rank from 0 "
            "to world_size - 1."
        )
    if active():
        raise CaptureError(
            "fake_world() needs to be the only process group, and one is initialised already. "
            "Leave the other fake_world(), or call torch.distributed.destroy_process_group()."
        )
    hook = sys.excepthook  # init_process_group replaces it, and never puts it back.
    dist.init_process_group("fake", store=private.fake_store(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        sys.excepthook = hook
        if active():
            dist.destroy_process_group()
