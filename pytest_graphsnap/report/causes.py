"""Gathers findings into one change for each cause."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..diff import differences as d
from ..diff.evidence import Evaluated
from ..diff.judge import Judged
from ..diff.match.module_map import ModuleMap
from ..diff.policy import KINDS, NOTED
from ..graph.node import Source
from ..graph.paths import natural, relative, within
from ..graph.snapshot import Snapshot
from ..verify.answer import Different
from .hunks import hunks
from .likeness import Likenesses, digest, unordered
from .outline import outlined
from .verdict import Change, Line, Part
from .wording.finding import Finding
from .wording.results_wording import evidence_text
from .wording.words import count

#: Whether it fails, its title, whether it is only of a noted kind, and its key.
_Edit = tuple[bool, str, bool, Hashable]
_REWRITTEN = "rewritten"
#: The titles of a module that came or went.
_WHOLE = ("added", "removed")


def _placed(finding: Finding, likenesses: Likenesses) -> Finding:
    """An edit that fails is another edit on another submodule's result."""
    if finding.about and finding.failed:
        return replace(finding, key=(finding.key, likenesses.spot(finding.about)))
    return finding


def _rehomed(finding: Finding, modules: ModuleMap) -> Finding:
    """Move a rewrite to the module that holds all of it, and what is inside an added or a removed
    module up to that module."""
    first = finding.judged[0]
    one = first.difference
    if first.is_rewrite and isinstance(first.evidence, Evaluated):
        home = first.evidence.home
        key = (relative(finding.module, home) if within(finding.module, home) else "", finding.key)
        return replace(finding, module=home, key=key, title=_REWRITTEN)
    if finding.kinds.issubset(NOTED):
        return finding
    if isinstance(one, d.Renumbered):
        added, removed = modules.added_root(one.module), modules.removed_root(one.module)
        return replace(finding, title="added" if added else "removed" if removed else "")
    if not isinstance(one, d.Added | d.Removed | d.TensorCameOrWent) or len(finding.judged) > 1:
        return finding
    comes = one.added if isinstance(one, d.TensorCameOrWent) else isinstance(one, d.Added)
    if not (root := (modules.added_root if comes else modules.removed_root)(finding.module)):
        return finding
    inner, lines = relative(finding.module, root), finding.lines
    if inner and isinstance(one, d.TensorCameOrWent):
        lines = ((lines[0][0], f"{inner}.{lines[0][1]}"),)
    title = "added" if comes else "removed"
    return replace(finding, module=root, lines=lines, key=(inner, finding.key), title=title)


def _in_hunks(findings: Iterable[Finding]) -> Iterator[Finding]:
    places: dict[Hashable, list[Finding]] = defaultdict(list)
    for finding in findings:
        noted = finding.kinds.issubset(NOTED)
        places[finding.failed, finding.title, noted, finding.module].append(finding)
    for same in places.values():
        yield from same if same[0].title in _WHOLE or not same[1:] else hunks(same)


def gather(findings: list[Finding], new: Snapshot, modules: ModuleMap) -> list[Change]:
    """Return the changes: those that fail first, and among them those that are known to differ."""
    edits: dict[_Edit, list[Finding]] = defaultdict(list)
    likenesses = Likenesses()
    for finding in _in_hunks(_rehomed(_placed(one, likenesses), modules) for one in findings):
        noted = finding.kinds.issubset(NOTED)
        edits[finding.failed, finding.title, noted, finding.key].append(finding)
    causes: dict[tuple[bool, str, bool, frozenset[str]], list[list[Finding]]] = defaultdict(list)
    for key, same in edits.items():
        paths = frozenset(path for one in same for path in (one.module, *one.further))
        causes[*key[:3], paths].append(same)
    changes: list[tuple[tuple[Any, ...], Change]] = []
    for (failed, title, noted, paths), its in causes.items():
        ordered = tuple(sorted(paths, key=natural))
        shown = sorted(
            (_representative(same, ordered[0]) for same in its), key=lambda f: f.position
        )
        kinds = {kind for same in its for finding in same for kind in finding.kinds}
        evidence = _evidence(shown)
        source = next((finding.source for finding in shown if finding.source), None)
        change = Change(
            tuple(kind for kind in KINDS if kind in kinds),
            ordered,
            _lines(shown, title),
            failed,
            title,
            None if title == "removed" else new.classes.get(ordered[0]),
            source or _source_in(new, ordered[0], len(changes)),
            evidence_text(evidence) if evidence else "",
            title == _REWRITTEN,
            evidence=evidence,
            outline=tuple(outlined(one.difference) for one in _told(shown)),
        )
        change = replace(change, parts=tuple(_parts(change, shown, likenesses)))
        changes.append(((not failed, noted, _rank(shown, evidence), natural(ordered[0])), change))
    return [change for _, change in sorted(changes, key=lambda pair: pair[0])]


