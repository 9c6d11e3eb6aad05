"""Notes in the table of state what tensors are made of, and which of them share memory."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch
from torch import nn

from ...graph.model import Shared
from ...graph.paths import natural
from ..pytorch import private
from .checkpoint import note_load_hooks, note_parts
from .holdings import Holdings


def note_storage(holdings: Holdings) -> None:
    note_load_hooks(holdings)
    state = holdings.state
    groups: dict[int, list[tuple[torch.Tensor, list[str]]]] = defaultdict(list)
    for tensor, paths in holdings.held.values():
        if type(tensor) in private.PLAIN_TENSORS:
            if not tensor.is_nested and (storage := private.storage_id(tensor)):
                groups[storage].append((tensor, paths))
        elif isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor):
            for path in paths:
                if state[path].kind != "const" and not state[path].unsaved:
                    note_parts(state, path, tensor)
    for group in groups.values():
        if len(group) > 1:
            _note_overlaps(holdings, group)


def _note_overlaps(holdings: Holdings, group: list[tuple[torch.Tensor, list[str]]]) -> None:
    """Mark each tensor of one storage that overlaps an earlier one, and drop its digest."""
    state = holdings.state
    named = [
        (min(paths, key=lambda path: (state[path].kind == "const", natural(path))), tensor, paths)
        for tensor, paths in group
        if tensor.numel()
    ]
    named.sort(key=lambda each: (state[each[0]].kind == "const", natural(each[0])))
    owners: list[tuple[str, range]] = []
    for name, tensor, paths in named:
        span = _span(tensor)
        overlapping = ((p, s) for p, s in owners if s.start < span.stop and span.start < s.stop)
        if owner := next(overlapping, None):
            shared = Shared(owner[0], span.start - owner[1].start, tensor.stride())
            for path in paths:
                state[path] = replace(state[path], shares=shared, digest=None)
        elif state[name].kind != "const":
            owners.append((name, span))


def _span(tensor: torch.Tensor) -> range:
    """Return the bytes of its storage from a tensor's first element to its last."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())
