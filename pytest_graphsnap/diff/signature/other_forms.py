"""Describes an edit to anything but a node, without its sizes and module paths."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import fields, is_dataclass

from ...graph.paths import last_part, without_indices
from .. import differences as d
from .. import measure_differences as m
from .forms import module_name, type_change, unordered


def form_of(one: d.Difference) -> Hashable:
    """Return the form of a signature. A difference that holds no size or path needs no case."""
    match one:
        case d.TensorChanged():
            return last_part(one.path), tensor_change(one)
        case d.TensorCameOrWent(path=path, entry=entry, added=added):
            rank = entry.type and (entry.type.dtype, len(entry.type.shape))
            return added, last_part(path), entry.kind, rank, entry.frozen, bool(entry.tied)
        case d.ModuleRenamed(before=before, module=after):
            return module_name(before), module_name(after)
        case d.Renumbered(layers=layers):
            return unordered(int(last_part(new)) - int(last_part(old)) for old, new in layers)
        case d.InputChanged(before=a, after=b):
            return a and a.args, b and b.args, a and b and type_change(a.type, b.type)
        case d.OutputRetyped(path=path, before=was, after=now):
            return path, type_change(was, now)
        case d.InputWritten(input=node, added=added):
            return node.args, added
        case d.SampleDiverged():
            return _divergence(one)
        case m.StartChanged():
            return _initialisation(one)
        case m.UsageChanged(figure=figure, before=old, after=new):
            # The factor by which it grew or shrank, to half a power of two.
            return figure, new > old, old and new and round(2 * math.log2(new / old))
        case m.BreakCameOrWent(place=place, added=added):
            return place.code, place.reason, added
        case m.GraphCountChanged():
            return tuple(one.kinds)
    return _fields(one)


def tensor_change(one: d.TensorChanged) -> Hashable:
    """Return what has happened to a tensor, whichever tensor it is."""
    a, b = one.before, one.after
    match one.trait:
        case d.Trait.NAME:
            detail: Hashable = last_part(one.old_path)
        case d.Trait.SHAPE | d.Trait.DTYPE | d.Trait.PLACEMENT:
            detail = type_change(a.type, b.type, one.trait)
        case d.Trait.SAVED_AS:
            detail = type_change(a.saved_as or a.type, b.saved_as or b.type)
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


def _divergence(one: d.SampleDiverged) -> Hashable:
    """Return what a fingerprint is of, by which power of ten it moved, and whether NaN is new."""
    a, b = one.before.digest, one.after.digest
    sketched = one.before.type == one.after.type and a.form == b.form == "sketch"
    share = a.relative_distance(b) if sketched else 0.0
    magnitude = math.floor(math.log10(share)) if 0 < share < math.inf else None
    return one.after.role, magnitude, b.nonfinite > a.nonfinite


def _initialisation(one: m.StartChanged) -> Hashable:
    """Return how a parameter's initial values changed, to one digit."""
    a, b = one.before, one.after
    spread = a.typical_std and b.typical_std and f"{b.typical_std / a.typical_std:.0e}"
    means = tuple(f"{s.mean[0]:.0e}" for s in (a, b) if abs(s.mean[0]) > s.typical_std)
    return last_part(one.path), one.trait, a.form, b.form, spread, means


def _fields(value: object) -> Hashable:
    """Return all that a difference holds but its module, and of parameters only the last names."""
    if not is_dataclass(value):
        return ascii(value)
    held = {f.name: getattr(value, f.name) for f in fields(value) if f.compare}
    parameters = held.pop("parameters", ())
    rest = (_fields(item) for name, item in held.items() if name not in ("kinds", "module"))
    names = isinstance(value, d.Difference) and unordered(map(last_part, parameters))
    return type(value).__name__, *rest, names
