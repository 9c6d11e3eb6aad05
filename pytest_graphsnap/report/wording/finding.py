"""A finding: judged differences that read as one edit, in words."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from ...diff.differences import NodeDifference
from ...diff.judge import Judged
from ...diff.policy import NOTED
from ...graph.conditions import Condition
from ...graph.node import Source
from ..schema import Line

#: The titles of a module that came or went, and of a change that computes the same.
ADDED, REMOVED, REWRITTEN = "added", "removed", "rewritten"


class Order:
    """Where a finding stands in a report. What explains other findings is below zero."""

    AXES = -4.0
    BRANCH = -3.0
    INPUTS = -2.0
    RENAMES = STEP = -1.0
    #: An operation adds how far into its pass it runs: up to 1 forward, and up to 0.5 backward.
    FORWARD = 0.0
    IDLE_PARTS = 0.5
    OUTPUT = BACKWARD = 1.0
    RECOMPUTATION = 1.5
    MEASURES = 2.0
    LAST = 3.0


@dataclass(frozen=True, slots=True)
class Finding:
    #: The differences that its lines tell of.
    told: tuple[Judged, ...]
    module: str
    lines: tuple[Line, ...]
    order: float = Order.FORWARD
    source: Source | None = None
    title: str = ""
    #: The differences that follow from those, and are only counted.
    counted: tuple[Judged, ...] = ()
    #: Where it sums up many differences: what stands in for their signatures.
    theme: Hashable = None
    #: More modules that it tells of, which sort after `module`.
    further: tuple[str, ...] = ()
    #: The path from `module` to where it is, if it was moved up to that module.
    inner: str = ""
    #: The conditions that show it, if the first recording does not.
    conditions: tuple[Condition, ...] = ()

    @property
    def judged(self) -> tuple[Judged, ...]:
        return self.told + self.counted

    @property
    def failed(self) -> bool:
        return any(one.failed for one in self.judged)

    @property
    def kinds(self) -> set[str]:
        """Of the differences that fail, if any does."""
        failing = [one for one in self.judged if one.failed]
        return {kind for one in failing or self.told for kind in one.kinds}

    @property
    def category(self) -> Hashable:
        """Findings that differ in this are never joined, and never one change."""
        return self.failed, self.title, self.kinds.issubset(NOTED), self.conditions

    @property
    def node(self) -> NodeDifference | None:
        """The difference that it tells of, if that is one operation's."""
        one = self.told[0].difference
        is_single = len(self.told) == 1 and self.theme is None
        return one if is_single and isinstance(one, NodeDifference) else None


def remarks(texts: Iterable[str]) -> tuple[Line, ...]:
    return tuple((" ", text) for text in texts)


def remark(one: Judged, text: str, order: float = Order.FORWARD, title: str = "") -> Finding:
    """Return a finding of one line, in the difference's own module."""
    return Finding((one,), one.difference.module, remarks([text]), order, title=title)
