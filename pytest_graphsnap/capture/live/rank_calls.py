"""Tells of each collective before it runs, since ranks that do not match may never come back."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch

from ..model import walk
from ..pytorch import private
from ..pytorch.patch_table import Target, patched

#: In these, every rank gives tensors of the same size.
_SAME_SIZES = ("allreduce", "broadcast", "reduce", "allgather")


def before_collectives(callback: Callable[[str, str], None]) -> AbstractContextManager[None]:
    """Call back with the group's name, and with what all its ranks must agree on."""

    def wrap(real: Any) -> Any:
        def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            name = real.__name__.strip("_")
            with private.no_torch_function():
                tensors = walk.leaves(args) if name in _SAME_SIZES else []
                sizes = "".join(f" of {t.numel()} x {t.dtype}" for t in tensors[-1:])
            with suppress(KeyError):  # A group that was built by hand has no list of ranks.
                ranks = torch.distributed.get_process_group_ranks(group)
                callback(f"{group.group_name} {ranks}", name + sizes)
            return real(group, *args, **kwargs)

        return collective

    return patched({Target.COLLECTIVES: wrap})
