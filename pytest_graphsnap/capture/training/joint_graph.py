"""Finishes a recorded joint graph: names, accumulation, DDP's buckets and module calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...canonical.form import canonicalize
from ...graph import ops
from ...graph.model import Graph
from ...graph.modes import BACKWARD
from ...graph.node import Node
from ...graph.paths import is_index, last_part, lineage, parent_of, within
from ...graph.tags import Collective, Flag, GradientOf, HookStep, PartOf, Tag
from ...graph.traversal import producers
from ...graph.types import Type, tensors_in
from ...graph.values import Make, Ref, State, Value, keyed
from ..distributed import wrappers
from ..tape.call_grouper import CallGrouper
from ..tape.tape import Tape
from .joint_tape import JointTape


def joint_graph(joint: JointTape, recorded: Tape, forward: Graph) -> Graph:
    """Return the canonical joint graph, whose nodes are named after those of `forward`."""
    canonical = {node.uid: node for node in forward.nodes if node.op not in ops.CHECKS}
    nodes = tuple(_finished(joint, recorded, canonical))
    graph = canonicalize(Graph(nodes, forward.arguments, joint.holdings.state))
    return canonicalize(_named_gradients(graph))


def note_unreached(joint: JointTape) -> None:
    """Mark the trainable parameters that got no gradient."""
    state = joint.holdings.state
    reached = {key.path for key in joint.gradients if isinstance(key, State)}
    for path, entry in state.items():
        if entry.kind == "param" and not entry.frozen and (entry.tied or path) not in reached:
            state[path] = replace(entry, unreached=True)


def _finished(joint: JointTape, recorded: Tape, forward: Mapping[Any, Node]) -> list[Node]:
    """Return the finished nodes. `forward` maps recorded indices to canonical forward nodes."""
    nodes, inputs = joint.nodes, {}
    sinks: dict[int, Node] = {}
    last = {joint.places[key]: (key, value) for key, value in joint.gradients.items()}
    for place, (key, value) in (joint.spent | last).items():
        if isinstance(key, State) and isinstance(value, Ref):
            module = parent_of(key.path)
            sinks[place] = Node("gradient", (key, value), {}, None, module, (), (BACKWARD,))
        elif isinstance(key, Ref) and nodes[key.index].op == "input":
            inputs[".".join(map(_step_text, nodes[key.index].args))] = value
    _tag_origins(joint, forward, _value_dependent(recorded))
    _merge_sums(nodes)
    if wrappers.replicas(joint.holdings):
        _merge_buckets(nodes, joint.hook_steps)
    grouper = CallGrouper(_own_functions(recorded.nodes))
    for index, node in enumerate(nodes):
        if sink := sinks.get(index):
            calls = nodes[sink.args[1].index].calls
            around = tuple(call for call in calls if within(sink.module, call[0]))
            nodes[index] = replace(sink, calls=around)
        elif node.op != "unused":
            nodes[index] = replace(node, calls=grouper.calls(node))
    return [*nodes, Node("return", (keyed("dict", sorted(inputs.items())),), {})]


def _tag_origins(joint: JointTape, forward: Mapping[Any, Node], varying: set[int]) -> None:
    """Tag each node with the forward node that it is part of, or computes the gradient of."""
    nodes = joint.nodes
    for index, node in enumerate(nodes):
        if node.op in ("input", "collective", "unused"):
            continue
        made_by, gradient_of = joint.origin.get(index), joint.gradient_of.get(index)
        origin, target = forward.get(made_by), forward.get(gradient_of)
        own = origin and origin.module == node.module
        tags: list[Tag] = [PartOf(origin.local_name)] if origin and own else []
        if target and node.dtype:
            tags.append(GradientOf(target.local_name))
        if made_by in varying:
            tags.append(Flag.VALUE_DEPENDENT)
        if tags:
            nodes[index] = replace(node, tags=(*node.tags, *tags))


def _value_dependent(tape: Tape) -> set[int]:
    """Return the forward nodes whose ATen operations have sizes or numbers of this run baked in."""

    def varies(result: Type) -> bool:
        return isinstance(result, str) or any(not t.static for t in tensors_in(result))

    return {
        index
        for index, node in enumerate(tape.nodes)
        if varies(node.type) or any(varies(tape.nodes[at].type) for at in producers(node))
    }


def _own_functions(forward: list[Node]) -> set[str]:
    """Return the modules that get a function each.

    One around a stack of layers does not: every value saved for the backward pass would have to
    go through it, on one endless line.
    """
    called = {path for calls in {node.calls for node in forward} for path, _ in calls}
    stacked = {path for path in called if any(map(is_index, path.split(".")))}
    around = {above for path in stacked for above in lineage(path)} - stacked
    return called - around


def _named_gradients(graph: Graph) -> Graph:
    """Name each parameter's gradient after the parameter."""
    nodes = list(graph.nodes)
    for sink in (node for node in graph.nodes if node.op == "gradient"):
        parameter, value = sink.args
        if not value.item:
            tags: list[Tag] = [t for t in nodes[value.index].tags if type(t) is not GradientOf]
            tags.append(GradientOf(last_part(parameter.path)))
            nodes[value.index] = replace(nodes[value.index], tags=tuple(tags))
    return replace(graph, nodes=tuple(nodes))


def _step_text(step: Value) -> str:
    return str(step.items[0] if isinstance(step, Make) else step)


def _merge_sums(nodes: list[Node]) -> None:
    """Make one sum of each chain, whose order follows that of unrelated forward statements."""
    uses = Counter(at for node in nodes for at in producers(node))
    for index, node in enumerate(nodes):
        if node.op == "accumulate":
            parts: list[Value] = []
            for arg in node.args:
                inner = nodes[arg.index] if isinstance(arg, Ref) and uses[arg.index] == 1 else None
                parts += inner.args if inner and inner.op == "accumulate" else [arg]
            nodes[index] = node.calling("accumulate", *parts)


def _merge_buckets(nodes: list[Node], hook_steps: Iterable[HookStep]) -> None:
    """Replace DDP's buckets by one collective of their total, since it regroups them later."""
    totals: Counter[tuple[str, int]] = Counter()
    last: dict[tuple[str, int], int] = {}
    details: dict[Tag, None] = {}
    for index, node in enumerate(nodes):
        if node.op == "collective" and BACKWARD in node.modes:
            (bucket,) = ops.collectives(node)
            totals[bucket.name, bucket.group] += bucket.size or 0
            last[bucket.name, bucket.group] = index
            details.update(dict.fromkeys(node.tags[1:]))
            nodes[index] = replace(node, op="bucket", tags=())
    for (name, group), index in last.items():
        tag = Collective(name, group, totals[name, group])
        nodes[index] = replace(
            nodes[index], op="collective", tags=(tag, *details, *hook_steps), module=""
        )
