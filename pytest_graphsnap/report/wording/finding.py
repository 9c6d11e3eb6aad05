"""Judged differences, put into words."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from ...diff.differences import NodeDifference
from ...diff.judge import Judged
from ...graph.node import Source
from ..verdict import Line


@dataclass(frozen=True, slots=True)
class Finding:
    """Those with the same `key` are the same edit."""

    #: What it tells of, and then what it only counts.
    judged: tuple[Judged, ...]
    module: str
    lines: tuple[Line, ...]
    key: Hashable
    #: Orders the report: how far into the run it is, from 0 to 1; less for what explains the rest.
    position: float = 0.0
    source: Source | None = None
    title: str = ""
    #: The one operation that its lines show, if that is all they do.
    about: NodeDifference | None = None
    #: What it has in common with its like in another model, if not that of all its differences.
    likeness: Hashable = None
    #: More modules that it tells of, which sort after `module`.
    further: tuple[str, ...] = ()
    #: The same edit at other places of its module.
    repeats: tuple[Finding, ...] = ()

    @property
    def failed(self) -> bool:
        return any(one.failed for one in self.judged)

    @property
    def kinds(self) -> set[str]:
        """Of those that fail, if any does."""
        failing = [one for one in self.judged if one.failed]
        return {kind for one in failing or self.judged[:1] for kind in one.kinds}


def remark(one: Judged, text: str, position: float = 0.0, title: str = "") -> Finding:
    return Finding((one,), one.difference.module, ((" ", text),), text, position, title=title)
