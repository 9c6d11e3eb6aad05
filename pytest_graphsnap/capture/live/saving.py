"""Tells of the files that torch writes from C++, where Python's audit hooks do not see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch

from ..pytorch.patch_table import Target, patched


@contextmanager
def before_saving(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call back with the file of each `torch.save`."""
    save = torch.save

    @wraps(save)
    def saving(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        callback(f)
        save(obj, f, *args, **kwargs)

    with patched({Target.SAVE: lambda _: saving}):
        yield
