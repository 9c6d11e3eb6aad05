"""Compares the tables of parameters, buffers and constants."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...graph.digest import NUMERICS_RTOL
from ...graph.model import Entry, Graph
from ...graph.paths import is_index, last_part, lineage, natural, parent_of, with_parents
from ..differences import (
    Difference,
    ModuleRenamed,
    Renumbered,
    TensorCameOrWent,
    TensorChanged,
    Trait,
)
from ..match.module_map import ModuleMap
from ..match.tensor_map import TensorMap, same_values

_STATE = frozenset({"state"})
_FLOAT16_UNDERFLOW = 6e-8
#: What differs about a tensor, the kind of that, and whether checkpoints stop loading.
_Found = tuple[Trait, str, bool]


def checkpoints_load(old: Graph, new: Graph) -> bool | None:
    """Return whether `load_state_dict` accepts the old checkpoint: the same keys and shapes.

    None if they differ only in modules that have a load hook, which may map them.
    """

    def keys(graph: Graph, unsaved_too: bool = False) -> dict[str, object]:
        rows = ((path, e) for path, e in graph.state.items() if e.kind != "const")
        return {path: _saved_shape(e) for path, e in rows if unsaved_too or not e.unsaved}

    before, after = keys(old), keys(new)
    if before in (after, keys(new, unsaved_too=True)):
        return True
    differing = {path for path, _ in before.items() ^ after.items()}
    return None if _under_load_hooks(differing, new) else False


def _under_load_hooks(paths: Iterable[str], new: Graph) -> bool:
    """Return whether a hook covers the nearest module of the new graph around each path."""
    saved = [(parent_of(path), entry.load_hook) for path, entry in new.state.items() if entry.saved]
    modules = with_parents(module for module, _ in saved)
    bare = with_parents(module for module, is_hooked in saved if not is_hooked)
    if not (saved and all(is_hooked for _, is_hooked in saved)):
        bare.add("")
    nearest = (max(modules.intersection(lineage(path)), key=len, default="") for path in paths)
    return bare.isdisjoint(nearest)


def _saved_shape(entry: Entry) -> object:
    saved = entry.saved_as or entry.type
    return saved and saved.shape


def differences(tensors: TensorMap, modules: ModuleMap) -> Iterator[Difference]:
    yield from _renamed_modules(modules, tensors)
    yield from _came_and_went(tensors)
    for before, after in tensors.to_new.items():
        a, b = tensors.old[before], tensors.new[after]
        found = (*_roles(tensors, before, after), *_ties(tensors, a, b, after), *_contents(a, b))
        for trait, kind, breaks in found:
            yield _changed(tensors, before, after, trait, kind, breaks)


def reach_differences(tensors: TensorMap) -> Iterator[TensorChanged]:
    """Yield the parameters that the backward pass has stopped, or started, reaching."""
    for before, after in tensors.to_new.items():
        a, b = tensors.old[before], tensors.new[after]
        if a.unreached != b.unreached and (a.frozen, a.kind) == (b.frozen, b.kind):
            yield _changed(tensors, before, after, Trait.REACHED, "gradient", False)


def _changed(
    tensors: TensorMap, before: str, after: str, trait: Trait, kind: str, breaks: bool
) -> TensorChanged:
    return TensorChanged(
        kinds=frozenset({kind}), module=parent_of(after), breaks_checkpoints=breaks, trait=trait,
        path=after, old_path=before, before=tensors.old[before], after=tensors.new[after],
    )  # fmt: skip


def _came_and_went(tensors: TensorMap) -> Iterator[TensorCameOrWent]:
    """Yield the tensors that one side lacks. A constant is told with the node that reads it."""
    for state, paired in ((tensors.old, tensors.to_new), (tensors.new, tensors.to_old)):
        for path in sorted(state.keys() - paired.keys(), key=natural):
            if state[path].kind != "const":
                yield TensorCameOrWent(
                    kinds=_STATE, module=parent_of(path), path=path, entry=state[path],
                    breaks_checkpoints=state[path].saved, added=paired is tensors.to_old,
                )  # fmt: skip


def _renamed_modules(modules: ModuleMap, tensors: TensorMap) -> Iterator[Difference]:
    in_checkpoint = with_parents(parent_of(p) for p, entry in tensors.old.items() if entry.saved)
    shifted: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for old, new in modules.renames():
        numbered = is_index(last_part(old)) and is_index(last_part(new))
        if numbered and modules(parent_of(old)) == parent_of(new):
            shifted[parent_of(old), parent_of(new)].append((old, new))
        else:
            breaks = old in in_checkpoint
            yield ModuleRenamed(kinds=_STATE, module=new, breaks_checkpoints=breaks, before=old)
    for pairs in shifted.values():
        yield from _renumbered(modules, pairs, any(old in in_checkpoint for old, _ in pairs))


def _renumbered(
    modules: ModuleMap, pairs: list[tuple[str, str]], breaks: bool
) -> Iterator[Renumbered]:
    """Layers without state that only make way for an added or a removed one are no difference."""
    old_stack, new_stack = map(parent_of, pairs[0])
    fresh = [p for p in modules.new.children[new_stack] if modules.added_root(p) == p]
    gone = [p for p in modules.old.children[old_stack] if modules.removed_root(p) == p]
    has_state = any(old in modules.old.stateful for old, _ in pairs)
    if has_state or not (fresh or gone):
        kinds, home = _STATE if has_state else frozenset({"layout"}), [*fresh, *gone, new_stack][0]
        yield Renumbered(kinds=kinds, module=home, breaks_checkpoints=breaks, layers=tuple(pairs))


def _are_weights(a: Entry, b: Entry) -> bool:
    return "const" not in (a.kind, b.kind)


def _roles(tensors: TensorMap, before: str, after: str) -> Iterator[_Found]:
    """Compare a tensor's name, and its part in training and in the checkpoint."""
    a, b = tensors.old[before], tensors.new[after]
    saved = _are_weights(a, b) and (a.saved or b.saved)
    if before in tensors.renamed:
        yield Trait.NAME, "state" if _are_weights(a, b) else "layout", saved
    if a.kind != b.kind:
        yield Trait.KIND, "state", a.saved != b.saved
    elif a.frozen != b.frozen:
        yield Trait.FROZEN, "state", False
    if a.unsaved != b.unsaved:
        yield Trait.SAVED, "state", saved
    if a.saved_as != b.saved_as and (a.saved_as or a.type) != (b.saved_as or b.type):
        yield Trait.SAVED_AS, "state", _saved_shape(a) != _saved_shape(b)
    if (a.type is None) != (b.type is None) and a.kind == b.kind in ("extra", "part"):
        yield Trait.SAVED_AS, "state", True


