"""What the gate decided, and its account of why."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..diff.evidence import Evaluated
from ..diff.policy import KINDS
from ..graph.model import Graph
from ..graph.node import Source
from ..graph.paths import fold
from ..graph.snapshot import Snapshot

#: A sign ("-" for before, "+" for after, " " for a remark) and a text.
Line = tuple[str, str]


@dataclass(frozen=True)
class Part:
    """Some of a change's lines, which another snapshot may have without the others."""

    #: The same for the same edit in any model.
    likeness: str
    lines: tuple[int, ...]
    #: What the same edit may differ in from one model to the next: its sizes, and how often it is.
    particulars: str = ""


@dataclass(frozen=True)
class Edit:
    """One difference, as far as it reads the same under every condition."""

    #: The type of the difference, and its operation if it has one.
    form: tuple[str, str]
    sizes_only: bool = False
    #: The numbers that it brings or takes away.
    numbers: tuple[float, ...] = ()
    source: Source | None = None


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
    #: What evaluation says of it, unless the report's first lines say just that.
    effect: str = ""
    is_rewrite: bool = False
    parts: tuple[Part, ...] = field(default=(), repr=False)
    evidence: Evaluated | None = field(default=None, repr=False, compare=False)
    outline: tuple[Edit, ...] = field(default=(), repr=False)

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
class View:
    """Two graphs that can be drawn as one picture."""

    title: str
    old: Graph
    new: Graph
    marks: Marks


@dataclass(frozen=True, repr=False)
class Verdict:
    old: Snapshot
    new: Snapshot
    failed: bool
    changes: tuple[Change, ...]
    checkpoints_load: bool
    #: "same", "differ" or "unknown"; and that as a sentence.
    outputs: str
    results: str
    #: What only follows from the changes: shapes, collectives, lost cuts.
    remarks: tuple[str, ...]
    #: What differs too, most likely for the same causes, and is in no change.
    warnings: tuple[str, ...]
    ignored: int
    #: The forward pass first; then the backward pass, and conditions that show more.
    views: tuple[View, ...]
    #: With `vary=`: each condition's name, and what became of it.
    conditions: tuple[tuple[str, str], ...] = ()

    @property
    def marks(self) -> Marks:
        return self.views[0].marks

    @property
    def kinds(self) -> tuple[str, ...]:
        """The kinds of all changes, notes included."""
        return ordered_kinds(self.changes)


def ordered_kinds(changes: Iterable[Change]) -> tuple[str, ...]:
    found = {kind for change in changes for kind in change.kinds}
    return tuple(kind for kind in KINDS if kind in found)
