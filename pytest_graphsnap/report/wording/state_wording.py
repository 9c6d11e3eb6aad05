"""Words for what differs between two tables of state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from ...diff.differences import ModuleRenamed, Renumbered, TensorCameOrWent, TensorChanged, Trait
from ...diff.group_by import group_by
from ...diff.judge import Judged
from ...diff.match.module_map import ModuleMap
from ...diff.signature.other_forms import tensor_change
from ...graph.digest import Digest
from ...graph.model import Entry, Graph, Shared
from ...graph.paths import (
    common_parent,
    fold,
    last_part,
    lineage,
    natural,
    parent_of,
    relative,
    within,
)
from ...graph.types import TensorType
from .finding import Finding, Order, remark, remarks
from .words import count

#: An edit to every tensor of a module is told as one from this many tensors on.
_FEWEST_SUMMED = 4
_MOST_ELEMENTS = 3
_LEARNED = "if this buffer is learned or loaded, make it a frozen parameter named `weight`"
_NOUNS = {
    "param": "parameter",
    "buffer": "persistent buffer",
    "const": "non-persistent tensor",
    "extra": "checkpoint entry",
    "part": "part of a checkpoint entry",
}


_Edit = tuple[Judged, TensorChanged]


def state_findings(judged: list[Judged], new: Graph, modules: ModuleMap) -> Iterator[Finding]:
    edits: list[_Edit] = []
    for one in judged:
        match one.difference:
            case TensorChanged() as edit:
                edits.append((one, edit))
            case TensorCameOrWent(path=path, entry=entry, added=added, module=module):
                line = ("+" if added else "-", f"{last_part(path)}: {_described(entry)}")
                yield Finding((one,), module, (line,))
            case ModuleRenamed(before=before, module=after):
                above = common_parent([parent_of(before), parent_of(after)])
                names = relative(before, above), relative(after, above)
                yield remark(one, "renamed from {} to {}".format(*names), title="renamed")
            case Renumbered(layers=layers):
                was, now = (", ".join(fold(sorted(side, key=natural))) for side in zip(*layers))
                yield remark(one, f"renumbered: {was} is now {now}", Order.OUTPUT)
    if not edits:
        return
    # Only a parameter can get a gradient.
    reach = edits[0][1].trait is Trait.REACHED
    totals = tensors_below(p for p, e in new.state.items() if e.kind == "param" or not reach)
    edits.sort(key=lambda pair: natural(pair[1].path))
    for same in group_by(edits, lambda e: (_words(e[1], modules)[0], e[0].failed)).values():
        yield from _summed(same, totals, modules)


def _described(entry: Entry) -> str:
    shape = f" {entry.type.text(long=True)}" if entry.type else ""
    return _NOUNS[entry.kind] + shape + (f", tied to {entry.tied}" if entry.tied else "")


def tensors_below(paths: Iterable[str]) -> Counter[str]:
    """Return how many of these tensors are in each module or below it."""
    return Counter(above for path in paths for above in ("", *lineage(parent_of(path))))


def _summed(same: list[_Edit], totals: Counter[str], modules: ModuleMap) -> Iterator[Finding]:
    """Make one finding of an edit that happened to every tensor under a module."""
    hits = tensors_below(edit.path for _, edit in same)

    def whole_module(pair: _Edit) -> str | None:
        if pair[1].trait in (Trait.SHAPE, Trait.VALUES):
            return None
        above = ("", *lineage(pair[1].module))
        return next((p for p in above if hits[p] == totals[p] >= _FEWEST_SUMMED), None)

    for root, group in group_by(same, whole_module).items():
        if root is None:
            yield from (_alone(one, edit, modules) for one, edit in group)
            continue
        first, home = group[0][1], common_parent(edit.module for _, edit in group)
        verb, detail = _words(first, modules)
        example = f"{relative(first.path, home)} {detail}".strip()
        lines = remarks([f"all {count(len(group), 'tensor')}: {verb}, such as {example}"])
        yield Finding(tuple(one for one, _ in group), home, lines, theme=tensor_change(first))


def _alone(one: Judged, edit: TensorChanged, modules: ModuleMap) -> Finding:
    name, said = last_part(edit.path), " ".join(_words(edit, modules)).strip()
    if edit.trait is Trait.VALUES and edit.after.kind == "buffer":
        texts = [f"persistent buffer `{name}`: {said}", _LEARNED]
    else:
        texts = [f"{name}: {said}"]
    return Finding((one,), edit.module, remarks(texts))


def _words(edit: TensorChanged, modules: ModuleMap) -> tuple[str, str]:
    """Return what happened, in words that hold for each such tensor, and a detail."""
    a, b = edit.before, edit.after
    match edit.trait:
        case Trait.NAME:
            stayed = modules(parent_of(edit.old_path)) == edit.module
            short = ".".join(edit.old_path.split(".")[-1 if stayed else -2 :])
            near = stayed or within(edit.path, parent_of(edit.old_path))
            return f"renamed from {short if near else edit.old_path}", ""
        case Trait.KIND:
            return f"was a {_NOUNS[a.kind]}, is now a {_NOUNS[b.kind]}", ""
        case Trait.FROZEN:
            return f"{'' if b.frozen else 'no longer '}frozen (requires_grad={not b.frozen})", ""
        case Trait.SAVED:
            return f"{'no longer' if b.unsaved else 'now'} saved by state_dict()", ""
        case Trait.UNTIED:
            return "no longer tied", f"to {a.tied}"
        case Trait.TIED:
            return "now tied (shared)", f"to {b.tied}"
        case Trait.SHARING:
            return _sharing(a.shares, b.shares)
        case Trait.REACHED:
            return "gets no gradient any more" if b.unreached else "now gets a gradient", ""
    return _contents(edit.trait, a, b)


def _contents(trait: Trait, a: Entry, b: Entry) -> tuple[str, str]:
    match trait, a.type, b.type:
        case Trait.SAVED_AS, _, _:
            saved = (e.saved_as or e.type for e in (a, b))
            texts = (t.text(long=True) if t else "no tensor" for t in saved)
            return "saved with another type", "({} -> {})".format(*texts)
        case Trait.SHAPE, TensorType() as was, TensorType() as now:
            return "shape", f"{list(was.shape)} -> {list(now.shape)}"
        case Trait.DTYPE, TensorType() as was, TensorType() as now:
            return f"dtype {was.dtype} -> {now.dtype}", ""
        case Trait.PLACEMENT, TensorType() as was, TensorType() as now:
            return "placement {} -> {}".format(*(t.layout or "not sharded" for t in (was, now))), ""
    if a.digest and b.digest:
        return "values changed", _values_text(a.digest, b.digest)
    return "its values are no longer compared", "(it is on the meta device)"


def _sharing(was: Shared | None, now: Shared | None) -> tuple[str, str]:
    if was and now:
        places = (f"{s.path} at byte {s.offset}, strides {list(s.strides)}" for s in (was, now))
        return "is another view", "({} -> {})".format(*places)
    if now:
        return "now shares memory", f"with {now.path}"
    return "no longer shares memory", f"with {was and was.path}"


def _values_text(a: Digest, b: Digest) -> str:
    if a.form == b.form == "values" and len(a.numbers) == len(b.numbers):
        differing = [at for at, (x, y) in enumerate(zip(a.numbers, b.numbers)) if x != y]
        shown = ", ".join(
            f"[{at}] {a.numbers[at]} -> {b.numbers[at]}" for at in differing[:_MOST_ELEMENTS]
        )
        return f"in {len(differing)} of {len(a.numbers)} elements: {shown}"
    if a.form == b.form == "filled":
        return f"in every element: {a.numbers[0]} -> {b.numbers[0]}"
    if "drawn" in (a.form, b.form):
        return f"(they {'no longer' if b.form == 'drawn' else 'now'} look like a computed table)"
    if a.form == b.form == "sketch" and a.checksum == b.checksum and not (a.logs and b.logs):
        return f"by about {a.relative_distance(b):.1e} of their size"
    return "(compared by fingerprint)"
