"""The picture of one graph, or of some of its modules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from ...graph.model import Graph
from ...graph.modes import BACKWARD
from ...graph.node import Node
from ...graph.ops import GAPS
from ...graph.paths import (
    common_parent,
    covers,
    fold,
    is_index,
    last_part,
    lineage,
    matches,
    parent_of,
    without_indices,
)
from ...graph.snapshot import Recording, Snapshot
from ..wording.uncovered import blind_spots
from ..wording.words import count, listed
from .scene import Arrow, Box, Scene, box_of, reads

#: Graphviz takes seconds for this many boxes, and hours for 10,000.
MOST_BOXES = 300
_MOST_NOTES = 20
_MOST_TYPES = 3
FORWARD = "The forward pass"


def passes_of(snapshot: Snapshot) -> list[tuple[str, Graph]]:
    """Return the graphs of the first recording, each under its title."""
    found = [(FORWARD, snapshot.graph)]
    if joint := snapshot.main.joint:
        found.append(("The forward and backward passes, as ATen operations", joint))
    return found


def graph_scene(graph: Graph, focus: Sequence[str] = (), most: int | None = MOST_BOXES) -> Scene:
    """Return the picture of a graph. Beyond `most` operations, whole modules are one box."""
    nodes, scene = graph.nodes, Scene()
    chosen = {m: not focus or covers(m, focus) for m in {n.module for n in nodes}}
    inside = [index for index, node in enumerate(nodes) if chosen[node.module]]
    two_passes = any(BACKWARD in node.modes for node in nodes)
    units = _units(nodes, inside, most) if most else [[index] for index in inside]
    owner: dict[int, str] = {}
    for unit in units:
        key, first = f"n{unit[0]}", nodes[unit[0]]
        box = box_of(graph, first) if len(unit) == 1 else _folded([nodes[i] for i in unit])
        if two_passes and first.op != "return":
            side = "backward pass" if BACKWARD in first.modes else "forward pass"
            box = replace(box, frames=(side, *(f"{path}, {side}" for path in box.frames)))
        scene.boxes[key] = box
        owner.update(dict.fromkeys(unit, key))
    if len(units) < len(inside):
        scene.caption.append(
            f"{count(len(inside), 'operation')} are folded into {len(units):,} boxes. "
            "Open a module with --focus MODULE; --format dot has every operation."
        )
    _connect(graph, owner, scene, most)
    if two_passes:
        scene.caption.append("A dashed arrow is a value saved for the backward pass.")
    _notes(graph, focus, scene)
    return scene


def unreached(graph: Graph, focus: Sequence[str] = ()) -> list[str]:
    """Return the trainable parameters that get no gradient, as patterns."""
    rows = graph.state.items()
    return fold(p for p, entry in rows if entry.unreached and (not focus or matches(p, focus)))


def _units(nodes: Sequence[Node], inside: list[int], most: int) -> list[list[int]]:
    """Open modules from the top while there is room, and of each stack only the first layer."""
    if len(inside) <= most:
        return [[index] for index in inside]
    chains = {module: lineage(module) for module in {node.module for node in nodes}}
    queue = _split(nodes, chains, inside, 0)
    units, opened = [], set()
    total = len(queue)
    for depth, members in queue:
        first = nodes[members[0]]
        if len(members) > 1:
            kind = BACKWARD in first.modes, without_indices(chains[first.module][depth - 1])
            parts = _split(nodes, chains, members, depth)
            size = len(_stacked(nodes, [part for _, part in parts])) + 1
            # One box that stands for most of the graph would show nothing.
            if len(members) * 2 > len(inside) or (kind not in opened and total + size < most):
                opened.add(kind)
                total += size - 1
                queue += parts
                continue
        units.append(members)
    units = _stacked(nodes, sorted(units))
    step = -(-len(units) // most)
    runs = (units[at : at + step] for at in range(0, len(units), step))
    return [[index for unit in run for index in unit] for run in runs]


def _stacked(nodes: Sequence[Node], units: list[list[int]]) -> list[list[int]]:
    """Make one box of the closed layers of a stack that follow each other."""

    def stack_of(unit: list[int]) -> object:
        module = common_parent(nodes[index].module for index in unit)
        is_layer = len(unit) > 1 and is_index(last_part(module))
        return (parent_of(module), BACKWARD in nodes[unit[0]].modes) if is_layer else unit[0]

    return [[index for unit in run for index in unit] for _, run in groupby(units, stack_of)]


def _split(
    nodes: Sequence[Node], chains: dict[str, list[str]], members: list[int], depth: int
) -> list[tuple[int, list[int]]]:
    """Open a module at `depth`: return a part for each child and pass, and for each own node."""
    parts: dict[object, list[int]] = defaultdict(list)
    for index in members:
        chain = chains[nodes[index].module]
        key = (BACKWARD in nodes[index].modes, chain[depth]) if depth < len(chain) else index
        parts[key].append(index)
    return [(depth + 1, part) for part in parts.values()]


def _folded(nodes: list[Node]) -> Box:
    module = common_parent(node.module for node in nodes)
    above = lineage(module)
    children = fold({[*lineage(node.module), module][len(above)] for node in nodes})
    if len(children) == 1 and children != [module]:
        title = children[0]
    elif module:
        title, above = module, above[:-1]
    else:
        title = f"{nodes[0].name} to {nodes[-1].name}"
    lines = [title, count(len(nodes), "operation")]
    if sums := sum(node.op == "accumulate" for node in nodes):
        lines.append(f"(+) gradients accumulate in {count(sums, 'place')}")
    if gaps := sum(node.op in GAPS for node in nodes):
        lines.append(count(gaps, "GAP"))
    return Box(tuple(lines), "folded", tuple(above))


def _connect(graph: Graph, owner: dict[int, str], scene: Scene, most: int | None) -> None:
    """Add the arrows, and a boundary box for each neighbour outside the focus."""
    nodes = graph.nodes
    labels: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    neighbours: set[int] = set()

    def key(index: int) -> str:
        if index in owner:
            return owner[index]
        if most and index not in neighbours and len(neighbours) >= most // 3:
            scene.boxes["others"] = Box(("boundary", "further neighbours"), "boundary")
            return "others"
        neighbours.add(index)
        scene.boxes[f"n{index}"] = Box(("boundary", nodes[index].name), "boundary")
        return f"n{index}"

    for index, node in enumerate(nodes):
        for source, label in reads(graph, node):
            if owner.get(source) != owner.get(index):
                saved = BACKWARD in node.modes and BACKWARD not in nodes[source].modes
                labels[key(source), key(index), "saved" if saved else "value"][label] = None
    for (tail, head, style), types in labels.items():
        scene.arrows.append(Arrow(tail, head, listed(list(types), _MOST_TYPES), style))


def _notes(graph: Graph, focus: Sequence[str], scene: Scene) -> None:
    notes = {
        "no gradient reaches": unreached(graph, focus),
        "not covered by the gate": blind_spots(Snapshot((Recording(graph),))),
    }
    for title, lines in notes.items():
        if lines[_MOST_NOTES:]:
            lines[_MOST_NOTES:] = [f"and {len(lines) - _MOST_NOTES:,} more"]
        if lines:
            scene.boxes[f"note{len(scene.boxes)}"] = Box((title, *lines), "note")