def _ties(tensors: TensorMap, a: Entry, b: Entry, path: str) -> Iterator[_Found]:
    """Compare which other tensors the one at `path` is tied to, or shares memory with."""
    was = a.shares and replace(a.shares, path=tensors.old_key(a.shares.path))
    now = b.shares and replace(b.shares, path=tensors.new_key(b.shares.path))
    if was != now:
        yield Trait.SHARING, "state" if _are_weights(a, b) else "compute", False
    if a.tied == b.tied == tensors.to_new.get(a.tied, a.tied):
        return
    # With a focus, a tensor can be tied to one that the table does not have.
    was_outside = bool(a.tied) and a.tied not in tensors.old
    is_outside = bool(b.tied) and b.tied not in tensors.new
    if was_outside != is_outside:
        yield Trait.UNTIED if was_outside else Trait.TIED, "state", False
    if a.tied in tensors.to_new and tensors.old_key(a.tied) != tensors.new_key(path):
        yield Trait.UNTIED, "state", False
    if b.tied in tensors.to_old and tensors.new_key(b.tied) != tensors.new_key(path):
        yield Trait.TIED, "state", False


def _contents(a: Entry, b: Entry) -> Iterator[_Found]:
    """Compare a tensor's type, and its values if they are stored."""
    if a.type and b.type and a.type != b.type:
        if a.type.shape != b.type.shape:
            yield Trait.SHAPE, "shape", _are_weights(a, b) and (a.saved or b.saved)
        if a.type.dtype != b.type.dtype:
            yield Trait.DTYPE, "dtype", False
        if a.type.layout != b.type.layout:
            yield Trait.PLACEMENT, "sharding", False
    if (a.type == b.type and not same_values(a, b)) or _is_more_than_a_cast(a, b):
        yield Trait.VALUES, "compute", False
    elif a.digest and b.unknown:
        yield Trait.KNOWN, "compute", False


def _is_more_than_a_cast(a: Entry, b: Entry) -> bool:
    """Whether a float table has another dtype, and values that rounding does not account for.

    Digests of two forms cannot be compared, and count as a cast.
    """
    if not (a.type and b.type and a.digest and b.digest) or a.type.dtype == b.type.dtype:
        return False
    rtols = [NUMERICS_RTOL.get(side.dtype, 0.0) for side in (a.type, b.type)]
    alike = a.type.shape == b.type.shape and a.digest.form == b.digest.form != "exact"
    # The `logs` of a digest leave no room for a cast.
    was = replace(a.digest, logs=())
    return alike and all(rtols) and not was.close(b.digest, max(rtols), _FLOAT16_UNDERFLOW)
