"""Splits a graph into a chain of regions, at each point that only one activation crosses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache

from ..errors import SettingsError, suggest
from .memory import Memory
from .model import Graph
from .paths import is_index, last_part, lineage, parent_of, within
from .traversal import producers
from .types import tensors_in
from .values import Make, Ref, State, Value, items_of

#: Inputs and outputs belong to no region.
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
    #: The common values that it reads: those, such as masks, that any region may be given.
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
            read = (at for member in members for at in producers(nodes[member]) if at in shared)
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
    """Return each cut as (the node that it follows, the node whose result crosses it)."""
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
            for ref in _outputs(node.args[0]) if node.op == "return" else node.operands:
                if type(ref) is Ref and ref.index not in shared:
                    live.setdefault(ref.index, set()).add(ref.item)
    return [(after, crossing) for crossing, after in reversed(found.items())]


def _outputs(value: Value, depth: int = 0, objects: int = 0) -> list[Ref]:
    """Return an output's tensors, except a cache's: those stay with the stage that made them.

    A cache is an object within an object, or three containers deep as `(y, [(k, v), ...])` is.
    """
    if type(value) is Ref:
        return [value]
    objects += type(value) is Make and value.kind == "fields"
    if depth == 2 or objects == 2:
        return []
    return [ref for item in items_of(value) for ref in _outputs(item, depth + 1, objects)]


def _common(graph: Graph, names: Iterable[str] | None) -> set[int]:
    """Return the nodes that block no cut, since any stage could be given or compute them.

    Those are the named or the found ones, sizes, what depends on no input, and what is computed
    from common values without weights.
    """
    seeds = _common_by_default(graph) if names is None else _named(graph, names)
    weights = {State(path) for path, entry in graph.state.items() if entry.kind != "const"}
    shared: set[int] = set()
    fixed: set[int] = set()  # Depend on no input.
    learned: set[int] = set()  # Depend on no input, and on weights.
    for index, node in enumerate(graph.nodes[:-1]):
        sources = producers(node)
        if index in seeds or node.op in _SIZES:
            shared.add(index)
        if node.op == "input" or not shared.issuperset(sources):
            continue
        reads_weights = not (weights.isdisjoint(node.operands) and learned.isdisjoint(sources))
        if fixed.issuperset(sources):
            fixed.add(index)
            if reads_weights:
                learned.add(index)
        if index in fixed or not reads_weights:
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


def _common_by_default(graph: Graph) -> set[int]:
    """Return the inputs that are no activations, and the values that block after block reads."""
    readers: dict[int, set[str]] = defaultdict(set)
    for node in graph.nodes[:-1]:
        for source in producers(node):
            readers[source].add(node.module)
    return _side_inputs(graph, readers) | _read_by_whole_stack(graph, readers)


def _side_inputs(graph: Graph, readers: dict[int, set[str]]) -> set[int]:
    """Return integer and boolean inputs, and the float ones that act as masks or as a cache."""
    nodes = graph.nodes
    inputs = [index for index, node in enumerate(nodes) if node.op == "input"]
    floats = {i for i in inputs if any(t.differentiable for t in tensors_in(nodes[i].type))}
    others = [index for index in inputs[1:] if index in floats]
    masks = [i for i in others if len(readers[i]) > 1 and _read_again_later(graph, i)]
    cached = _cached(graph, {i: list(map(_blocks, readers[i])) for i in others})
    return {*masks, *cached} | (set(inputs) - floats)


def _read_by_whole_stack(graph: Graph, readers: dict[int, set[str]]) -> set[int]:
    """Return the values that every block of a stack reads, except the block that computes them."""
    running = {node.module for node in graph.nodes[:-1]}
    sizes = Counter(map(parent_of, {block for module in running for block in _blocks(module)}))
    by_stack: dict[str, set[int]] = defaultdict(set)
    for index, modules in readers.items():
        if len(modules) < 2:
            continue
        own = _blocks(graph.nodes[index].module)
        reading = {block for module in modules for block in _blocks(module)}.difference(own)
        for stack, count in Counter(map(parent_of, reading)).items():
            if count > 1 and count + (stack in map(parent_of, own)) == sizes[stack]:
                by_stack[stack].add(index)
    # Parallel branches, such as experts, all read their input too, but form no chain.
    return {index for stack in _chains(graph, set(by_stack)) for index in by_stack[stack]}


@lru_cache(maxsize=1024)
def _blocks(module: str) -> tuple[str, ...]:
    """Return the numbered modules around a module, such as "layers.3" of the stack "layers"."""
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
        for source in producers(node):
            last.update(upstream[source])
        for block in _blocks(node.module):
            stack = parent_of(block)
            if last.get(stack, block) != block:
                chains.add(stack)
            last[stack] = block
        above = set(lineage(node.module))
        upstream.append({s: b for s, b in last.items() if parent_of(s) in above or "." not in s})
    return chains & stacks


def _read_again_later(graph: Graph, value: int) -> bool:
    """Whether one module after another uses an input in the same way, as blocks do a mask."""
    behind: dict[int, frozenset[tuple[str, str]]] = {}
    for index, node in enumerate(graph.nodes):
        refs = producers(node)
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
