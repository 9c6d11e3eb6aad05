"""Says which differences of two joint graphs are news, and sums up the collectives."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from ..graph import ops
from ..graph.modes import BACKWARD, CUSTOM_BACKWARD, HOOK, RECOMPUTE
from ..graph.paths import common_parent, is_index, last_part, lineage
from ..graph.snapshot import Recording
from ..graph.tags import Flag, PartOf
from .match import Matching
from .modules import ModuleMap
from .policy import NOTED
from .result import Finding, count

_TITLES: dict[object, str] = {CUSTOM_BACKWARD: "in a custom backward", HOOK: "in a gradient hook"}
RELEASE_HINT = (
    "The forward graph is the same and only torch's own backward operations differ. The likely "
    "cause is another torch release or device than the snapshot was written with."
)
_RESPELLED = (
    "the same forward operations run as other ATen ones: another spelling, or another torch "
    "release or device"
)


def backward_findings(
    found: list[Finding], matching: Matching, forward: list[Finding], modules: ModuleMap
) -> tuple[list[Finding], list[str]]:
    """Keep what the user's own backward code does. Return it, and remarks on the rest.

    torch's own backward operations follow from the forward ones, so they are listed only if
    nothing else explains them.
    """
    touched = {finding.module for finding in forward if finding.kind not in NOTED}
    around = {above for module in touched for above in lineage(module)}
    resized = any(
        finding.key == "inputs" or finding.kind in ("shape", "dtype") for finding in forward
    )
    resharded = any(finding.kind == "sharding" for finding in forward)
    own: list[Finding] = []
    builtin: list[Finding] = []
    recomputed: list[Finding] = []
    derived: list[Finding] = []
    respelled: set[str] = set()
    for finding in found:
        sides = ((matching.new, finding.new), (matching.old, finding.old))
        node = next((side.nodes[index] for side, index in sides if index is not None), None)
        if node is None or finding.kind in NOTED or Flag.VALUE_DEPENDENT in node.tags:
            continue
        root = (modules.removed_root if finding.new is None else modules.added_root)(node.module)
        mirrors = finding.module in touched or root in around or (resized and finding.sizes_only)
        role = next((mode for mode in node.modes if mode in (*_TITLES, RECOMPUTE)), "")
        communicates = finding.kind == "sharding" and BACKWARD in node.modes
        finding = replace(finding, position=1 + finding.position / 2, old=None, new=None)
        if mirrors or not (role or (communicates and not resized and not resharded)):
            builtin.append(finding)
            if node.tagged(PartOf) or node.op == "accumulate":
                derived.append(finding)
                respelled.update([finding.module] * (BACKWARD not in node.modes))
        elif role == RECOMPUTE:
            recomputed += [finding] * (finding.lines[0][0] != " " and len(finding.lines) == 1)
        else:
            kind = "sharding" if communicates else "gradient"
            own.append(replace(finding, kind=kind, title=_TITLES.get(role, "in the backward pass")))
    own += _checkpointing(recomputed)
    if own or forward or not builtin:
        mirrored = [f"{count(len(builtin), 'difference')} in the joint graph, only mirroring this"]
        return own, mirrored * bool(builtin and (own or touched))
    # One forward operation that runs as other ATen ones has another backward too.
    if len(derived) == len(builtin) and all(f.module in respelled for f in derived):
        line = (" ", _RESPELLED)
        return [replace(f, kind="inert", lines=(line,), key=line) for f in builtin], []
    title = "in the backward pass"
    return [replace(finding, kind="gradient", title=title) for finding in builtin], [RELEASE_HINT]


def _checkpointing(findings: list[Finding]) -> list[Finding]:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        layers = [path for path in lineage(finding.module) if is_index(last_part(path))]
        groups[finding.lines[0][0], layers[0] if layers else ""].append(finding)
    found = []
    for (sign, _), group in groups.items():
        verb = "no longer recomputed" if sign == "-" else "now recomputed"
        work = count(len(group), "operation")
        text = f"activation checkpointing: {work} {verb} in the backward pass"
        home = common_parent(finding.module for finding in group)
        found.append(
            replace(group[0], kind="gradient", module=home, lines=((sign, text),), key=text)
        )
    return found


def _totals(graph: Recording) -> dict[tuple[str, str, int], tuple[int, int]]:
    calls: Counter[tuple[str, str, int]] = Counter()
    sizes: Counter[tuple[str, str, int]] = Counter()
    later = [node for node in graph.joint.nodes if BACKWARD in node.modes] if graph.joint else []
    for phase, nodes in (("forward", graph.forward.nodes), ("backward", later)):
        for c in (c for node in nodes if node.tags for c in ops.collectives(node)):
            calls[phase, c.name, c.group] += 1
            sizes[phase, c.name, c.group] += c.size or 0
    return {key: (calls[key], sizes[key]) for key in calls}


def collective_remarks(old: Recording, new: Recording) -> list[str]:
    before, after = _totals(old), _totals(new)
    remarks = []
    for key in before | after if before != after else ():
        sides = (totals.get(key, (0, 0)) for totals in (before, after))
        was, now = (f"{count(calls, 'call')}, {count(size, 'byte')}" for calls, size in sides)
        remarks.append(f"collectives, {key[0]} {key[1]} in a group of {key[2]}: {was} -> {now}")
    return remarks
