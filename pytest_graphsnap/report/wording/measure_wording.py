"""Words for other initial values, another cost and other graph breaks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from ...diff.judge import Judged
from ...diff.measure_differences import (
    BreakCameOrWent,
    Figure,
    GraphCountChanged,
    StartChanged,
    UsageChanged,
)
from ...graph.paths import last_part
from ...graph.starts import Form, Start, Trait
from .finding import Finding, remark

_POSITION = 2
_FIGURES = {
    Figure.FLOPS: "FLOPs",
    Figure.PEAK: "peak bytes of activations",
    Figure.SYNCS: "syncs, where the host reads a tensor",
    Figure.DROPPED: "bytes of results that are dropped",
}


def measure_findings(judged: list[Judged]) -> Iterator[Finding]:
    #: Each layer's sample has figures of its own, so those of the first stand for its like.
    firsts: dict[Hashable, list[StartChanged]] = defaultdict(list)
    for one in judged:
        match one.difference:
            case StartChanged() as changed:
                like = firsts[last_part(changed.path), changed.trait]
                first = next((other for other in like[-8:] if _alike(other, changed)), None)
                like += [] if first else [changed]
                yield remark(one, _start_change(first or changed), _POSITION)
            case UsageChanged() as changed:
                yield remark(one, _usage_change(changed), _POSITION)
            case BreakCameOrWent(place=place, added=added):
                texts = [f"{'a new' if added else 'one less'} graph break: {place.reason}"]
                texts += [f"at `{place.code}`"] * bool(place.code)
                lines = tuple((" ", text) for text in texts)
                yield Finding((one,), one.difference.module, lines, lines, _POSITION, place.source)
            case GraphCountChanged(before=before, after=after):
                often = "more" if after > before else "less"
                text = f"graph breaks are met {often} often: {before:,} -> {after:,} graphs run"
                yield remark(one, text, _POSITION)


def _alike(a: StartChanged, b: StartChanged) -> bool:
    return all(
        x.form is y.form
        and abs(x.typical_std - y.typical_std) <= 0.2 * x.typical_std
        and abs(x.mean[0] - y.mean[0]) <= 0.5 * x.typical_std
        for x, y in ((a.before, b.before), (a.after, b.after))
    )


def _start_change(one: StartChanged) -> str:
    sides = (_start(start, one.trait) for start in (one.before, one.after))
    return "{} starts from other values: {} -> {}".format(last_part(one.path), *sides)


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
        parts += [f"mean {mean:.4g}"] * (trait is Trait.MEAN or abs(mean) > start.typical_std)
        law = {18: " (uniform)", 29: " (normal)", 30: " (normal)", 31: " (normal)"}
        shape = f"kurtosis {kurtosis:.1f}{law.get(round(kurtosis * 10), '')}"
        parts += [shape] * (trait is Trait.SHAPE)
    return ", ".join(parts + [f"{zeros * 100:.3g}% zeros"] * (trait is Trait.ZEROS))


def _amounts(before: int, after: int) -> str:
    return f"{before:,} -> {after:,}" + (f" ({after / before - 1:+.0%})" if before else "")


def _usage_change(one: UsageChanged) -> str:
    text = f"{_FIGURES[one.figure]}: {_amounts(one.before, one.after)}"
    if one.whole and one.whole != (one.before, one.after):
        text += f"; in the whole model {_amounts(*one.whole)}"
    return text
