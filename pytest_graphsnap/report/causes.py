"""Groups the findings of one snapshot into changes, one for each cause, and sorts those.

Findings with equal signatures are one *edit*, in however many modules. Edits that occur in exactly
the same modules are taken to have one cause. So a new `mul` and another `eps` in each of twelve
layers are one change with two parts, and its lines are those of the first layer.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ..diff.differences import NodeDifference
from ..diff.evidence import Evaluated
from ..diff.group_by import group_by
from ..diff.judge import Judged
from ..diff.policy import KINDS
from ..diff.signature.signatures import Signatures
from ..graph.node import Source
from ..graph.paths import fold, natural, within
from ..graph.snapshot import Snapshot
from ..verify.answer import Answer, Different, is_plain
from .grouping import by_cause
from .parts import part_of, particulars
from .schema import Change, worst
from .wording import change_wording, condition_wording, results_wording
from .wording.finding import REMOVED, REWRITTEN, Finding, Order

#: `_any_line_in` searches the whole graph, so only so many changes get a line from it.
_MOST_SEARCHED = 50
#: The findings that are one edit.
_Edit = list[Finding]


class Causes:
    """Turns findings into changes. `new` is the snapshot that they describe."""

    def __init__(self, new: Snapshot, signatures: Signatures) -> None:
        self._new, self._signatures = new, signatures
        self._sizes_tried = results_wording.sizes_tried(new)
        self._searches = 0

    def changes(self, findings: Iterable[Finding]) -> list[Change]:
        """Return the changes: those that fail first, and among them the most important."""
        causes = by_cause(
            findings,
            edit=self._key,
            places=lambda finding: (finding.module, *finding.further),
            category=lambda finding: finding.category,
        )
        ranked = []
        for places, edits in causes:
            modules = tuple(sorted(places, key=natural))
            shown = [[f for f in edit if f.module == modules[0]] or edit[:1] for edit in edits]
            shown.sort(key=lambda edit: edit[0].order)
            change = self._change(modules, edits, shown)
            rank = not change.failed, change.is_harmless, _rank([edit[0] for edit in shown])
            ranked.append(((rank, natural(modules[0])), change))
        return [change for _, change in sorted(ranked, key=lambda pair: pair[0])]

    def _key(self, finding: Finding) -> Hashable:
        """Return what is equal for the findings of one edit."""
        if finding.theme is not None:
            return finding.theme
        return finding.inner, *(self._signatures(one.difference) for one in finding.told)

    def _change(self, modules: tuple[str, ...], edits: list[_Edit], shown: list[_Edit]) -> Change:
        """Return one cause's change. `shown` are its edits, cut down to the first module."""
        first = shown[0][0]
        kinds = {kind for edit in edits for finding in edit for kind in finding.kinds}
        source = next((edit[0].source for edit in shown if edit[0].source), None)
        parts = tuple(part_of(edit, self._signatures, self._sizes_tried) for edit in shown)
        return Change(
            kinds=tuple(kind for kind in KINDS if kind in kinds),
            modules=modules,
            parts=parts,
            failed=first.failed,
            title=first.title,
            class_name=None if first.title == REMOVED else self._new.classes.get(modules[0]),
            source=source or self._any_line_in(modules[0]),
            effect=worst(part.effect for part in parts if part.effect.text).text,
            is_rewrite=first.title == REWRITTEN,
            conditions=tuple(map(condition_wording.name_of, first.conditions)),
            preface=condition_wording.shown_by(first.conditions) if first.conditions else "",
            variants=tuple(text for edit in edits for text in self._other_sizes(edit, modules[0])),
        )

    def _other_sizes(self, edit: _Edit, shown_module: str) -> tuple[str, ...]:
        """Return a line for each set of sizes that an edit has only in other modules."""
        by_sizes = group_by(edit, lambda finding: particulars(finding, self._signatures))
        modules = {
            sizes: fold(sorted({finding.module or "(model)" for finding in findings}, key=natural))
            for sizes, findings in by_sizes.items()
            if sizes and all(finding.module != shown_module for finding in findings)
        }
        return change_wording.variants(modules)

    def _any_line_in(self, module: str) -> Source | None:
        """Return the first source line that ran in a module. Only a live run has any."""
        self._searches += 1
        if not (module and self._new.classes) or self._searches > _MOST_SEARCHED:
            return None
        inside = (node for node in self._new.graph.nodes if within(node.module, module))
        return next((node.source for node in inside if node.source), None)


def _rank(findings: list[Finding]) -> tuple[bool, bool, int, bool, float]:
    """Return a sort key for a change, from one finding of each of its edits.

    First comes what may explain the others, such as other inputs or a branch that went the other
    way, and last what is minor. Within those three, the best evidence comes first.
    """
    order = min(finding.order for finding in findings)
    told = [one for finding in findings for one in finding.told]
    explains = order < Order.FORWARD
    is_minor = not explains and (order > Order.OUTPUT or all(map(_is_minor, told)))
    answers = (one.evidence.answer for one in told if isinstance(one.evidence, Evaluated))
    doubt = min(map(_doubt, answers), default=0)
    return not explains, is_minor, doubt, bool(findings[0].conditions), order


def _is_minor(judged: Judged) -> bool:
    """Return whether a difference is only in the interface, in sizes, or in what a check reads."""
    one = judged.difference
    if judged.kinds == {"interface"}:
        return True
    if not isinstance(one, NodeDifference):
        return False
    return one.sizes_only or all(index in side.only_checked for side, index in one.ends)


def _doubt(answer: Answer) -> int:
    """Return 0 if ordinary values give other results, 1 if something else differs, or else 2."""
    return 0 if is_plain(answer) else 1 if isinstance(answer, Different) else 2
