"""Words for fingerprints that differ."""

from __future__ import annotations

import math

from ...diff.compare import Comparison
from ...diff.differences import SampleDiverged
from ...diff.judge import Judged
from ...graph.snapshot import Sample
from ...verify.answer import Reason, Unknown
from .finding import Finding, Order, remarks
from .words import count


def numerics_findings(diverged: list[Judged], comparison: Comparison) -> list[Finding]:
    """Return a finding that names the first fingerprint to differ, and counts the rest."""
    found = [one.difference for one in diverged if isinstance(one.difference, SampleDiverged)]
    if not found:
        return []
    first, graph = (
        next((one for one in found if not _reordered(one)), found[0]),
        comparison.new.graph,
    )
    texts = [f"{_name(first.after)} is the first to diverge{_amount(first.before, first.after)}"]
    if comparison.outputs == Unknown(Reason.REGROUPED):
        texts = ["the weights are laid out in another way, so fingerprints cannot say where"]
    elif _reordered(first):
        texts = [f"{_name(first.after)} seems to have the same values in another order"]
    elif earlier := found.index(first):
        texts.append(
            f"before it {count(earlier, 'tensor')} had the same root mean square, as if reordered"
        )
    odd = (one.after for one in found if one.after.digest.nonfinite > one.before.digest.nonfinite)
    if sample := next(odd, None):
        elements = count(sample.digest.nonfinite, "element")
        texts.append(f"the first NaN or infinity is in {_name(sample)} ({elements})")
    if len(found) > 1:
        texts.append(f"{len(found):,} of {first.among:,} fingerprints differ")
    source = next((node.source for node in graph.nodes if node.module == first.module), None)
    told, counted = tuple(diverged[:1]), tuple(diverged[1:])
    return [Finding(told, first.module, remarks(texts), Order.MEASURES, source, counted=counted)]


def _reordered(one: SampleDiverged) -> bool:
    """Return whether the projections are far apart, and yet the root mean square is the same."""
    a, b = one.before.digest, one.after.digest
    sketches = a.form == b.form == "sketch" and one.before.type.numel == one.after.type.numel
    return (
        sketches and math.isclose(a.scale, b.scale, rel_tol=2e-5) and a.relative_distance(b) > 0.1
    )


def _name(sample: Sample) -> str:
    if sample.role == "gradient":
        return f"the gradient of {sample.path}"
    return f"the output{sample.label} of {sample.path or 'the model'}"


def _amount(a: Sample, b: Sample) -> str:
    if a.type != b.type:
        return f": {a.type.text(long=True)} -> {b.type.text(long=True)}"
    if a.digest.form != b.digest.form:
        return f": its fingerprint was {a.digest.form} and is now {b.digest.form}"
    if b.digest.form != "sketch":
        return ": its bytes differ"
    share = a.digest.relative_distance(b.digest)
    sizes = f"root mean square {a.digest.scale:.6g} -> {b.digest.scale:.6g}"
    return f", by {share:.1e} of its size ({sizes})"
