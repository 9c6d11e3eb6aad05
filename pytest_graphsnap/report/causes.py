"""Gathers the findings of one snapshot into one change for each cause."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Iterator

from ..diff.differences import NodeDifference
from ..diff.effects import effect_of
from ..diff.evidence import Evaluated
from ..diff.judge import Judged
from ..diff.policy import KINDS
from ..diff.signature import Signatures, unordered
from ..graph.node import Source
from ..graph.paths import fold, natural, within
from ..graph.snapshot import Snapshot
from ..verify.answer import Different, Same, is_plain
from .grouping import by_cause, group_by
from .hunks import repeated
from .schema import Change, Effect, Part, worst
from .wording import change_wording, condition_wording, results_wording
from .wording.finding import ADDED, REMOVED, REWRITTEN, Finding, Order
from .wording.words import shorten

#: The search for a line of a module is slow, so only so many changes get one that way.
_MOST_SEARCHED = 50


class Causes:
    """Turns findings into changes. `new` is the snapshot that they describe."""

    def __init__(self, new: Snapshot, signatures: Signatures) -> None:
        self._new, self._signatures = new, signatures
        self._sizes = results_wording.sizes_tried(new)
        self._searches = 0

    def changes(self, findings: Iterable[Finding]) -> list[Change]:
        """Return the changes: those that fail first, and among them the most telling."""
        found = by_cause(
            findings, self._edit, lambda f: (f.module, *f.further), lambda f: f.category
        )
        ranked = []
        for places, edits in found:
            modules = tuple(sorted(places, key=natural))
            # The lines are those of the first module.
            shown = [[f for f in same if f.module == modules[0]] or same[:1] for same in edits]
            shown.sort(key=lambda same: same[0].order)
            change = self._change(modules, shown, edits)
            rank = not change.failed, change.is_harmless, _rank([same[0] for same in shown])
            ranked.append(((rank, natural(modules[0])), change))
        return [change for _, change in sorted(ranked, key=lambda pair: pair[0])]

    def _edit(self, finding: Finding) -> Hashable:
        if finding.theme is not None:
            return finding.theme
        return finding.inner, *(self._signatures(one.difference) for one in finding.told)

    def _change(
        self, modules: tuple[str, ...], shown: list[list[Finding]], edits: list[list[Finding]]
    ) -> Change:
        first, conditions = shown[0][0], shown[0][0].conditions
        kinds = {kind for same in edits for finding in same for kind in finding.kinds}
        source = next((same[0].source for same in shown if same[0].source), None)
        parts = tuple(map(self._part, shown))
        return Change(
            kinds=tuple(kind for kind in KINDS if kind in kinds),
            modules=modules,
            parts=parts,
            failed=first.failed,
            title=first.title,
            class_name=None if first.title == REMOVED else self._new.classes.get(modules[0]),
            source=source or self._source_in(modules[0]),
            effect=worst(part.effect for part in parts if part.effect.text).text,
            is_rewrite=first.title == REWRITTEN,
            conditions=tuple(map(condition_wording.name_of, conditions)),
            preface=condition_wording.shown_by(conditions) if conditions else "",
            variants=tuple(text for same in edits for text in self._variants(same, modules[0])),
        )

    def _part(self, same: list[Finding]) -> Part:
        """Return one edit, which its module has as often as there are findings."""
        first = same[0]
        particulars = [self._particulars(finding) for finding in same]
        if same[1:]:
            particulars.append(f"{len(same):,} times")
        return Part(
            lines=repeated(first.lines, len(same)),
            signature=self._signature(same),
            particulars="; ".join(filter(None, dict.fromkeys(particulars))),
            effect=worst(map(self._effect, first.told)),
            breaks_checkpoints=any(one.difference.breaks_checkpoints for one in first.judged),
        )

    def _signature(self, same: list[Finding]) -> str:
        """Return a short text that the same edit has in any model and in any process."""
        first, edits = same[0], list[Hashable]()
        for one in (one.difference for f in same if f.theme is None for one in f.told):
            signature, is_whole = self._signatures(one), first.title in (ADDED, REMOVED)
            position = None if is_whole else self._signatures.position(one)
            edits.append((signature.action, signature.form, signature.numbers, position))
        # The sizes that a model is tried at are its own, but a threshold is part of the cause.
        cases = unordered(None if condition_wording.is_sample(c) else c for c in first.conditions)
        text = ascii((first.title, sorted(first.kinds), first.theme, unordered(edits), cases))
        return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()

    def _particulars(self, finding: Finding) -> str:
        told = finding.told if finding.theme is None else ()
        found = (self._signatures.particulars(one.difference) for one in told)
        return shorten("; ".join(filter(None, dict.fromkeys(found))))

    def _variants(self, same: list[Finding], module: str) -> tuple[str, ...]:
        """Say which sizes an edit has in other modules than the one whose lines are shown."""
        found = group_by(same, self._particulars)
        others = {
            text: fold(sorted({finding.module or "(model)" for finding in its}, key=natural))
            for text, its in found.items()
            if text and all(finding.module != module for finding in its)
        }
        return change_wording.variants(others)

    def _effect(self, one: Judged) -> Effect:
        if isinstance(one.evidence, Evaluated):
            answer = effect_of(one) or one.evidence.answer
            return results_wording.of_region(answer, one.evidence.cost, self._sizes)
        answer = (one.is_real and effect_of(one)) or Same(0)
        return Effect(results_wording.outputs_word(answer))

    def _source_in(self, module: str) -> Source | None:
        self._searches += 1
        if not (module and self._new.classes) or self._searches > _MOST_SEARCHED:
            return None
        inside = (node for node in self._new.graph.nodes if within(node.module, module))
        return next((node.source for node in inside if node.source), None)


def _rank(findings: list[Finding]) -> tuple[int, int, bool, float]:
    """Rank a change: what explains the rest, then arithmetic, then what only moves or checks data.

    Within each, what ordinary values show comes before what rare ones do, and the unproven last.
    """
    order = min(finding.order for finding in findings)
    told = [one for finding in findings for one in finding.told]
    is_minor = order > Order.OUTPUT or all(map(_is_minor, told))
    tier = 0 if order < Order.FORWARD else 2 if is_minor else 1
    return tier, min(_doubts(told), default=0), bool(findings[0].conditions), order


def _is_minor(one: Judged) -> bool:
    found = one.difference
    if one.kinds == {"interface"}:
        return True
    if not isinstance(found, NodeDifference):
        return False
    return found.sizes_only or all(index in side.only_checked for side, index in found.ends)


def _doubts(told: list[Judged]) -> Iterator[int]:
    for one in told:
        if isinstance(one.evidence, Evaluated):
            answer = one.evidence.answer
            yield 0 if is_plain(answer) else 1 if isinstance(answer, Different) else 2
