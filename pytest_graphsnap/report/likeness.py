"""What a difference has in common with the same edit in another model.

Sizes and module names are left out, and every other number that was edited stays in. Where it is
in doubt whether two edits are the same, they are not: one entry too many hides nothing.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Iterable
from dataclasses import fields, is_dataclass, replace

from ..diff import differences as d
from ..diff import measure_differences as m
from ..diff.detect.node_diff import counted_tags
from ..diff.step_differences import StepDifference
from ..graph.model import Entry
from ..graph.paths import last_part, without_indices
from ..graph.types import Type, tensors_in
from ..graph.values import Ref, State
from .forms import Forms, edit_of, resizing


def digest(likeness: Hashable) -> str:
    """Return a short text that is the same in every process."""
    return hashlib.blake2b(ascii(likeness).encode(), digest_size=12).hexdigest()


def unordered(likenesses: Iterable[Hashable]) -> Hashable:
    return tuple(sorted(set(map(ascii, likenesses))))


class Likenesses:
    def __init__(self) -> None:
        self._forms = Forms(digest)

    def __call__(self, one: d.Difference, placed: bool = True) -> Hashable:
        """With `placed`, an operation that came or went is told apart by its neighbours too."""
        if isinstance(one, d.NodeDifference):
            return type(one).__name__, self._of_node(one, placed)
        return type(one).__name__, _of_other(one)

    def sizes(self, one: d.Difference) -> str:
        """Return the call that a difference brings, if its likeness leaves sizes out of that."""
        if isinstance(one, d.Added | d.Replaced) and one.new is not None:
            return self._forms.with_sizes(one.matching.new, one.new)
        return ""

    def spot(self, one: d.NodeDifference) -> Hashable:
        """Tell like edits in one model apart by the submodules whose results they work on."""
        side, index = (
            (one.matching.old, one.old) if one.new is None else (one.matching.new, one.new)
        )
        assert index is not None
        return self._forms.inner(side, index)

    def _of_node(self, one: d.NodeDifference, placed: bool) -> Hashable:
        forms, (old, new) = self._forms, one.matching.sides
        if one.old is None or one.new is None:
            side, index = (old, one.old) if one.new is None else (new, one.new)
            assert index is not None
            place = forms.place(one.matching, side, index) if placed else None
            return side is new, forms.wired(one.matching, side)[index], place
        a, b = old.nodes[one.old], new.nodes[one.new]
        match one:
            case d.ArgumentChanged(arguments=keys):
                return b.op, edit_of(a, b, keys), self.spot(one), forms.turn(old, one.old)
            case d.Replaced():
                calls = forms.call(old, one.old), forms.call(new, one.new)
                return *calls, self.spot(one), forms.turn(old, one.old)
            case d.Rewired(operands=operands):
                return b.op, *(forms.rewiring(one, was, now) for was, now in operands)
            case d.Retyped():
                return b.op, _retyping(a.type, b.type)
            case d.ModeChanged(lost=lost, gained=gained):
                return b.op, lost, gained
            case d.EffectsChanged():
                return b.op, counted_tags(a), counted_tags(b)
            case d.Reordered(write=write, now_before=first):
                return b.op, write is not None and new.nodes[write].op, first
            case d.OutputChanged(path=path, before=before, after=after):
                sides = ((old, before, one.old), (new, after, one.new))
                return path, *(
                    forms.told(side, slot, index) if isinstance(slot, Ref | State) else slot
                    for side, slot, index in sides
                )
            case d.OutcomeChanged():
                return b.op, a.args[1:], b.args[1:]
        return b.op


def _of_other(one: d.Difference) -> Hashable:
    match one:
        case d.TensorChanged():
            return last_part(one.path), of_trait(one)
        case d.TensorCameOrWent(path=path, entry=entry, added=added):
            return added, last_part(path), _of_entry(entry)
        case d.ModuleRenamed(before=before, module=after):
            return last_part(without_indices(before)), last_part(without_indices(after))
        case d.Renumbered(layers=layers):
            return unordered(int(last_part(new)) - int(last_part(old)) for old, new in layers)
        case d.InputChanged(before=a, after=b) if a and b:
            return b.args, _retyping(a.type, b.type)
        case d.InputChanged(before=a, after=b):
            return a and a.args, b and b.args
        case d.OutputRetyped(path=path, before=was, after=now):
            return path, _retyping(was, now)
        case d.InputWritten(input=node, added=added):
            return node.args, added
        case d.InertPartChanged(part=part, added=added):
            return replace(part, module=""), added
        case d.SampleDiverged():
            return _divergence(one)
        case m.StartChanged():
            return _restart(one)
        case m.UsageChanged(figure=figure, before=old, after=new):
            return figure, new > old, old and new and round(2 * math.log2(new / old))
        case m.BreakCameOrWent(place=place, added=added):
            return place.code, place.reason, added
        case m.GraphCountChanged(before=old, after=new):
            return new > old
    return _fields(one)


def _fields(value: object) -> Hashable:
    """All that a difference holds, but for where it is. Of parameters, what they are."""
    if not is_dataclass(value):
        return ascii(value)
    of_step = isinstance(value, StepDifference)
    return tuple(
        unordered(map(last_part, held)) if field.name == "parameters" else _fields(held)
        for field in fields(value)
        if field.compare and field.name not in ("kinds", "module")
        for held in [getattr(value, field.name)]
        if of_step or field.name != "parameters"
    )


def of_trait(one: d.TensorChanged) -> Hashable:
    """What has happened to a tensor, whichever it is."""
    a, b = one.before, one.after
    match one.trait:
        case d.Trait.NAME:
            detail: Hashable = last_part(one.old_path)
        case d.Trait.SHAPE | d.Trait.DTYPE | d.Trait.PLACEMENT:
            detail = _retyping(a.type, b.type, one.trait)
        case d.Trait.SAVED_AS:
            detail = _retyping(a.saved_as or a.type, b.saved_as or b.type)
        case d.Trait.VALUES:
            detail = a.digest, b.digest
        case d.Trait.TIED:
            detail = tuple(without_indices(b.tied).split(".")[-2:])
        case d.Trait.SHARING:
            detail = a.shares, b.shares
        case _:
            sides = [(e.kind, e.frozen, e.unsaved, e.unreached, last_part(e.tied)) for e in (a, b)]
            detail = tuple((x, y) for x, y in zip(*sides) if x != y)
    return one.trait, detail


def _of_entry(entry: Entry) -> Hashable:
    rank = entry.type and (entry.type.dtype, len(entry.type.shape))
    return entry.kind, rank, entry.frozen, bool(entry.tied)


def _retyping(was: Type, now: Type, only: d.Trait | None = None) -> Hashable:
    before, after = tensors_in(was), tensors_in(now)
    if len(before) != len(after) or not before:
        return len(before), len(after), None if before or after else (was, now)
    return unordered(
        (
            only in (None, d.Trait.DTYPE) and a.dtype != b.dtype and (a.dtype, b.dtype),
            only in (None, d.Trait.SHAPE) and resizing(a.shape, b.shape),
            only in (None, d.Trait.PLACEMENT) and a.layout != b.layout and (a.layout, b.layout),
        )
        for a, b in zip(before, after)
    )


def _divergence(one: d.SampleDiverged) -> Hashable:
    a, b = one.before.digest, one.after.digest
    sketched = one.before.type == one.after.type and a.form == b.form == "sketch"
    share = a.relative_distance(b) if sketched else 0.0
    size = math.floor(math.log10(share)) if 0 < share < math.inf else None
    return one.after.role, size, b.nonfinite > a.nonfinite


def _restart(one: m.StartChanged) -> Hashable:
    """The figures are those of samples, so only their first digit counts."""
    a, b = one.before, one.after
    spread = a.typical_std and b.typical_std and f"{b.typical_std / a.typical_std:.0e}"
    means = tuple(f"{s.mean[0]:.0e}" for s in (a, b) if abs(s.mean[0]) > s.typical_std)
    return last_part(one.path), one.trait, a.form, b.form, spread, means
