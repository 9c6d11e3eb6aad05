"""What a comparison finds."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from ..graph.node import Source
from ..graph.paths import fold
from ..graph.snapshot import Snapshot
from .policy import KINDS

#: A sign ("-" for before, "+" for after, " " for a remark) and a text.
Line = tuple[str, str]


@dataclass(frozen=True, slots=True)
class Finding:
    """One difference in one module. Those with the same `key` are the same edit."""

    kind: str
    module: str
    lines: tuple[Line, ...]
    key: Hashable
    #: Orders the report: how far into the run it is, from 0 to 1; less for what explains the rest.
    position: float = 0.0
    source: Source | None = None
    title: str = ""
    #: The indices of its node before and after, where it is about one.
    old: int | None = None
    new: int | None = None
    #: Whether only sizes differ, as they do after a change of the input's shape.
    sizes_only: bool = False
    breaks_checkpoints: bool = False
    #: Differences that follow from this one. They are gated, but only counted in the report.
    follows: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Change:
    """One cause, in all the modules where it occurs."""

    kinds: tuple[str, ...]
    modules: tuple[str, ...]
    lines: tuple[Line, ...]
    #: Whether the gate fails on it; if not, it is a note.
    failed: bool
    title: str = ""
    #: The module's class and the user's line, known only in a live run.
    class_name: str | None = None
    source: Source | None = None

    @property
    def where(self) -> str:
        """The modules as patterns, such as "layers.{0..11}.act"."""
        return ", ".join(pattern or "(model)" for pattern in fold(self.modules))


@dataclass(frozen=True)
class Marks:
    """The names of the nodes that differ, for pictures."""

    removed: frozenset[str] = frozenset()
    added: frozenset[str] = frozenset()
    edited: frozenset[str] = frozenset()
    #: The new name of each old node that has a counterpart.
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Verdict:
    """The differences between two graphs."""

    old: Snapshot
    new: Snapshot
    changes: tuple[Change, ...] = ()
    checkpoints_load: bool = True
    #: Remarks on the whole: what follows from the changes, collectives, lost cuts.
    remarks: tuple[str, ...] = ()
    ignored: int = 0
    marks: Marks = field(default_factory=Marks)

    @property
    def failed(self) -> bool:
        return any(change.failed for change in self.changes)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of all changes, notes included."""
        return ordered_kinds(self.changes)


def ordered_kinds(changes: tuple[Change, ...] | list[Change]) -> tuple[str, ...]:
    found = {kind for change in changes for kind in change.kinds}
    return tuple(kind for kind in KINDS if kind in found)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
