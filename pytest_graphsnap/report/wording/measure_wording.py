"""Words for other initial values, another cost and other graph breaks."""

from __future__ import annotations

from ...diff import measure_differences as m
from ...diff.judge import Judged
from ...diff.measure_differences import Figure
from ...graph.paths import last_part
from ...graph.starts import Form, Start, Trait
from .finding import Finding, Order, remark, remarks

#: By ten times their kurtosis.
_DISTRIBUTIONS = {18: " (uniform)", 29: " (normal)", 30: " (normal)", 31: " (normal)"}
_FIGURES = {
    Figure.FLOPS: "FLOPs",
    Figure.PEAK: "peak bytes of activations",
    Figure.SYNCS: "syncs, where the host reads a tensor",
    Figure.DROPPED: "bytes of results that are dropped",
}


def measure_finding(one: Judged) -> Finding:
    match one.difference:
        case m.StartChanged(path=path, trait=trait, before=a, after=b):
            was, now = _start(a, trait), _start(b, trait)
            text = f"{last_part(path)} starts from other values: {was} -> {now}"
        case m.UsageChanged(figure=figure, before=before, after=after, whole=whole):
            text = f"{_FIGURES[figure]}: {_amounts(before, after)}"
            if whole and whole != (before, after):
                text += f"; in the whole model {_amounts(*whole)}"
        case m.GraphCountChanged(before=before, after=after):
            often = "more" if after > before else "less"
            text = f"graph breaks are met {often} often: {before:,} -> {after:,} graphs run"
        case m.BreakCameOrWent(place=place, added=added, module=module):
            texts = [f"{'a new' if added else 'one less'} graph break: {place.reason}"]
            if place.code:
                texts.append(f"at `{place.code}`")
            return Finding((one,), module, remarks(texts), Order.MEASURES, place.source)
    return remark(one, text, Order.MEASURES)


def _start(start: Start, trait: Trait) -> str:
    if start.form is Form.UNSET:
        return "not initialised, or not finite"
    if start.form is Form.UNKNOWN:
        return "an initialiser that cannot be followed without weights"
    mean, kurtosis, zeros = (sum(pair) / 2 for pair in (start.mean, start.kurtosis, start.zeros))
    if start.form is not Form.RANDOM:
        parts = [f"{mean:.6g}"]
    else:
        parts = [f"std {start.typical_std:.3g}"]
        if trait is Trait.MEAN or abs(mean) > start.typical_std:
            parts.append(f"mean {mean:.4g}")
        if trait is Trait.SHAPE:
            parts.append(f"kurtosis {kurtosis:.1f}{_DISTRIBUTIONS.get(round(kurtosis * 10), '')}")
    if trait is Trait.ZEROS:
        parts.append(f"{zeros * 100:.3g}% zeros")
    return ", ".join(parts)


def _amounts(before: int, after: int) -> str:
    return f"{before:,} -> {after:,}" + (f" ({after / before - 1:+.0%})" if before else "")
