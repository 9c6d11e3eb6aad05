"""Cuts a graph into a chain wherever a single activation crosses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from ..errors import SettingsError, suggest
from . import ops
from .memory import Memory
from .model import Graph
from .paths import is_index, last_part, lineage, parent_of, within
from .types import tensors_in
from .values import Make, Ref, State, Value, items_of

#: What comes in and what is handed back belongs to no region.
_ENDS = ("input", "keep", "return")
_SIZES = ("Tensor.size", "torch.numel")


@dataclass(frozen=True)
class Region:
    """A link of the chain. A pipeline stage or a checkpoint segment can start at its input."""

    #: The names of its nodes, in order.
    nodes: tuple[str, ...]
    modules: tuple[str, ...]
    #: The activation that enters, and the one that leaves; None at the ends of the chain.
    input: str | None
    output: str | None
    #: The common values that it reads.
    common: tuple[str, ...]


def regions(graph: Graph, common: Iterable[str] | None = None) -> tuple[Region, ...]:
    nodes = graph.nodes
    shared = _common(graph, common)
    ends = dict(cuts(graph, shared))
    found: list[Region] = []
    members: list[int] = []
    entering = None
    for index, node in enumerate(nodes):
        if index not in shared and node.op not in _ENDS:
            members.append(index)
        if members and (index in ends or node.op == "return"):
            leaving = nodes[ends[index]].name if index in ends else None
            read = (r.index for m in members for r in ops.value_refs(nodes[m]) if r.index in shared)
            found.append(
                Region(
                    tuple(nodes[member].name for member in members),
                    tuple(dict.fromkeys(nodes[member].module for member in members)),
                    entering,
                    leaving,
                    tuple(nodes[at].name for at in dict.fromkeys(read)),
                )
            )
            members, entering = [], leaving
    return tuple(found)


def cuts(graph: Graph, shared: set[int] | None = None) -> list[tuple[int, int]]:
    """Return each cut as the node after which it lies, and the node whose result crosses."""
    nodes = graph.nodes
    shared = _common(graph, None) if shared is None else shared
    memory = Memory(nodes, graph.state, range(len(nodes)))
    last_write: dict[Hashable, int] = {
        memory.storage(operand): index
        for index, found in memory.writes.items()
        for operand in found
    }
    #: The results that are yet to be read, and which parts of each.
    live: dict[int, set[tuple[int, ...]]] = {}
    found: dict[int, int] = {}
    work_follows = False
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if index not in shared and node.op not in _ENDS:
            if work_follows and len(live) == 1:
                ((crossing, parts),) = live.items()
                overwritten = (
                    last_write and last_write.get(memory.storage(Ref(crossing)), 0) > index
                )
                if len(parts) == 1 and not overwritten and nodes[crossing].op != "input":
                    found.setdefault(crossing, index)  # A check on the value stays with it.
            work_follows = True
        live.pop(index, None)
        if node.op != "keep":
            for ref in _handed_back(node.args[0]) if node.op == "return" else node.operands:
                if type(ref) is Ref and ref.index not in shared:
                    live.setdefault(ref.index, set()).add(ref.item)
    return [(after, crossing) for crossing, after in reversed(found.items())]


def _handed_back(value: Value, depth: int = 0, objects: int = 0) -> list[Ref]:
    """Return an output's tensors, except a cache's: those stay with the stage that made them.

    A cache is an object within an object, or three containers deep as `(y, [(k, v), ...])` is.
    """
    if type(value) is Ref:
        return [value]
    objects += type(value) is Make and value.kind == "fields"
    if depth == 2 or objects == 2:
        return []
    return [ref for item in items_of(value) for ref in _handed_back(item, depth + 1, objects)]


def _common(graph: Graph, names: Iterable[str] | None) -> set[int]:
    """Return the nodes that block no cut: the named ones or ours, and what they alone feed."""
    nodes = graph.nodes
    seeds = _found(graph) if names is None else _named(graph, names)
    shared: set[int] = set()
    fixed: set[int] = set()  # Depend on no input.
    weights = {path for path, entry in graph.state.items() if entry.kind != "const"}
    learned: set[int] = set()  # Derive from weights alone.
    for index, node in enumerate(nodes[:-1]):
        for operand in node.operands:
            if type(operand) is Ref and operand.index not in shared:
                if index in seeds or node.op in _SIZES:
                    shared.add(index)
                break
        else:
            refs = [ref.index for ref in ops.value_refs(node)]
            held = [o.path for o in node.operands if type(o) is State]
            applies_weights = not (weights.isdisjoint(held) and learned.isdisjoint(refs))
            if node.op != "input" and fixed.issuperset(refs):
                fixed.add(index)
                learned.update([index] * applies_weights)
            derived = node.op != "input" and not applies_weights
            if index in seeds or index in fixed or derived or node.op in _SIZES:
                shared.add(index)
    return shared


def _named(graph: Graph, names: Iterable[str]) -> set[int]:
    by_name: dict[str, list[int]] = defaultdict(list)
    for index, node in enumerate(graph.nodes[:-1]):
        for name in dict.fromkeys([node.name, *lineage(node.module)]):
            by_name[name].append(index)
        if node.op == "input":
            by_name[node.args[0]].append(index)
    seeds: set[int] = set()
    for name in [names] if isinstance(names, str) else names:
        if name not in by_name:
            raise SettingsError(
                f"common value {name!r} is no input, node or module of this graph. "
                + suggest(name, by_name)
            )
        seeds.update(by_name[name])
    return seeds


def _found(graph: Graph) -> set[int]:
    """Return integer and boolean inputs, and the values that block after block reads."""
    nodes = graph.nodes
    readers: dict[int, set[str]] = defaultdict(set)
    for node in nodes[:-1]:
        for operand in node.operands:
            if type(operand) is Ref:
                readers[operand.index].add(node.module)
    inputs = [index for index, node in enumerate(nodes) if node.op == "input"]
    floats = [i for i in inputs if any(t.differentiable for t in tensors_in(nodes[i].type))]
    seeds = {index for index in inputs if index not in floats}
    side = [index for index in floats if index != inputs[0]]
    seeds.update(i for i in side if len(readers[i]) > 1 and _read_again_later(graph, i))
    seeds.update(_cached(graph, {i: list(map(_blocks, readers[i])) for i in side}))
    #: By stack, the values that several of its blocks read, and how many blocks that accounts for.
    spread: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for index, modules in readers.items():
        if len(modules) < 2:
            continue
        own = _blocks(nodes[index].module)
        if len(reading := {b for module in modules for b in _blocks(module)}.difference(own)) > 1:
            for stack, count in Counter(map(parent_of, reading)).items():
                if count > 1:
                    spread[stack].append((index, count + (stack in map(parent_of, own))))
    running = {node.module for node in nodes[:-1]} if spread else ()
    sizes = Counter(map(parent_of, {block for module in running for block in _blocks(module)}))
    whole = {stack for stack, its in spread.items() if any(n == sizes[stack] for _, n in its)}
    # Parallel branches, such as experts, all read their input too, but form no chain.
    for stack in _chains(graph, whole):
        seeds.update(index for index, count in spread[stack] if count == sizes[stack])
    return seeds


@lru_cache(maxsize=1024)
def _blocks(module: str) -> tuple[str, ...]:
    return tuple([path for path in lineage(module) if is_index(last_part(path))])


def _chains(graph: Graph, stacks: set[str]) -> set[str]:
    """Return those of the stacks in which one block reads what another has computed."""
    #: For each node, the last block upstream of it in each stack.
    upstream: list[dict[str, str]] = []
    chains: set[str] = set()
    for node in graph.nodes[:-1]:
        if chains >= stacks:
            break
        last: dict[str, str] = {}
        for ref in ops.value_refs(node):
            last.update(upstream[ref.index])
        for block in _blocks(node.module):
            stack = parent_of(block)
            chains.update([stack] * (last.get(stack, block) != block))
            last[stack] = block
        above = set(lineage(node.module))
        upstream.append({s: b for s, b in last.items() if parent_of(s) in above or "." not in s})
    return chains & stacks


def _read_again_later(graph: Graph, value: int) -> bool:
    """Whether one module after another uses an input in the same way, as blocks do a mask."""
    behind: dict[int, frozenset[tuple[str, str]]] = {}
    for index, node in enumerate(graph.nodes):
        refs = [ref.index for ref in ops.value_refs(node)]
        uses = frozenset[tuple[str, str]]().union(*(behind[ref] for ref in refs))
        if value in refs:
            earlier = (module for op, module in uses if op == node.op)
            if any(not within(m, node.module) and not within(node.module, m) for m in earlier):
                return True
            uses |= {(node.op, node.module)}
        behind[index] = uses
    return False


def _cached(graph: Graph, reading: dict[int, list[tuple[str, ...]]]) -> list[int]:
    """Return the tensors of an argument that holds some for each block, as a KV cache does.

    `reading` has, for each input, the blocks around each module that reads it.
    """
    homes: dict[str, dict[int, str]] = defaultdict(dict)
    for index, around in reading.items():
        if around and all(around) and len({blocks[-1] for blocks in around}) == 1:
            homes[graph.nodes[index].args[0]][index] = around[0][-1]
    return [index for held in homes.values() if len(set(held.values())) > 1 for index in held]
