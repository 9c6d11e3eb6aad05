"""Notes in the table of state what a checkpoint holds, where that is not just the tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...errors import CaptureError
from ...graph.model import Entry
from ...graph.paths import join, lineage, parent_of
from ..pytorch import private
from ..pytorch.tensor_types import tensor_type
from . import walk
from .holdings import Holdings, is_wrapper, unwrap

#: A function from the model to the state that is shipped.
Shipped = Callable[[Any], Any]


def may_differ(holdings: Holdings) -> bool:
    """Whether `state_dict()` may hold more or less than the tensors. It is slow, and runs hooks."""
    if any(entry.type is None for entry in holdings.state.values()):
        return False  # A lazy module has not run.
    return bool(holdings.wrappers) or any(map(private.edits_state_dict, holdings.all_modules()))


def note(holdings: Holdings, model: Any, shipped: Shipped | None) -> bool:
    """Note what the checkpoint holds. Return whether hooks compute any weight in it anew.

    `shipped` is given the one module behind the callable, or else the callable itself.
    """
    if shipped is None:
        saved = {
            join(name, key): value
            for name, root in holdings.roots.items()
            for key, value in _state_dict(root).items()
        }
        _note_saved(holdings, saved, wrapped=bool(holdings.wrappers))
        held = (value for value, _ in holdings.held.values() if isinstance(value, torch.Tensor))
        floats = (v for v in saved.values() if type(v) is torch.Tensor and v.is_floating_point())
        weights = {private.storage_id(tensor) for tensor in floats if tensor.dim()}
        return bool(weights.difference(map(private.storage_id, held)))
    roots = list(holdings.roots.values())
    given = shipped(holdings.roots.get("", roots[0] if len(roots) == 1 else model))
    if not isinstance(given, Mapping):
        raise CaptureError(
            f"the function in `checkpoint=` returned a {type(given).__name__}. It must return a "
            "mapping from keys to tensors, as `state_dict()` does."
        )
    _note_saved(holdings, {str(key): value for key, value in given.items()}, wrapped=False)
    return False


def _state_dict(root: nn.Module) -> dict[str, Any]:
    """Return `state_dict()`, without the prefix of a wrapper such as DDP around the whole model."""
    saved = {str(key): value for key, value in root.state_dict(keep_vars=True).items()}
    while is_wrapper(type(root)):
        name, root = next(root.named_children())
        if all(key.startswith(name + ".") for key in saved):
            saved = {key.removeprefix(name + "."): value for key, value in saved.items()}
    return saved


def _note_saved(holdings: Holdings, saved: dict[str, Any], wrapped: bool) -> None:
    """Mark the rows that `saved` lacks or has with another type, and add rows for its extras."""
    state = holdings.state
    for path, entry in state.items():
        if entry.kind != "const" and path not in saved:
            state[path] = replace(entry, unsaved=True, wrapped=wrapped)
    for path, value in saved.items():
        described = tensor_type(value) if isinstance(value, torch.Tensor) else None
        known = state.get(path)
        if known is None or known.kind == "const":
            above = (p for p in reversed(list(lineage(parent_of(path)))) if p in holdings.roots)
            origin = holdings.origin_of(unwrap(holdings.roots.get(next(above, ""))))
            state[path] = Entry("extra", described, origin=origin, wrapped=wrapped)
        elif described and described != known.type:
            state[path] = replace(known, saved_as=described)
        note_parts(state, path, value)


def note_load_hooks(holdings: Holdings) -> None:
    """Mark the saved tensors of each module that may map a checkpoint's keys as it loads."""
    modules = holdings.modules.values()
    hooked = {p for module, paths in modules if private.maps_loaded_keys(module) for p in paths}
    for path, entry in holdings.state.items() if hooked else ():
        if entry.saved and not hooked.isdisjoint(("", *lineage(parent_of(path)))):
            holdings.state[path] = replace(entry, load_hook=True)


def note_parts(state: dict[str, Entry], path: str, value: Any) -> None:
    """Add a row for each piece of a packed weight, or of extra state."""
    for inner, part in _parts(path, value, walk.MAX_DEPTH):
        described = tensor_type(part) if isinstance(part, torch.Tensor) else None
        state.setdefault(inner, Entry("part", described))


def _parts(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    parts: Mapping[Any, Any] = {}
    if isinstance(value, torch.Tensor):
        parts = private.packed_parts(value)
    elif isinstance(value, Mapping):
        parts = value
    elif isinstance(value, list | tuple):
        parts = {at: item for at, item in enumerate(value) if type(item) not in walk.ATOMS}
    for name, part in parts.items() if depth else ():
        yield f"{path}.{name}", part
        yield from _parts(f"{path}.{name}", part, depth - 1)
