"""Tells each edit once, although many of the conditions of `vary=` show it.

Another condition gives the same edit other neighbours, so only the actions and the numbers of the
signatures are compared here, and not their forms.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..diff.differences import NodeDifference
from ..diff.group_by import group_by
from ..diff.signature.signatures import Signatures
from ..graph.conditions import Condition, When
from ..graph.node import Source
from .wording.finding import Finding

#: From float16's largest number on, a number is taken for the largest of its precision.
_HUGE = 65504.0
#: Under these, one line of the model can hold another edit.
_OTHER_CODE = (When.TRAIN, When.EVAL, When.NO_GRAD, When.OTHER_BRANCH)
_Action = tuple[str, str]


@dataclass
class _Edits:
    """Some findings that fail in one module, under one condition."""

    findings: list[Finding]
    condition: Condition | None
    actions: Counter[_Action] = field(default_factory=Counter)
    numbers: set[tuple[_Action, float, type]] = field(default_factory=set)
    sources: set[Source] = field(default_factory=set)
    #: The later conditions that show them too.
    also: dict[Condition, None] = field(default_factory=dict)
    #: Whether their numbers are the same at all the sampled sizes, if any of those shows them.
    steady: bool | None = None


def told_once(
    found: Mapping[Condition | None, Sequence[Finding]], signatures: Signatures
) -> list[Finding]:
    """Return the first recording's findings, and those of other conditions that show more."""
    if len(found) == 1:
        return list(found[None])
    known: dict[str, list[_Edits]] = defaultdict(list)
    notes: dict[str, list[Finding]] = {}
    # The samples come next after the first, since they tell which numbers follow the sizes.
    for condition in sorted(found, key=lambda c: bool(c and c.when is not When.SAMPLED)):
        for module, same in group_by(found[condition], lambda f: f.module).items():
            if condition is None or not (known[module] or notes.get(module)):
                notes[module] = [finding for finding in same if not finding.failed]
            if fresh := list(_not_yet_told(same, condition, known[module], signatures)):
                known[module].append(_edits(fresh, condition, signatures))
    failed = [finding for its in known.values() for edits in its for finding in _labelled(edits)]
    return [*failed, *_unrefuted(notes, failed)]


def _not_yet_told(
    findings: Sequence[Finding],
    condition: Condition | None,
    known: Sequence[_Edits],
    signatures: Signatures,
) -> Iterator[Finding]:
    """Yield the failing findings of one module that no earlier condition has shown."""
    for finding in findings:
        if finding.failed:
            edits = _edits([finding], condition, signatures)
            if not any(_covers(earlier, edits) for earlier in known):
                yield finding


def _unrefuted(notes: Mapping[str, list[Finding]], failed: list[Finding]) -> list[Finding]:
    """Return the notes, except those that call harmless what another condition fails on."""
    refuted = {finding.module for finding in failed if finding.conditions}
    passed = (finding for its in notes.values() for finding in its)
    return [note for note in passed if note.kinds != {"inert"} or note.module not in refuted]


def _edits(findings: list[Finding], condition: Condition | None, signatures: Signatures) -> _Edits:
    edits = _Edits(findings, condition, sources={f.source for f in findings if f.source})
    for one in (judged.difference for finding in findings for judged in finding.told):
        signature = signatures(one)
        if not getattr(one, "sizes_only", False):
            edits.actions[signature.action] += 1
        for number in (*signature.numbers, *signature.sizes):
            is_huge = type(number) is float and abs(number) >= _HUGE
            edits.numbers.add((signature.action, _HUGE if is_huge else number, type(number)))
        if isinstance(one, NodeDifference) and one.node.source:
            edits.sources.add(one.node.source)
    return edits


def _covers(known: _Edits, new: _Edits) -> bool:
    """Return whether `known` tells of an edit that a later condition shows. If so, note that."""
    condition = new.condition
    assert condition is not None
    # One line of the model can run other operations at another size or precision.
    other_mode = condition.mode or condition.when in _OTHER_CODE
    same_lines = not other_mode and new.sources and new.sources <= known.sources
    if not (new.actions <= known.actions or same_lines):
        return False
    # Between runs at different sizes, any whole number may be a size.
    resized = bool(condition.sizes or (known.condition and known.condition.sizes))
    same = all(resized and kind is int for _, _, kind in new.numbers - known.numbers)
    if condition.when is When.SAMPLED:
        known.steady = same and known.steady is not False
    if same or (resized and not known.steady):
        known.also[condition] = None
        return True
    return False


def _labelled(edits: _Edits) -> Iterator[Finding]:
    conditions = (edits.condition, *edits.also) if edits.condition else ()
    return (replace(finding, conditions=conditions) for finding in edits.findings)
