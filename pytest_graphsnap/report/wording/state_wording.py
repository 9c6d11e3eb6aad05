"""Words for what differs between two tables of state."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...diff.differences import ModuleRenamed, Renumbered, TensorCameOrWent, TensorChanged, Trait
from ...diff.judge import Judged
from ...diff.match.module_map import ModuleMap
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
from ..likeness import of_trait
from .finding import Finding, remark
from .words import count

_NOUNS = {
    "param": "parameter",
    "buffer": "persistent buffer",
    "const": "non-persistent tensor",
    "extra": "checkpoint entry",
    "part": "part of a checkpoint entry",
}


def state_findings(judged: list[Judged], new: Graph, modules: ModuleMap) -> Iterator[Finding]:
    by_verb: dict[tuple[str, bool], list[tuple[Judged, TensorChanged]]] = defaultdict(list)
    for one in judged:
        match one.difference:
            case TensorChanged() as edit:
                by_verb[_words(edit, modules)[0], one.failed].append((one, edit))
            case TensorCameOrWent(path=path, entry=entry, added=added, module=module):
                line = ("+" if added else "-", f"{last_part(path)}: {_described(entry)}")
                yield Finding((one,), module, (line,), (added, last_part(path)))
            case ModuleRenamed(before=before, module=after):
                above = common_parent([parent_of(before), parent_of(after)])
                names = relative(before, above), relative(after, above)
                yield remark(one, "renamed from {} to {}".format(*names), title="renamed")
            case Renumbered(layers=layers):
                was, now = (", ".join(fold(sorted(side, key=natural))) for side in zip(*layers))
                found = remark(one, f"renumbered: {was} is now {now}", 1.0)
                yield replace(found, key=("renumbered", last_part(was), last_part(now)))
    totals: dict[bool, Counter[str]] = {}
    for same in by_verb.values():
        same.sort(key=lambda pair: natural(pair[1].path))
        trained = same[0][1].trait is Trait.REACHED
        if trained not in totals:
            totals[trained] = _below(
                p for p, e in new.state.items() if e.kind == "param" or not trained
            )
        yield from _gathered(same, totals[trained], modules)


def _described(entry: Entry) -> str:
    shape = f" {entry.type.text(long=True)}" if entry.type else ""
    return _NOUNS[entry.kind] + shape + (f", tied to {entry.tied}" if entry.tied else "")


def _below(paths: Iterable[str]) -> Counter[str]:
    return Counter(above for path in paths for above in ("", *lineage(parent_of(path))))


def _gathered(
    same: list[tuple[Judged, TensorChanged]], totals: Counter[str], modules: ModuleMap
) -> Iterator[Finding]:
    """Make one finding of an edit that happened to every tensor under a module."""
    hits = _below(edit.path for _, edit in same)
    groups: dict[str | None, list[tuple[Judged, TensorChanged]]] = defaultdict(list)
    for one, edit in same:
        whole = (p for p in ("", *lineage(edit.module)) if hits[p] == totals[p] > 3)
        alone = edit.trait in (Trait.SHAPE, Trait.VALUES)
        groups[None if alone else next(whole, None)].append((one, edit))
    for root, group in groups.items():
        for one, edit in group if root is None else ():
            yield remark(
                one, "{}: {} {}".format(last_part(edit.path), *_words(edit, modules)).strip()
            )
        if root is not None:
            first, home = group[0][1], common_parent(edit.module for _, edit in group)
            verb, detail = _words(first, modules)
            example = f"{relative(first.path, home)} {detail}".strip()
            line = (" ", f"all {count(len(group), 'tensor')}: {verb}, such as {example}")
            told, likeness = tuple(one for one, _ in group), ("all", of_trait(first))
            yield Finding(told, home, (line,), line, likeness=likeness)


def _words(edit: TensorChanged, modules: ModuleMap) -> tuple[str, str]:
    """Return what happened, in words that hold for each such tensor, and a detail."""
    a, b = edit.before, edit.after
    match edit.trait, a.type, b.type:
        case Trait.NAME, _, _:
            stayed = modules(parent_of(edit.old_path)) == edit.module
            short = ".".join(edit.old_path.split(".")[-1 if stayed else -2 :])
            near = stayed or within(edit.path, parent_of(edit.old_path))
            return f"renamed from {short if near else edit.old_path}", ""
        case Trait.KIND, _, _:
            return f"was a {_NOUNS[a.kind]}, is now a {_NOUNS[b.kind]}", ""
        case Trait.FROZEN, _, _:
            return f"{'' if b.frozen else 'no longer '}frozen (requires_grad={not b.frozen})", ""
        case Trait.SAVED, _, _:
            return f"{'no longer' if b.unsaved else 'now'} saved by state_dict()", ""
        case Trait.UNTIED, _, _:
            return "no longer tied", f"to {a.tied}"
        case Trait.TIED, _, _:
            return "now tied (shared)", f"to {b.tied}"
        case Trait.SHARING, _, _:
            return _sharing(a.shares, b.shares)
        case Trait.SAVED_AS, _, _:
            saved = (e.saved_as or e.type for e in (a, b))
            texts = (t.text(long=True) if t else "no tensor" for t in saved)
            return "saved with another type", "({} -> {})".format(*texts)
        case Trait.REACHED, _, _:
            return "gets no gradient any more" if b.unreached else "now gets a gradient", ""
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
        shown = ", ".join(f"[{at}] {a.numbers[at]} -> {b.numbers[at]}" for at in differing[:3])
        return f"in {len(differing)} of {len(a.numbers)} elements: {shown}"
    if a.form == b.form == "sketch" and a.checksum == b.checksum and not (a.logs and b.logs):
        return f"by about {a.relative_distance(b):.1e} of their size"
    return "(compared by fingerprint)"
