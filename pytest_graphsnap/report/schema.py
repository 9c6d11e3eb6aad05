"""The model of a report. Every format reads it, and it crosses between processes as plain data.

A `Report` tells of one snapshot. It has a `Change` for each cause, and a change has a `Part` for
each edit. Nothing here knows of graphs, so any other check can report in the same terms: give a
`Report` a path, a summary, and changes with some lines.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache
from itertools import repeat
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ..diff.policy import KINDS, NOTED
from ..graph.paths import fold

STATUSES = ("changed", "added", "removed", "renamed", "error", "unchanged")
#: What can happen to results, the worst first.
OUTPUTS = ("differ", "unknown", "same")
#: A sign ("-" for before, "+" for after, " " for a remark) and a text.
Line = tuple[str, str]


@dataclass(frozen=True)
class Effect:
    """What an edit, or all edits together, do to the results."""

    #: One of OUTPUTS.
    outputs: str = "unknown"
    #: That as a sentence. An edit that was not evaluated has none.
    text: str = ""
    #: Equal for the same effect, whatever its amount.
    kind: str = ""
    amount: float = 0.0
    #: Whether a difference was seen in the model's outputs, and not only in one step's results.
    at_outputs: bool = False


@dataclass(frozen=True)
class Part:
    """One edit: some of a change's lines, which another snapshot may have without the others."""

    lines: tuple[Line, ...]
    #: Equal for the same edit in any model. Without one, equal lines are the same edit.
    signature: str = ""
    #: What the same edit may differ in from one model to the next: its sizes, and how often it is.
    particulars: str = ""
    effect: Effect = Effect()
    breaks_checkpoints: bool = False


@dataclass(frozen=True)
class Change:
    """One cause, in all the modules where it occurs."""

    kinds: tuple[str, ...]
    modules: tuple[str, ...]
    parts: tuple[Part, ...]
    #: Whether the gate fails on it; if not, it is a note.
    failed: bool
    title: str = ""
    #: The module's class, and the file and line of the user's code. Known only in a live run.
    class_name: str | None = None
    source: tuple[str, int] | None = None
    #: What evaluation says of it, unless the report's first lines say just that.
    effect: str = ""
    is_rewrite: bool = False
    #: If the first recording does not show it: the conditions that do, and that as a sentence.
    conditions: tuple[str, ...] = ()
    preface: str = ""
    #: What other modules or snapshots have in place of the sizes that the lines show.
    variants: tuple[str, ...] = ()

    @property
    def lines(self) -> tuple[Line, ...]:
        preface = [(" ", self.preface)] if self.preface else []
        body = (line for part in self.parts for line in part.lines)
        return (*preface, *body, *((" ", text) for text in self.variants))

    def with_effect(self, lines: Iterable[Line] | None = None) -> list[Line]:
        """Return its lines, or these in their place, and then its effect."""
        effect = [(" ", self.effect)] if self.effect else []
        return [*(self.lines if lines is None else lines), *effect]

    @property
    def where(self) -> str:
        """The modules as patterns, such as "layers.{0..11}.act"."""
        return ", ".join(pattern or "(model)" for pattern in fold(self.modules))

    @property
    def is_harmless(self) -> bool:
        """Whether it has only kinds that pass by default."""
        return set(self.kinds).issubset(NOTED)


@dataclass(frozen=True)
class Report:
    """What became of one snapshot, in a test run or between two revisions."""

    #: The snapshot's path, as the user would type it.
    path: str
    #: One of STATUSES.
    status: str
    #: Whether the gate fails on it.
    failed: bool
    #: The headline, or an error's message.
    summary: str
    changes: tuple[Change, ...] = ()
    #: None where there are not two graphs.
    effect: Effect | None = None
    #: None too where that is up to a load hook.
    checkpoints_load: bool | None = None
    #: The counts before and after. None for a side that is missing, or was not read.
    parameters: tuple[int | None, int | None] = (None, None)
    #: What differs too, most likely for the same causes, and is in no change.
    warnings: tuple[str, ...] = ()
    #: What only follows from the changes: shapes, collectives, lost cuts.
    remarks: tuple[str, ...] = ()
    #: The number of differences in ignored modules.
    ignored: int = 0
    #: What the gate does not cover.
    blind_spots: tuple[str, ...] = ()
    #: The id of its test, in a test run.
    test: str = ""
    #: Whether `--snapshot-update` wrote it.
    accepted: bool = False
    renamed_from: str = ""
    #: The tree, the code and the pictures, which only the HTML format shows.
    page: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def results(self) -> tuple[str, ...]:
        """The sentence on what happens to the results, if a change fails."""
        gated = any(change.failed for change in self.changes)
        return (self.effect.text,) if gated and self.effect else ()

    def as_data(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> Report:
        report: Report = rebuilt(Report, data)
        return report


@dataclass(frozen=True)
class Cause:
    """Some snapshots, and the changes that all of them have and no other does."""

    reports: tuple[Report, ...]
    #: In the words of `example`, with the modules of all.
    changes: tuple[Change, ...]
    #: The one that has the least else to tell.
    example: Report
    #: For each report: what these changes do there, whatever its other changes do.
    effects: tuple[Effect, ...]
    #: The `checkpoints_load` of each report in which these changes are why it is not True.
    broken: tuple[bool | None, ...]
    #: The warnings that several of them have, each with how many.
    warnings: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class Single:
    """A snapshot that has something of its own to tell."""

    report: Report
    #: Those that no shared cause tells.
    changes: tuple[Change, ...]
    warnings: tuple[str, ...]
    #: The numbers, from 1, of the shared causes that tell the rest.
    causes: tuple[int, ...]


@dataclass(frozen=True)
class Run:
    """Many reports, sorted so that each part of each change is in exactly one place."""

    #: What fails in several snapshots.
    shared: tuple[Cause, ...]
    singles: tuple[Single, ...]
    #: What passes, and is not told with a single snapshot.
    notes: tuple[Cause, ...]


def ordered_kinds(changes: Iterable[Change]) -> tuple[str, ...]:
    found = {kind for change in changes for kind in change.kinds}
    return tuple(kind for kind in KINDS if kind in found)


def worst(effects: Iterable[Effect]) -> Effect:
    """Return the most telling effect: the worst, and among those one that has a sentence."""
    return min(effects, key=lambda e: (OUTPUTS.index(e.outputs), not e.text), default=Effect())


_field_types = cache(get_type_hints)


def rebuilt(kind: Any, data: Any) -> Any:
    """Invert `asdict` for the type `kind`. Tuples may have travelled as lists."""
    origin, arguments = get_origin(kind), get_args(kind)
    if data is None:
        return None
    if origin is UnionType:
        return rebuilt(arguments[0], data)
    if origin is tuple or origin is list:
        is_uniform = origin is list or arguments[-1] is ...
        return origin(map(rebuilt, repeat(arguments[0]) if is_uniform else arguments, data))
    if origin is dict:
        return {key: rebuilt(arguments[1], value) for key, value in data.items()}
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{key: rebuilt(_field_types(kind)[key], data[key]) for key in data})
    return data
