"""Works out which tensor of the old graph is which in the new one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from ...graph.digest import same_constant
from ...graph.model import Entry, Graph
from ...graph.paths import last_part, lineage, parent_of
from .module_map import GONE, ModuleMap


def same_values(a: Entry, b: Entry) -> bool:
    """Return whether two tensors hold the same. Unknown values, as on meta, agree with any."""
    return not (a.digest and b.digest and a.type) or same_constant(a.digest, b.digest, a.type.dtype)


class TensorMap:
    """Pairs the old tensors with the new, and gives both of a pair one key."""

    def __init__(self, old: Graph, new: Graph, modules: ModuleMap) -> None:
        self.old, self.new, self._modules = old.state, new.state, modules
        self.to_new = {p: moved for p in self.old if (moved := modules(p)) in self.new}
        self.renamed: dict[str, str] = {}
        for likeness in (_in_same_module, self._wrapped, _of_same_name, _of_same_values):
            if len(self.to_new) < len(self.old):
                self._pair_leftovers(likeness)
        self.to_new |= self.renamed
        self.to_old = {after: before for before, after in self.to_new.items()}
        # Names that are tied on both sides stand for one tensor, whichever of them is read.
        groups: dict[tuple[str, str], str] = {}
        self._keys: dict[str, str] = {}
        ties = any(entry.tied for state in (self.old, self.new) for entry in state.values())
        for before, after in sorted(self.to_new.items()) if ties else ():
            tensors = (self.old[before].tied or before, self.new[after].tied or after)
            self._keys[after] = groups.setdefault(tensors, after)

    def _pair_leftovers(self, likeness: Callable[[str, Entry], object]) -> None:
        paired = self.to_new | self.renamed
        taken = set(paired.values())
        sides: dict[tuple[object, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for path, entry in self.old.items():
            if path not in paired:
                sides[likeness(self._modules(path), entry), entry.kind, entry.type][0].append(path)
        for path, entry in self.new.items():
            if path not in taken:
                sides[likeness(path, entry), entry.kind, entry.type][1].append(path)
        for key, (before, after) in sides.items():
            if key[0] is not None and len(before) == len(after) == 1:
                self.renamed[before[0]] = after[0]

    def _wrapped(self, path: str, entry: Entry) -> object:
        """Return a key that `proj.weight` shares with `proj.base_layer.weight`."""
        kept = [above for above in lineage(parent_of(path)) if above in self._modules.taken]
        return (kept[-1], last_part(path)) if kept else None

    def old_key(self, path: str) -> str:
        """Return the key that an old tensor shares with its new partner; a unique one if none."""
        if path not in self.old:  # A generator, or a module of a GraphModule.
            return self._modules(path)
        return self.new_key(self.to_new[path]) if path in self.to_new else GONE + path

    def new_key(self, path: str) -> str:
        return self._keys.get(path, path)


def _in_same_module(path: str, entry: Entry) -> object:
    return parent_of(path)


def _of_same_name(path: str, entry: Entry) -> object:
    return (
        last_part(path)
        if entry.kind == "const" or last_part(path) not in ("weight", "bias")
        else None
    )


def _of_same_values(path: str, entry: Entry) -> object:
    return entry.digest