def _told(findings: list[Finding]) -> Iterator[Judged]:
    """Leave out what is only counted."""
    return (one for f in findings for one in (f.judged if f.about else f.judged[:1]))


def _parts(change: Change, findings: list[Finding], likenesses: Likenesses) -> Iterator[Part]:
    """A module that came or went is one part. Any other change has one for each finding."""
    whole = change.title in _WHOLE

    def likeness(finding: Finding) -> Hashable:
        own = finding.likeness
        if own is None:
            told = (one for each in (finding, *finding.repeats) for one in each.judged)
            own = unordered(likenesses(one.difference, not whole) for one in told)
        return change.title, tuple(sorted(finding.kinds)), own

    def particulars(some: list[Finding]) -> str:
        told = _told([each for finding in some for each in (finding, *finding.repeats)])
        sizes = filter(None, (likenesses.sizes(one.difference) for one in told))
        times = (f"{len(finding.repeats) + 1:,} times" for finding in some if finding.repeats)
        return "; ".join(dict.fromkeys((*sizes, *times)))

    if whole:
        lines = tuple(range(len(change.lines)))
        yield Part(digest(unordered(map(likeness, findings))), lines, particulars(findings))
        return
    start = 0
    for finding in findings:
        lines = tuple(range(start, start + len(finding.lines)))
        yield Part(digest(likeness(finding)), lines, particulars([finding]))
        start += len(finding.lines)


def _evidence(findings: list[Finding]) -> Evaluated | None:
    found = [one.evidence for one in _told(findings) if isinstance(one.evidence, Evaluated)]
    return min(found, key=lambda one: not isinstance(one.answer, Different), default=None)


def _rank(findings: list[Finding], evidence: Evaluated | None) -> tuple[int, bool, float]:
    """What explains the rest comes first, then arithmetic, then what only moves data around."""
    position = min(finding.position for finding in findings)
    minor = all(
        getattr(one.difference, "sizes_only", False) or finding.kinds == {"interface"}
        for finding in findings
        for one in _told([finding])
    )
    unproven = evidence is not None and not isinstance(evidence.answer, Different)
    return (0 if position < 0 else 2 if minor or position > 1 else 1), unproven, position


def _representative(same: list[Finding], module: str) -> Finding:
    first, *others = (finding for finding in same if finding.module == module)
    if not others:
        return first
    lines = (*first.lines, (" ", f"({len(others) + 1:,} times)"))
    return replace(first, lines=lines, repeats=tuple(others))


def _lines(findings: list[Finding], title: str) -> tuple[Line, ...]:
    lines = [line for finding in findings for line in finding.lines]
    if title in _WHOLE and len(lines) > 6:
        forms = Counter(type(finding.judged[0].difference) for finding in findings)
        moves = [f.lines[0] for f in findings if isinstance(f.judged[0].difference, d.Renumbered)]
        tensors, work = forms[d.TensorCameOrWent], forms[d.Added] + forms[d.Removed]
        summary = f"{count(tensors, 'checkpoint tensor')} and " * bool(tensors)
        summary += f"{count(work, 'kind')} of operation"
        lines = [*moves, (" ", summary), *(line for line in lines if line not in moves)]
    return tuple(lines)


def _source_in(snapshot: Snapshot, module: str, asked_before: int) -> Source | None:
    """Return a line where a module runs. The search is slow, so only the first changes get one."""
    nodes = snapshot.graph.nodes if module and snapshot.classes and asked_before < 50 else ()
    inside = (node for node in nodes if within(node.module, module))
    return next((node.source for node in inside if node.source), None)
