"""Compares the tables of parameters, buffers and constants."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..graph.digest import Digest, same_constant
from ..graph.model import Entry, Graph
from ..graph.paths import (
    common_parent,
    fold,
    is_index,
    last_part,
    lineage,
    natural,
    parent_of,
    relative,
    within,
)
from .modules import GONE, ModuleMap
from .result import Finding, Line, count

_NOUNS = {
    "param": "parameter",
    "buffer": "persistent buffer",
    "const": "non-persistent tensor",
    "extra": "checkpoint entry",
}


def describe(entry: Entry) -> str:
    shape = f" {entry.type.text(long=True)}" if entry.type else ""
    return _NOUNS[entry.kind] + shape + (f", tied to {entry.tied}" if entry.tied else "")


def checkpoints_load(old: Graph, new: Graph) -> bool:
    """Whether `load_state_dict` accepts the old checkpoint: the same keys, with the same shapes."""

    def keys(graph: Graph, unsaved_too: bool = False) -> dict[str, object]:
        rows = ((path, e) for path, e in graph.state.items() if e.kind != "const")
        return {path: e.type and e.type.shape for path, e in rows if unsaved_too or not e.unsaved}

    return keys(old) in (keys(new), keys(new, unsaved_too=True))


def same_values(a: Entry, b: Entry) -> bool:
    """Unknown values, as on the meta device, agree with any."""
    return not (a.digest and b.digest and a.type) or same_constant(a.digest, b.digest, a.type.dtype)


@dataclass(frozen=True)
class _Edit:
    path: str
    kind: str
    #: What happened, in words that hold for each tensor that it happened to.
    verb: str
    detail: str = ""
    breaks: bool = False


class StateMap:
    """Pairs the old tensors with the new, and gives both of a pair one key."""

    def __init__(self, old: Graph, new: Graph, modules: ModuleMap) -> None:
        self._old, self._new, self._modules = old.state, new.state, modules
        self.to_new = {p: moved for p in self._old if (moved := modules(p)) in self._new}
        self._renamed: dict[str, str] = {}
        for likeness in (_in_same_module, self._wrapped, _of_same_name, _of_same_values):
            self._pair_leftovers(likeness)
        self.to_new |= self._renamed
        self.to_old = {after: before for before, after in self.to_new.items()}
        # Names that are tied on both sides stand for one tensor, whichever of them is read.
        groups: dict[tuple[str, str], str] = {}
        self._keys: dict[str, str] = {}
        for before, after in sorted(self.to_new.items()):
            tensors = (self._old[before].tied or before, self._new[after].tied or after)
            self._keys[after] = groups.setdefault(tensors, after)

    def _pair_leftovers(self, likeness: Callable[[str, Entry], object]) -> None:
        paired = self.to_new | self._renamed
        taken = set(paired.values())
        sides: dict[tuple[object, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for path, entry in self._old.items():
            if path not in paired:
                sides[likeness(self._modules(path), entry), entry.kind, entry.type][0].append(path)
        for path, entry in self._new.items():
            if path not in taken:
                sides[likeness(path, entry), entry.kind, entry.type][1].append(path)
        for key, (before, after) in sides.items():
            if key[0] is not None and len(before) == len(after) == 1:
                self._renamed[before[0]] = after[0]

    def _wrapped(self, path: str, entry: Entry) -> object:
        """`proj.weight` is `proj.base_layer.weight` once `proj` wraps what it used to be."""
        kept = [above for above in lineage(parent_of(path)) if above in self._modules.taken]
        return (kept[-1], last_part(path)) if kept else None

    def old_key(self, path: str) -> str:
        if path not in self._old:  # A generator, or a module of a GraphModule.
            return self._modules(path)
        return self.new_key(self.to_new[path]) if path in self.to_new else GONE + path

    def new_key(self, path: str) -> str:
        return self._keys.get(path, path)

    def findings(self) -> list[Finding]:
        found = [*self._renamed_modules(), *self._came_and_went()]
        edits = [
            edit for before, after in self.to_new.items() for edit in self._edits(before, after)
        ]
        return found + _gathered(edits, list(self._new))

    def _came_and_went(self) -> Iterator[Finding]:
        """A constant is left out here: it comes or goes with the operation that reads it."""
        for sign, state, paired in (("-", self._old, self.to_new), ("+", self._new, self.to_old)):
            for path in sorted(state.keys() - paired.keys(), key=natural):
                if state[path].kind != "const":
                    line = (sign, f"{last_part(path)}: {describe(state[path])}")
                    key = (sign, last_part(path))
                    yield Finding("state", parent_of(path), (line,), key, breaks_checkpoints=True)

    def _renamed_modules(self) -> Iterator[Finding]:
        modules = self._modules
        shifted: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        for old, new in modules.renames():
            numbered = is_index(last_part(old)) and is_index(last_part(new))
            if numbered and modules(parent_of(old)) == parent_of(new):
                shifted[parent_of(old), parent_of(new)].append((old, new))
            else:
                above = common_parent([parent_of(old), parent_of(new)])
                names = relative(old, above), relative(new, above)
                line = (" ", "renamed from {} to {}".format(*names))
                yield Finding("state", new, (line,), line, title="renamed", breaks_checkpoints=True)
        for (old_stack, new_stack), pairs in shifted.items():
            before, after = (", ".join(fold(sorted(side, key=natural))) for side in zip(*pairs))
            fresh = [p for p in modules.new.children[new_stack] if modules.added_root(p) == p]
            gone = [p for p in modules.old.children[old_stack] if modules.removed_root(p) == p]
            saved = any(old in modules.old.stateful for old, _ in pairs)
            line = (" ", f"renumbered: {before} is now {after}")
            home = [*fresh, *gone, new_stack][0]
            if saved or not (fresh or gone):
                kind = "state" if saved else "layout"
                key = ("renumbered", last_part(before), last_part(after))
                yield Finding(kind, home, (line,), key, 1.0, breaks_checkpoints=saved)

    def _edits(self, before: str, after: str) -> Iterator[_Edit]:
        a, b = self._old[before], self._new[after]
        saved = "const" not in (a.kind, b.kind)
        if before in self._renamed:
            stayed = self._modules(parent_of(before)) == parent_of(after)
            was = before.split(".")[-1 if stayed else -2 :]
            old_name = ".".join(was) if stayed or within(after, parent_of(before)) else before
            yield _Edit(
                after, "state" if saved else "layout", f"renamed from {old_name}", "", saved
            )
        if a.kind != b.kind:
            verb = f"was a {_NOUNS[a.kind]}, is now a {_NOUNS[b.kind]}"
            yield _Edit(after, "state", verb, "", not saved)
        elif a.frozen != b.frozen:
            verb = (
                "frozen (requires_grad=False)"
                if b.frozen
                else "no longer frozen (requires_grad=True)"
            )
            yield _Edit(after, "state", verb)
        if a.unsaved != b.unsaved:
            verb = f"{'no longer' if b.unsaved else 'now'} saved by state_dict()"
            yield _Edit(after, "state", verb, "", saved)
        if a.tied != b.tied or a.tied != self.to_new.get(a.tied, a.tied):
            yield from self._tying(before, after)
        if a.type and b.type and a.type != b.type:
            if a.type.shape != b.type.shape:
                sizes = f"{list(a.type.shape)} -> {list(b.type.shape)}"
                yield _Edit(after, "shape", "shape", sizes, saved)
            if a.type.dtype != b.type.dtype:
                yield _Edit(after, "dtype", f"dtype {a.type.dtype} -> {b.type.dtype}")
            if a.type.layout != b.type.layout:
                layouts = (t.layout or "not sharded" for t in (a.type, b.type))
                yield _Edit(after, "sharding", "placement {} -> {}".format(*layouts))
        elif a.digest and b.digest and not same_values(a, b):
            yield _Edit(after, "compute", "values changed", _values_text(a.digest, b.digest))

    def _tying(self, before: str, after: str) -> Iterator[_Edit]:
        was, now = self._old[before].tied, self._new[after].tied
        # With a focus, a tensor can be tied to one that the table does not have.
        outside = bool(was) and was not in self._old, bool(now) and now not in self._new
        if outside[0] != outside[1]:
            verb = "no longer tied" if outside[0] else "now tied (shared)"
            yield _Edit(after, "state", verb, f"to {was if outside[0] else now}")
        if was and was in self.to_new and self.old_key(was) != self.new_key(after):
            yield _Edit(after, "state", "no longer tied", f"to {was}")
        if now and now in self.to_old and self.new_key(now) != self.new_key(after):
            yield _Edit(after, "state", "now tied (shared)", f"to {now}")

    def unreached(self) -> list[Finding]:
        """Return the parameters that the backward pass has stopped, or started, reaching."""
        edits = [
            _Edit(
                after,
                "gradient",
                "gets no gradient any more" if b.unreached else "now gets a gradient",
            )
            for before, after in self.to_new.items()
            if (b := self._new[after]).unreached != (a := self._old[before]).unreached
            and a.frozen == b.frozen
            and a.kind == b.kind
        ]
        return _gathered(edits, [path for path, e in self._new.items() if e.kind == "param"])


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


def _values_text(a: Digest, b: Digest) -> str:
    if a.form == b.form == "values" and len(a.numbers) == len(b.numbers):
        differing = [at for at, (x, y) in enumerate(zip(a.numbers, b.numbers)) if x != y]
        shown = ", ".join(f"[{at}] {a.numbers[at]} -> {b.numbers[at]}" for at in differing[:3])
        return f"in {len(differing)} of {len(a.numbers)} elements: {shown}"
    if a.form == b.form == "sketch" and a.checksum == b.checksum and not (a.logs and b.logs):
        return f"by about {a.relative_distance(b):.1e} of their size"
    return "(compared by fingerprint)"


def _gathered(edits: list[_Edit], paths: list[str]) -> list[Finding]:
    """Make one finding of an edit that happened to every tensor under a module."""
    by_verb: dict[str, list[_Edit]] = defaultdict(list)
    for edit in sorted(edits, key=lambda edit: natural(edit.path)):
        by_verb[edit.verb].append(edit)
    totals = Counter(above for path in paths if edits for above in ("", *lineage(parent_of(path))))
    found: list[Finding] = []
    for verb, same in by_verb.items():
        hits = Counter(above for edit in same for above in ("", *lineage(parent_of(edit.path))))
        groups: dict[str | None, list[_Edit]] = defaultdict(list)
        for edit in same:
            whole = (p for p in ("", *lineage(parent_of(edit.path))) if hits[p] == totals[p] > 3)
            groups[None if verb in ("shape", "values changed") else next(whole, None)].append(edit)
        for root, group in groups.items():
            found += map(_finding, group) if root is None else [_summary(group)]
    return found


def _finding(edit: _Edit) -> Finding:
    line: Line = (" ", f"{last_part(edit.path)}: {edit.verb} {edit.detail}".strip())
    breaks = edit.breaks
    return Finding(edit.kind, parent_of(edit.path), (line,), line, breaks_checkpoints=breaks)


def _summary(group: list[_Edit]) -> Finding:
    first, home = group[0], common_parent(parent_of(edit.path) for edit in group)
    example = f"{relative(first.path, home)} {first.detail}".strip()
    line = (" ", f"all {count(len(group), 'tensor')}: {first.verb}, such as {example}")
    each = tuple(map(_finding, group))
    return replace(each[0], module=home, lines=(line,), key=line, follows=each, title="")
