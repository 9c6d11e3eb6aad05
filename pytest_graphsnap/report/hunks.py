"""Joins findings that read as one stretch of a diff: neighbouring operations, or a whole module."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from ..diff import differences as d
from ..diff.evidence import Evaluated
from ..diff.group_by import group_by
from ..diff.match.module_map import ModuleMap
from ..diff.signature.signatures import Signatures
from ..graph.paths import relative, within
from ..graph.traversal import Groups, producers
from .schema import Line
from .wording.finding import ADDED, REMOVED, REWRITTEN, Finding, Order
from .wording.words import counts

#: A module that came or went with more lines than this is summed up in a first line.
LONG_MODULE = 6


def hunks(findings: Iterable[Finding], modules: ModuleMap, signatures: Signatures) -> list[Finding]:
    """Return the findings of one comparison, each in its final module, and joined."""
    homed = (_rehomed(finding, modules) for finding in findings)
    found: list[Finding] = []
    for same in group_by(homed, lambda f: (f.category, f.module)).values():
        if same[0].title in (ADDED, REMOVED):
            own = group_by(same, lambda f: isinstance(f.told[0].difference, d.Renumbered))
            found += own.get(True, [])
            if False in own:
                found.append(_whole_module(own[False], signatures))
        else:
            found += [finding for finding in same if not finding.node]
            operations = [(finding, finding.node) for finding in same if finding.node]
            found += map(_joined, _interleaved(_connected(operations)))
    return found


def _rehomed(finding: Finding, modules: ModuleMap) -> Finding:
    """Move a rewrite up to the module that holds all of it, and what came or went with a module
    up to that module."""
    first = finding.told[0]
    one = first.difference
    if first.is_rewrite and isinstance(first.evidence, Evaluated):
        home = first.evidence.home
        inner = relative(finding.module, home) if within(finding.module, home) else ""
        return replace(finding, module=home, inner=inner, title=REWRITTEN)
    if not first.is_real or finding.theme is not None:
        return finding
    if isinstance(one, d.Renumbered):  # Its module is the layer that came or went, if one did.
        if modules.added_root(one.module):
            return replace(finding, title=ADDED, order=Order.FORWARD)
        if modules.removed_root(one.module):
            return replace(finding, title=REMOVED, order=Order.FORWARD)
    if not isinstance(one, d.Added | d.Removed | d.TensorCameOrWent):
        return finding
    added = one.added if isinstance(one, d.TensorCameOrWent) else isinstance(one, d.Added)
    if not (root := (modules.added_root if added else modules.removed_root)(finding.module)):
        return finding
    inner, lines = relative(finding.module, root), finding.lines
    if inner and isinstance(one, d.TensorCameOrWent):
        lines = ((lines[0][0], f"{inner}.{lines[0][1]}"),)
    return replace(
        finding, module=root, lines=lines, inner=inner, title=ADDED if added else REMOVED
    )


def _whole_module(findings: list[Finding], signatures: Signatures) -> Finding:
    """Join all that came or went with one module, and tell each kind of operation once."""
    findings.sort(key=lambda finding: finding.order)
    kinds = group_by(findings, lambda f: (f.inner, signatures(f.told[0].difference))).values()
    lines = [line for same in kinds for line in repeated(same[0].lines, len(same))]
    if len(lines) > LONG_MODULE:
        tensors = sum(not finding.node for finding in findings)
        sizes = counts({"checkpoint tensor": tensors, "operation": len(findings) - tensors})
        lines.insert(0, (" ", sizes))
    return _merged(findings, lines)


def repeated(lines: tuple[Line, ...], times: int) -> tuple[Line, ...]:
    return lines if times == 1 else (*lines, (" ", f"({times:,} times)"))


def _connected(found: Sequence[tuple[Finding, d.NodeDifference]]) -> list[list[Finding]]:
    """Group the findings that touch each other: at one node, or through what came or went."""
    differing, groups = {end for _, one in found for end in one.ends}, Groups[Hashable]()
    for _, one in found if len(found) > 1 else ():
        groups.join(one, *one.ends, *_neighbours(one, differing))
    return list(group_by((f for f, _ in found), lambda f: groups.find(f.node)).values())


def _neighbours(one: d.NodeDifference, differing: Container[Hashable]) -> Iterator[Hashable]:
    """Yield the differing nodes that an added or removed one touches, and its matched readers.

    Through a reader, what was removed meets what was added in its place.
    """
    if len(one.ends) == 2:
        return
    side, index = one.ends[0]
    yield from ((side, at) for at in producers(one.node) if (side, at) in differing)
    for user in side.readers(index):
        if (side, user) in differing:
            yield side, user
        elif (pair := one.matching.pair_of(side, user)) is not None:
            yield "read by", one.matching, pair


def _interleaved(groups: Iterable[list[Finding]]) -> list[list[Finding]]:
    """Join the groups that run in the midst of each other, since neither can be told first."""
    found: list[list[Finding]] = []
    end = -math.inf
    for same in sorted(groups, key=lambda same: min(one.order for one in same)):
        orders = [one.order for one in same]
        if min(orders) < end:
            found[-1] += same
        else:
            found.append(same)
        end = max(end, *orders)
    return found


def _joined(same: list[Finding]) -> Finding:
    """Put the removed lines before the added ones, each in the order in which they run."""
    if len(same) == 1:
        return same[0]
    by_node: dict[tuple[bool, int], list[Line]] = defaultdict(list)
    for finding in same:
        assert finding.node
        for line in finding.lines:
            side, index = finding.node.ends[0 if line[0] == "-" else -1]
            by_node[side is finding.node.matching.new, side.order[index]].append(line)
    lines = [line for at in sorted(by_node) for line in _once(by_node[at])]
    return _merged(sorted(same, key=lambda finding: finding.order), lines)


def _once(lines: list[Line]) -> list[Line]:
    """Show a call once, even if both its arguments and its operands changed."""
    shown = {text for sign, text in lines if sign == "+"}
    kept = (line for line in dict.fromkeys(lines) if line[0] != " " or line[1] not in shown)
    return sorted(kept, key=lambda line: line[0] == " ")


def _merged(findings: list[Finding], lines: list[Line]) -> Finding:
    told = tuple(one for finding in findings for one in finding.told)
    source = next((finding.source for finding in findings if finding.source), None)
    return replace(findings[0], told=told, lines=tuple(lines), source=source)
