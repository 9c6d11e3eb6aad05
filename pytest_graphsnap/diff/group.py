"""Judges findings, and gathers them into one change for each cause."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from ..graph.paths import natural, relative, within
from ..graph.snapshot import Snapshot
from .modules import ModuleMap
from .policy import KINDS, NOTED, Policy
from .result import Change, Finding, Line, count

#: Whether it fails, its title, its kind and its key.
_Edit = tuple[bool, str, str, Hashable]


def _all(finding: Finding) -> Iterator[Finding]:
    yield finding
    for later in finding.follows:
        yield from _all(later)


def rehomed(finding: Finding, modules: ModuleMap) -> Finding:
    """Move what is inside an added or a removed module up to that module."""
    sign = finding.lines[0][0]
    whole = sign != " " and all(line[0] in (sign, " ") for line in finding.lines)
    if finding.title or finding.kind in NOTED:
        return finding
    if sign == " " and isinstance(finding.key, tuple) and finding.key[0] == "renumbered":
        title = "added" if modules.added_root(finding.module) else "removed"
        known = modules.added_root(finding.module) or modules.removed_root(finding.module)
        return replace(finding, title=title) if known else finding
    root = (
        (modules.added_root if sign == "+" else modules.removed_root)(finding.module)
        if whole
        else None
    )
    if not root:
        return finding
    inner = relative(finding.module, root)
    lines = finding.lines
    if inner and finding.kind == "state":
        lines = ((sign, f"{inner}.{lines[0][1]}"),)
    title = "added" if sign == "+" else "removed"
    return replace(finding, module=root, lines=lines, key=(inner, finding.key), title=title)


def gather(
    findings: list[Finding], new: Snapshot, modules: ModuleMap, policy: Policy
) -> tuple[tuple[Change, ...], int]:
    """Return the changes, failing ones first, and how many findings the policy ignores."""
    ignored = 0
    edits: dict[_Edit, list[Finding]] = defaultdict(list)
    kinds: dict[Hashable, set[str]] = defaultdict(set)
    for finding in findings:
        summary = finding.follows and finding.follows[0].kind == finding.kind and not finding.title
        parts = [part for part in _all(finding) if not policy.ignores(part.module)]
        if not parts or (summary and parts == [finding]):
            ignored += 1
            continue
        failed = any(policy.fails(part.kind, part.breaks_checkpoints) for part in parts)
        finding = rehomed(finding, modules)
        key = (failed, finding.title, finding.kind, finding.key)
        edits[key].append(finding)
        kinds[key].update(
            part.kind for part in parts if part is parts[0] or policy.fails(part.kind)
        )
    causes: dict[tuple[bool, str, frozenset[str], bool], list[_Edit]] = defaultdict(list)
    for key, same in edits.items():
        failed, title, kind, _ = key
        causes[failed, title, frozenset(f.module for f in same), kind in NOTED].append(key)
    changes: list[tuple[tuple[Any, ...], Change]] = []
    for (failed, title, paths, _), keys in causes.items():
        ordered = tuple(sorted(paths, key=natural))
        shown = [_representative(edits[key], ordered[0]) for key in keys]
        shown.sort(key=lambda finding: finding.position)
        found = {kind for key in keys for kind in kinds[key]}
        change = Change(
            tuple(kind for kind in KINDS if kind in found),
            ordered,
            _lines(shown, title),
            failed,
            title,
            None if title == "removed" else new.classes.get(ordered[0]),
            next((f.source for f in shown if f.source), None)
            or _source_in(new, ordered[0], len(changes)),
        )
        changes.append(((not failed, _rank(shown), natural(ordered[0])), change))
    return tuple(change for _, change in sorted(changes, key=lambda pair: pair[0])), ignored


def _rank(findings: list[Finding]) -> tuple[int, float]:
    """What explains the rest comes first, then arithmetic, then what only moves data around."""
    position = min(finding.position for finding in findings)
    minor = all(finding.sizes_only or finding.kind == "interface" for finding in findings)
    return (0 if position < 0 else 2 if minor or position > 1 else 1), position


def _representative(same: list[Finding], module: str) -> Finding:
    times = Counter(finding.module for finding in same)[module]
    first = next(finding for finding in same if finding.module == module)
    return replace(first, lines=(*first.lines, (" ", f"({times:,} times)"))) if times > 1 else first


def _lines(findings: list[Finding], title: str) -> tuple[Line, ...]:
    lines = [line for finding in findings for line in finding.lines]
    added = {text for sign, text in lines if sign == "+"}
    lines = [(sign, text) for sign, text in lines if sign != " " or text not in added]
    if title in ("added", "removed") and len(lines) > 6:
        tensors = sum(f.kind == "state" and f.lines[0][0] != " " for f in findings)
        work = sum(f.old is not None or f.new is not None for f in findings)
        moves = [line for line in lines if line[1].startswith("renumbered")]
        summary = (
            " ",
            f"{count(tensors, 'checkpoint tensor')} and {count(work, 'kind')} of operation",
        )
        lines = [*moves, summary, *(line for line in lines if line not in moves)]
    return tuple(lines)


def _source_in(graph: Snapshot, module: str, asked_before: int) -> tuple[str, int] | None:
    """Return a line where a module runs. The search is slow, so only the first changes get one."""
    nodes = graph.graph.nodes if module and graph.classes and asked_before < 50 else ()
    inside = (node for node in nodes if within(node.module, module))
    return next((node.source for node in inside if node.source), None)
