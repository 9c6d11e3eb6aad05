"""Compares the fingerprints of module outputs and gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..graph.digest import NUMERICS_RTOL, tolerance
from ..graph.paths import parent_of
from ..graph.snapshot import Numerics, Recording, Sample
from .policy import Policy
from .result import Finding, Line, count
from .state import same_values


def _pairs(
    old: Numerics, new: Numerics, moved: Callable[[str], str]
) -> list[tuple[Sample | None, Sample]]:
    stored = {(s.role, moved(s.path), s.part): s for s in old.samples}
    return [(stored.get((s.role, s.path, s.part)), s) for s in new.samples]


def _judge(numerics: Numerics) -> Callable[[Sample, Sample], bool]:
    # A gradient that is zero in theory is pure rounding noise, so the largest sets a floor.
    largest = max((s.digest.scale for s in numerics.samples if s.role == "gradient"), default=0.0)

    def close(a: Sample, b: Sample) -> bool:
        default = tolerance(NUMERICS_RTOL, b.type.dtype)
        floor = 0.03 * default * largest if b.role == "gradient" else 0.0
        rtol = default if numerics.rtol is None else numerics.rtol
        atol = floor if numerics.atol is None else numerics.atol
        return a.type == b.type and a.digest.close(b.digest, rtol, atol)

    return close


def _name(sample: Sample) -> str:
    if sample.role == "gradient":
        return f"the gradient of {sample.path}"
    return f"the output{sample.part} of {sample.path or 'the model'}"


def _module(sample: Sample) -> str:
    return parent_of(sample.path) if sample.role == "gradient" else sample.path


def numerics_findings(
    old: Recording, new: Recording, moved: Callable[[str], str], policy: Policy
) -> list[Finding]:
    if not (old.numerics and new.numerics):
        now = "stored, and no longer checked" if old.numerics else "checked, and not stored yet"
        line = (" ", f"numerics are {now}")
        return [Finding("numerics", "", (line,), line, 2)] * (old.numerics != new.numerics)
    found = []
    limits = [(n.rtol, n.atol) for n in (old.numerics, new.numerics)]
    if limits[0] != limits[1]:
        line = (" ", "the numerics tolerances (rtol, atol): {} -> {}".format(*limits))
        found.append(Finding("inert", "", (line,), line, 2))
    close = _judge(new.numerics)
    pairs = [p for p in _pairs(old.numerics, new.numerics, moved) if not policy.ignores(p[1].path)]
    diverged = [(a, b) for a, b in pairs if a and not close(a, b)]
    if not diverged:
        return found
    a, b = diverged[0]
    lines: list[Line] = [(" ", f"{_name(b)} is the first to diverge{_amount(a, b)}")]
    odd = (s for was, s in pairs if s.digest.nonfinite > (was.digest.nonfinite if was else 0))
    if first := next(odd, None):
        lines.append(
            (
                " ",
                f"the first NaN or infinity is in {_name(first)} "
                f"({count(first.digest.nonfinite, 'element')})",
            )
        )
    if len(diverged) > 1:
        lines.append((" ", f"{len(diverged):,} of {len(pairs):,} fingerprints differ"))
    source = next((node.source for node in new.forward.nodes if node.module == _module(b)), None)
    return [*found, Finding("numerics", _module(b), tuple(lines), "numerics", 2, source)]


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


def settled(old: Recording, new: Recording) -> Recording:
    """Return `new` with the old numbers wherever they still hold, so that an update leaves them."""
    state = dict(new.state)
    for path, entry in new.state.items():
        was = old.state.get(path)
        if (
            was
            and was.digest
            and (was.kind, was.type) == (entry.kind, entry.type)
            and same_values(was, entry)
        ):
            state[path] = replace(entry, digest=was.digest)
    numerics = new.numerics
    if old.numerics and numerics:
        close = _judge(numerics)
        kept = (a if a and close(a, b) else b for a, b in _pairs(old.numerics, numerics, str))
        numerics = replace(numerics, samples=tuple(kept))
    return replace(new, numerics=numerics).with_state(state)
