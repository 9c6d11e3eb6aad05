"""One graph as lines of text: its flat code, its regions, and what a reader should know."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...graph.model import Graph
from ...graph.paths import common_parent, covers, fold, lineage
from ...graph.regions import regions as regions_of
from ...graph.snapshot import Snapshot
from ...graph.types import type_text
from ...text.write import flat_code
from ..pictures.graph_scene import unreached
from ..wording.uncovered import blind_spots
from ..wording.words import count, listed


def _inside(module: str, focus: Sequence[str]) -> bool:
    return not focus or covers(module, focus)


def _flat(graph: Graph, focus: Sequence[str]) -> list[str]:
    rows = zip(graph.nodes, flat_code(graph))
    return [line for node, line in rows if _inside(node.module, focus)]


def flat(snapshot: Snapshot, focus: Sequence[str] = ()) -> list[str]:
    lines = _flat(snapshot.graph, focus)
    if joint := snapshot.main.joint:
        lines += ["", "# The forward and backward passes, as ATen operations", *_flat(joint, focus)]
    return lines


def notes(snapshot: Snapshot, focus: Sequence[str] = ()) -> list[str]:
    held = snapshot.options.focus
    lines = [f"the snapshot holds only {', '.join(held)}"] if held else []
    if joint := snapshot.main.joint:
        sums = [n for n in joint.nodes if n.op == "accumulate" and _inside(n.module, focus)]
        places = fold(dict.fromkeys(node.module or "(model)" for node in sums))
        lines.append("the backward pass is stored")
        if places:
            lines.append(f"gradients accumulate in {', '.join(places)}")
    if missed := unreached(snapshot.graph, focus):
        lines.append(f"no gradient reaches {', '.join(missed)}")
    return lines + blind_spots(snapshot)


def regions(graph: Graph, common: Sequence[str] | None, focus: Sequence[str] = ()) -> list[str]:
    found = regions_of(graph, common)
    types = {node.name: node.type for node in graph.nodes}
    sizes = Counter(path for node in graph.nodes for path in lineage(node.module))
    lines = [f"{count(len(found), 'region')}, {count(max(len(found) - 1, 0), 'cut')}"]
    if shared := Counter(name for region in found for name in region.common):
        names = [name for name, _ in shared.most_common()]
        lines.append(f"common values, which block no cut: {listed(fold(names), 8)}")
    lines.append("")
    for number, region in enumerate(found, 1):
        if any(_inside(module, focus) for module in region.modules):
            size = count(len(region.nodes), "operation")
            place = _place(region.modules, sizes, len(region.nodes))
            lines.append(f"{number:>4}  {place}  ({size})")
            if region.output:
                lines.append(f"      --- {region.output}: {type_text(types[region.output])}")
    return lines


def _place(modules: Sequence[str], sizes: Counter[str], size: int) -> str:
    """Name a region after the module that holds it, or after its children if it holds more."""
    home = common_parent(modules)
    depth = len(lineage(home))
    children = [chain[depth] for chain in map(lineage, modules) if len(chain) > depth]
    if not children or (home and sizes[home] == size):
        return home or "(model)"
    return listed(fold(children), 4)
