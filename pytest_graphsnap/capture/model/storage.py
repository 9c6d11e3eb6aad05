"""Notes in the table of state what tensors are made of, and which of them share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.digest import DRAWN
from ...graph.model import Entry, Shared
from ...graph.paths import natural
from ..pytorch import private
from .checkpoint import note_load_hooks, note_parts
from .holdings import Holdings

#: A tensor or a generator, and its paths.
_Held = tuple[Any, list[str]]


def note_storage(holdings: Holdings) -> None:
    """Note load hooks, packed parts and shared memory. A view of weights or state has no digest."""
    note_load_hooks(holdings)
    state = holdings.state
    for tensor, paths in holdings.held.values():
        if type(tensor) in private.PLAIN_TENSORS:
            continue
        if isinstance(tensor, torch.Tensor) and not nn.parameter.is_lazy(tensor):
            for path in paths:
                if state[path].kind != "const" and not state[path].unsaved:
                    note_parts(state, path, tensor)
    for path, shared, covered in overlaps(state, holdings.held.values()):
        is_own_table = not covered and state[shared.path].digest not in (None, DRAWN)
        digest = state[path].digest if is_own_table else None
        state[path] = replace(state[path], shares=shared, digest=digest)


def overlaps(state: dict[str, Entry], held: Iterable[_Held]) -> Iterator[tuple[str, Shared, bool]]:
    """Yield each path whose tensor overlaps an earlier saved one, its owner.

    With it come where it lies, and whether the owner has all its elements: `t[:, 0]` has none of
    those of `t[:, 1]`.
    """
    groups: dict[int, list[_Held]] = defaultdict(list)
    for tensor, paths in held:
        plain = type(tensor) in private.PLAIN_TENSORS and not tensor.is_nested
        if plain and (storage := private.storage_id(tensor)):
            groups[storage].append((tensor, paths))
    for group in groups.values():
        if len(group) > 1:
            yield from _overlaps_in(state, group)


def _overlaps_in(state: dict[str, Entry], group: list[_Held]) -> Iterator[tuple[str, Shared, bool]]:
    def order(path: str) -> tuple[bool, Any]:
        return state[path].kind == "const", natural(path)

    named = [(min(paths, key=order), tensor, paths) for tensor, paths in group if tensor.numel()]
    owners: list[tuple[str, range, bool]] = []
    for name, tensor, paths in sorted(named, key=lambda each: order(each[0])):
        span = _span(tensor)
        for owner, around, dense in owners:
            if around.start < span.stop and span.start < around.stop:
                shared = Shared(owner, span.start - around.start, tensor.stride())
                covered = dense and around.start <= span.start and span.stop <= around.stop
                yield from ((path, shared, covered) for path in paths)
                break
        else:
            if state[name].kind != "const":
                owners.append((name, span, len(span) == tensor.nbytes))


def _span(tensor: torch.Tensor) -> range:
    """Return the bytes of its storage from a tensor's first element to its last."""
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())
