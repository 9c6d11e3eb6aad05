"""Turns one edit into a `Part` of a change: its lines, its effect, and a key to know it by."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable

from ..diff import differences as d
from ..diff.effects import effect_of
from ..diff.evidence import Evaluated
from ..diff.judge import Judged
from ..diff.measure_differences import UsageChanged
from ..diff.signature.forms import unordered
from ..diff.signature.signatures import Signatures
from ..graph.paths import last_part
from ..graph.syntax import fill, template
from ..verify.answer import Same
from .hunks import repeated
from .schema import Effect, Part, worst
from .wording import condition_wording, results_wording
from .wording.finding import ADDED, REMOVED, Finding
from .wording.words import shorten


def part_of(repeats: list[Finding], signatures: Signatures, sizes_tried: str) -> Part:
    """Return the part for one edit, given a finding for each time that one module has it."""
    first = repeats[0]
    details = [particulars(finding, signatures) for finding in repeats]
    if len(repeats) > 1:
        details.append(f"{len(repeats):,} times")
    return Part(
        lines=repeated(first.lines, len(repeats)),
        signature=_hashed(repeats, signatures),
        particulars="; ".join(filter(None, dict.fromkeys(details))),
        effect=worst(_effect(one, sizes_tried) for one in first.told),
        breaks_checkpoints=any(one.difference.breaks_checkpoints for one in first.judged),
    )


def particulars(finding: Finding, signatures: Signatures) -> str:
    """Return the sizes that a finding's signatures leave out, as in "weight [8] -> [16]"."""
    told = finding.told if finding.theme is None else ()
    texts = (_sizes(one.difference, signatures) for one in told)
    return shorten("; ".join(filter(None, dict.fromkeys(texts))))


def _sizes(one: d.Difference, signatures: Signatures) -> str:
    match one:
        case d.NodeDifference(new=int(), node=node) if signatures(one).sizes:
            return fill(template(node), "_" * len(node.operands))
        case d.TensorChanged(trait=d.Trait.SHAPE, before=a, after=b) if a.type and b.type:
            return f"{last_part(one.path)} {list(a.type.shape)} -> {list(b.type.shape)}"
        case d.TensorChanged(trait=d.Trait.VALUES, after=b) if b.type:
            return f"{last_part(one.path)} {list(b.type.shape)}"
        case UsageChanged(before=before, after=after):
            return f"{before:,} -> {after:,}"
    return ""


def _hashed(repeats: list[Finding], signatures: Signatures) -> str:
    """Return a hash by which the same edit is found in other models and processes.

    An edit that took its signature from an earlier one may hash otherwise, and be a second cause.
    """
    first, edits = repeats[0], list[Hashable]()
    is_whole_module = first.title in (ADDED, REMOVED)
    for one in (one.difference for f in repeats if f.theme is None for one in f.told):
        signature = signatures(one)
        position = None if is_whole_module else signatures.position(one)
        edits.append((signature.action, signature.form, signature.numbers, position))
    # Each model is tried at other sizes, so those are left out. A threshold is part of the edit.
    conditions = unordered(None if condition_wording.is_sample(c) else c for c in first.conditions)
    text = ascii((first.title, sorted(first.kinds), first.theme, unordered(edits), conditions))
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def _effect(one: Judged, sizes_tried: str) -> Effect:
    """Return what a difference does to the results. It has a sentence only if it was evaluated."""
    if isinstance(one.evidence, Evaluated):
        answer = effect_of(one) or one.evidence.answer
        return results_wording.of_region(answer, one.evidence.cost, sizes_tried)
    answer = (one.is_real and effect_of(one)) or Same(0)
    return Effect(results_wording.outputs_word(answer))
