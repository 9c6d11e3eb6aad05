"""Gathers findings into one change for each cause."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from ..diff import differences as d
from ..diff.evidence import Evaluated
from ..diff.match.modules import ModuleMap
from ..diff.policy import KINDS, NOTED
from ..graph.node import Source
from ..graph.paths import natural, relative, within
from ..graph.snapshot import Snapshot
from ..runtime.answer import Different
from .finding import Finding
from .results_wording import evidence_text
from .verdict import Change, Line
from .words import count

#: Whether it fails, its title, whether it is only of a noted kind, and its key.
_Edit = tuple[bool, str, bool, Hashable]
_REWRITTEN = "rewritten"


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


def gather(findings: list[Finding], new: Snapshot, modules: ModuleMap) -> list[Change]:
    """Return the changes: those that fail first, and among them those that are known to differ."""
    edits: dict[_Edit, list[Finding]] = defaultdict(list)
    for finding in (_rehomed(finding, modules) for finding in findings):
        noted = finding.kinds.issubset(NOTED)
        edits[finding.failed, finding.title, noted, finding.key].append(finding)
    causes: dict[tuple[bool, str, bool, frozenset[str]], list[list[Finding]]] = defaultdict(list)
    for key, same in edits.items():
        causes[*key[:3], frozenset(finding.module for finding in same)].append(same)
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
        )
        changes.append(((not failed, noted, _rank(shown, evidence), natural(ordered[0])), change))
    return [change for _, change in sorted(changes, key=lambda pair: pair[0])]


def _evidence(findings: list[Finding]) -> Evaluated | None:
    found = [f.judged[0].evidence for f in findings if isinstance(f.judged[0].evidence, Evaluated)]
    return min(found, key=lambda one: not isinstance(one.answer, Different), default=None)


def _rank(findings: list[Finding], evidence: Evaluated | None) -> tuple[int, bool, float]:
    """What explains the rest comes first, then arithmetic, then what only moves data around."""
    position = min(finding.position for finding in findings)
    minor = all(
        getattr(finding.judged[0].difference, "sizes_only", False) or finding.kinds == {"interface"}
        for finding in findings
    )
    unproven = evidence is not None and not isinstance(evidence.answer, Different)
    return (0 if position < 0 else 2 if minor or position > 1 else 1), unproven, position


def _representative(same: list[Finding], module: str) -> Finding:
    times = sum(finding.module == module for finding in same)
    first = next(finding for finding in same if finding.module == module)
    return replace(first, lines=(*first.lines, (" ", f"({times:,} times)"))) if times > 1 else first


def _lines(findings: list[Finding], title: str) -> tuple[Line, ...]:
    lines: list[Line] = []
    for before, finding in zip([None, *findings], findings):
        # A call whose arguments and operands both changed is shown once.
        again = before is not None and before.position == finding.position
        lines += [line for line in finding.lines if not (again and before and line in before.lines)]
    added = {text for sign, text in lines if sign == "+"}
    lines = [(sign, text) for sign, text in lines if sign != " " or text not in added]
    if title in ("added", "removed") and len(lines) > 6:
        forms = Counter(type(finding.judged[0].difference) for finding in findings)
        moves = [f.lines[0] for f in findings if isinstance(f.judged[0].difference, d.Renumbered)]
        tensors, work = forms[d.TensorCameOrWent], forms[d.Added] + forms[d.Removed]
        summary = f"{count(tensors, 'checkpoint tensor')} and {count(work, 'kind')} of operation"
        lines = [*moves, (" ", summary), *(line for line in lines if line not in moves)]
    return tuple(lines)


def _source_in(snapshot: Snapshot, module: str, asked_before: int) -> Source | None:
    """Return a line where a module runs. The search is slow, so only the first changes get one."""
    nodes = snapshot.graph.nodes if module and snapshot.classes and asked_before < 50 else ()
    inside = (node for node in nodes if within(node.module, module))
    return next((node.source for node in inside if node.source), None)
