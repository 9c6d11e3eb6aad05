"""The picture of what changed: the nodes that differ, and their neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from ...graph.model import Graph
from ...graph.node import Node
from ...graph.paths import lineage
from ..verdict import Change, View
from ..wording.words import count
from .scene import Arrow, Box, Scene, box_of, call_of, reads

_MOST_MARKED = 40
_MOST_NEIGHBOURS = 60

#: Which graph a node is taken from ("old" only if the new one lacks it), and its name there.
Key = tuple[str, str]


def diff_scene(view: View, changes: Sequence[Change]) -> Scene | None:
    """Return None if no operation differs."""
    old, new, marks = view.old, view.new, view.marks
    nodes: dict[Key, Node] = {("new", node.name): node for node in new.nodes}
    taken = {*marks.renamed.values(), *marks.added}
    keys: dict[str, Key] = {}
    before: dict[Key, Node] = {}
    for node in old.nodes:
        # What the diff sets aside as inert has no counterpart on record, but keeps its name.
        idle = node.name not in marks.removed and node.name not in taken
        twin = marks.renamed.get(node.name, node.name if idle else "")
        key = keys[node.name] = ("new", twin) if ("new", twin) in nodes else ("old", node.name)
        nodes.setdefault(key, node)
        before[key] = node
    styles: dict[Key, str] = {("new", name): "added" for name in marks.added}
    styles |= {("new", name): "edited" for name in marks.edited}
    styles |= {keys[name]: "removed" for name in marks.removed if name in keys}
    marked = [key for key in nodes if key in styles]
    if not marked:
        return None
    scene = Scene()
    drawn = _once(changes, marked, nodes) or marked
    if len(drawn) < len(marked):
        scene.caption.append("A change that repeats in several modules is drawn in the first.")
    if len(drawn) > _MOST_MARKED:
        left = count(len(drawn) - _MOST_MARKED, "more operation")
        scene.caption.append(f"Not drawn: {left} that differ.")
        drawn = _spread(drawn, styles)
    was = _edges(old, keys)
    now = _edges(new, {node.name: ("new", node.name) for node in new.nodes})
    shown = set(drawn)
    touching = (pair for pair in now | was if not shown.isdisjoint(pair))
    neighbours = dict.fromkeys(key for pair in touching for key in pair if key not in shown)
    if len(neighbours) > _MOST_NEIGHBOURS:
        left = count(len(neighbours) - _MOST_NEIGHBOURS, "more neighbour")
        scene.caption.append(f"Not drawn: {left}.")
    shown.update(islice(neighbours, _MOST_NEIGHBOURS))
    ids = {key: f"n{number}" for number, key in enumerate(nodes) if key in shown}
    for key, name in ids.items():
        scene.boxes[name] = _box(view, key, nodes[key], before.get(key), styles.get(key, ""))
    for pair in now | was:
        if shown.issuperset(pair):
            scene.arrows.append(_arrow(ids[pair[0]], ids[pair[1]], was.get(pair), now.get(pair)))
    return scene


def _once(changes: Sequence[Change], marked: list[Key], nodes: dict[Key, Node]) -> list[Key]:
    """Keep the nodes in the first module of a change, and drop those in its repeats."""
    firsts = {change.modules[0] for change in changes if change.modules}
    repeats = {module for change in changes for module in change.modules[1:]} - firsts
    return [
        key
        for key in marked
        if nodes[key].module in firsts or repeats.isdisjoint(lineage(nodes[key].module))
    ]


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


def _box(view: View, key: Key, node: Node, before: Node | None, style: str) -> Box:
    box = box_of(view.old if key[0] == "old" else view.new, node)
    if not style:
        return box
    lines = box.lines
    if style == "edited" and before and call_of(view.old, before) != call_of(view.new, node):
        calls = f"was: {call_of(view.old, before)}", f"now: {call_of(view.new, node)}"
        lines = (node.name, *calls, *lines[2:])
    word = {"added": "+ ADDED", "removed": "- REMOVED", "edited": "~ EDITED"}[style]
    return replace(box, lines=(f"{word}  {lines[0]}", *lines[1:]), style=style)


def _arrow(tail: str, head: str, was: str | None, now: str | None) -> Arrow:
    if now is None:
        return Arrow(tail, head, f"- {was}", "removed")
    if was is None:
        return Arrow(tail, head, f"+ {now}", "added")
    return Arrow(tail, head, now if was == now else f"{was} -> {now}")
