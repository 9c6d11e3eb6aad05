"""The picture of what changed: the nodes that differ, and their neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...diff import differences as d
from ...diff.compare import Comparison
from ...diff.evidence import Follows
from ...diff.judge import Status
from ...graph.model import Graph
from ...graph.modes import BACKWARD
from ...graph.node import Node
from ...graph.paths import lineage
from ..schema import Change
from ..wording.words import count
from .graph_scene import FORWARD
from .scene import Arrow, Box, Scene, box_of, call_of, reads

_MOST_MARKED = 40
_MOST_NEIGHBOURS = 60

#: Which graph a node is taken from ("old" only if the new one lacks it), and its name there.
Key = tuple[str, str]


def diff_scenes(comparison: Comparison, changes: Sequence[Change]) -> Iterator[tuple[str, Scene]]:
    """Yield the pictures of the forward and of the backward pass, if they differ, with titles."""
    judged = comparison.judged
    # With `backward=True` there is a second pair of graphs, which has a matching of its own.
    moved = (one.difference for one in judged if isinstance(one.difference, d.Moved))
    forward = [
        *comparison.real_in_forward(),
        *(m for m in moved if m.matching is comparison.matching),
    ]
    # A report leaves out a difference that only mirrors the forward pass, but the picture has it.
    # Both leave out one that another explains, and sizes that only went along with an operand's.
    backward = [
        one.difference
        for one in judged
        if isinstance(one.difference, d.NodeDifference)
        and BACKWARD in one.difference.node.modes
        and one.is_real
        and (one.status is not Status.EXPLAINED or one.evidence is Follows.FORWARD_PASS)
        and not one.difference.inherited
    ]
    for title, found in ((FORWARD, forward), ("The backward pass", backward)):
        if found:
            yield title, diff_scene(found, changes)


def diff_scene(found: Sequence[d.NodeDifference], changes: Sequence[Change]) -> Scene:
    """Draw some differences between the nodes of one pair of graphs."""
    old, new = (side.draft.graph for side in found[0].matching.sides)
    keys, styles = _keys_and_styles(found)
    before = {keys[node.name]: node for node in old.nodes}
    nodes = {("new", node.name): node for node in new.nodes}
    nodes |= {key: node for key, node in before.items() if key not in nodes}
    scene = Scene()
    was, now = _edges(old, keys), _edges(new, {node.name: ("new", node.name) for node in new.nodes})
    marked = [key for key in nodes if key in styles]
    drawn = _once(changes, marked, nodes) or marked
    if len(drawn) < len(marked):
        scene.caption.append("A change that repeats in several modules is drawn in the first.")
    shown = _with_neighbours(drawn, styles, list(now | was), scene.caption)
    ids = {key: f"n{number}" for number, key in enumerate(nodes) if key in shown}
    for key, name in ids.items():
        node, graph = nodes[key], old if key[0] == "old" else new
        scene.boxes[name] = box = box_of(graph, node)
        if key in styles:
            earlier = call_of(old, before[key]) if key in before else None
            scene.boxes[name] = _marked(box, styles[key], node.name, earlier, call_of(graph, node))
    for pair in filter(shown.issuperset, now | was):
        scene.arrows.append(_arrow(ids[pair[0]], ids[pair[1]], was.get(pair), now.get(pair)))
    return scene


def _keys_and_styles(found: Sequence[d.NodeDifference]) -> tuple[dict[str, Key], dict[Key, str]]:
    """Return the key of each old node's name, and the style of each node that differs."""
    matching = found[0].matching
    old, new = matching.sides
    removed = {one.node.name for one in found if one.new is None}
    edited = (one for one in found if one.old is not None and one.new is not None)
    styles = {("new", one.node.name): "edited" for one in edited}
    styles |= {("new", one.node.name): "added" for one in found if one.old is None}
    twins = {old.nodes[i].name: new.nodes[j].name for i, j in matching.to_new.items()}
    # A node without effect, such as a needless copy, is never matched. It is paired by its name.
    names = {node.name for node in new.draft.graph.nodes}
    unmatched = names.difference(twins.values(), (name for _, name in styles), removed)
    keys = {}
    for name in (node.name for node in old.draft.graph.nodes):
        twin = twins.get(name, name if name in unmatched else None)
        keys[name] = ("new", twin) if twin and twin in names else ("old", name)
    return keys, styles | {keys[name]: "removed" for name in removed if name in keys}


def _with_neighbours(
    drawn: list[Key], styles: dict[Key, str], edges: list[tuple[Key, Key]], caption: list[str]
) -> set[Key]:
    """Return as many of these nodes and of their neighbours as fit. The caption tells the rest."""
    if len(drawn) > _MOST_MARKED:
        caption.append(f"Not drawn: {count(len(drawn) - _MOST_MARKED, 'more changed operation')}.")
        drawn = _spread(drawn, styles)
    shown = set(drawn)
    touching = (pair for pair in edges if not shown.isdisjoint(pair))
    neighbours = list(dict.fromkeys(key for pair in touching for key in pair if key not in shown))
    if neighbours[_MOST_NEIGHBOURS:]:
        caption.append(f"Not drawn: {count(len(neighbours) - _MOST_NEIGHBOURS, 'more neighbour')}.")
    return shown.union(neighbours[:_MOST_NEIGHBOURS])


def _once(changes: Sequence[Change], marked: list[Key], nodes: dict[Key, Node]) -> list[Key]:
    """Keep the nodes in the first module of a change, and drop those in its repeats."""
    firsts = {change.modules[0] for change in changes if change.modules}
    repeats = {module for change in changes for module in change.modules[1:]} - firsts

    def is_repeat(module: str) -> bool:
        """The innermost module that a change names decides."""
        named = [path for path in lineage(module) if path in firsts or path in repeats]
        return bool(named) and named[-1] in repeats

    return [key for key in marked if not is_repeat(nodes[key].module)]


def _spread(drawn: list[Key], styles: dict[Key, str]) -> list[Key]:
    """Share the room between additions, removals and edits, earliest first."""
    seen = dict.fromkeys(styles.values(), 0)
    rank = {}
    for key in drawn:
        rank[key] = seen[styles[key]] = seen[styles[key]] + 1
    return sorted(drawn, key=rank.__getitem__)[:_MOST_MARKED]


def _edges(graph: Graph, keys: dict[str, Key]) -> dict[tuple[Key, Key], str]:
    return {
        (keys[graph.nodes[source].name], keys[node.name]): label
        for node in graph.nodes
        for source, label in reads(graph, node)
    }


def _marked(box: Box, style: str, name: str, was: str | None, now: str) -> Box:
    """`was` and `now` are the node's call in the old graph and in the new one."""
    lines = box.lines
    if style == "edited" and was and was != now:
        lines = (name, f"was: {was}", f"now: {now}", *lines[2:])
    word = {"added": "+ ADDED", "removed": "- REMOVED", "edited": "~ EDITED"}[style]
    return replace(box, lines=(f"{word}  {lines[0]}", *lines[1:]), style=style)


def _arrow(tail: str, head: str, was: str | None, now: str | None) -> Arrow:
    if now is None:
        return Arrow(tail, head, f"- {was}", "removed")
    if was is None:
        return Arrow(tail, head, f"+ {now}", "added")
    return Arrow(tail, head, now if was == now else f"{was} -> {now}")
