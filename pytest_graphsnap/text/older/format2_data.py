"""Format 2 wrote data out. This takes out of such a file what a newer one has as placeholders."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from ...canonical.step_events import canonical_step
from ...graph.digest import Digest
from ...graph.model import Argument, Graph
from ...graph.node import Node
from ...graph.placeholders import (
    DATA,
    TOKENS_READ,
    UNKNOWN_ORIGIN,
    fingerprinted,
    holds_placeholder,
    is_placeholder,
)
from ...graph.snapshot import Recording
from ...graph.step import Event, Group, Step
from ...graph.tags import Flag
from ...graph.traversal import producers, without
from ...graph.types import Type
from ...graph.values import Make, Ref, Value, items_of

Row = TypeVar("Row", Event, Group)
#: In the text of a call's arguments: `(data)`, `(data["row"])` or `(data.row)`.
_PLACEHOLDER = re.compile(r"\(data[)\[.]")


def without_data(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Return both without the data that only `old` holds, so that an unchanged model is equal.

    Data may be in the graphs, a step's settings, an ignored module's arguments, and the state.
    """
    forward, old_forward = _without_data(new.forward, old.forward)
    new, old = replace(new, forward=forward), replace(old, forward=old_forward)
    if new.joint and old.joint:
        joint, old_joint = _without_data(new.joint, old.joint)
        new, old = replace(new, joint=joint), replace(old, joint=old_joint)
    if new.step and old.step:
        rows: list[Event | Group] = [*new.step.groups, *new.step.events]
        if keys := {k for row in rows for k, v in row.settings.items() if holds_placeholder(v)}:
            new = replace(new, step=_without_settings(new.step, keys))
            old = replace(old, step=_without_settings(old.step, keys))
    if new.measures.calls and old.measures.calls:
        calls = {**old.measures.calls}
        for path, called in new.measures.calls.items():
            if path in calls and _PLACEHOLDER.search(called.arguments):
                calls[path] = replace(calls[path], arguments=called.arguments)
        old = replace(old, measures=replace(old.measures, calls=calls))
    loaded = [path for path, entry in new.state.items() if entry.digest == Digest("scratch")]
    if blank := {
        p: replace(old.state[p], digest=Digest("scratch")) for p in loaded if p in old.state
    }:
        old = old.with_state({**old.state, **blank})
    return new, old


def _without_data(new: Graph, old: Graph) -> tuple[Graph, Graph]:
    for step in (_without_batches, _without_token_values, _without_keys):
        new, old = step(new, old)
    return new, _with_placeholders(_with_fingerprints(old, new), new)


def _without_batches(new: Graph, old: Graph) -> tuple[Graph, Graph]:
    """Replace each loaded batch by an input. In `old`, a batch is a constant that `new` lacks.

    Nothing says which constant became which input, so all of one type become the same one.
    """
    loaded = [node for node in new.nodes if Flag.DATA in node.tags]
    if not loaded:
        return new, old
    names: dict[Type, str] = {node.type: f"data {at}" for at, node in enumerate(loaded)}
    constants = {node.args for node in new.nodes if _is_constant(node)}
    hashed = {node.args for node in new.nodes if node.args[:1] == (UNKNOWN_ORIGIN,)}

    def is_lost(node: Node) -> bool:
        if not _is_constant(node):
            return False
        return node.args not in constants and fingerprinted(node).args not in hashed

    def was_data(node: Node) -> bool:
        if node.op == "torch.ops.aten._to_copy.default":  # As `as_tensor` converts an array.
            sources = (old.nodes[at] for at in producers(node))
            return any(source.type not in names and is_lost(source) for source in sources)
        return is_lost(node)

    in_old = (at for at, node in enumerate(old.nodes) if node.type in names and was_data(node))
    in_new = (at for at, node in enumerate(new.nodes) if Flag.DATA in node.tags)
    gone = {node.args[0] for node in loaded}
    new = replace(new, arguments=tuple(each for each in new.arguments if each.name not in gone))
    return _as_inputs(new, in_new, names), _as_inputs(old, in_old, names)


def _is_constant(node: Node) -> bool:
    return node.op in ("torch.tensor", "gap") and not node.operands


def _as_inputs(graph: Graph, indices: Iterable[int], names: dict[Type, str]) -> Graph:
    nodes, first = list(graph.nodes), dict[Type, int]()
    moved = {at: first.setdefault(nodes[at].type, at) for at in indices}
    for kind, at in first.items():
        nodes[at] = Node("input", (names[kind],), {}, kind)
    nodes = [
        node.rewired(lambda o: Ref(moved[o.index]) if type(o) is Ref and o.index in moved else o)
        for node in without(nodes, moved.keys() - first.values())
    ]
    arguments = (*graph.arguments, *(Argument(name, keyword=True) for name in names.values()))
    return replace(graph, nodes=tuple(nodes), arguments=arguments)


def _with_fingerprints(old: Graph, new: Graph) -> Graph:
    """Hash each constant of `old` that `new` lacks, if `new` has a hash of the same type."""
    hashed = {node.type for node in new.nodes if node.args[:1] == (UNKNOWN_ORIGIN,)}
    if not hashed:
        return old
    constants = {node.args for node in new.nodes if node.op == "torch.tensor"}

    def project(node: Node) -> Node:
        is_hashed = node.op == "torch.tensor" and node.type in hashed
        return fingerprinted(node) if is_hashed and node.args not in constants else node

    return old.mapped(project)


def _without_token_values(new: Graph, old: Graph) -> tuple[Graph, Graph]:
    if not any(node.args[:1] == (TOKENS_READ,) for node in new.nodes):
        return new, old

    def project(graph: Graph) -> Graph:
        reads = {
            at
            for at, node in enumerate(graph.nodes)
            if node.args[:1] == (TOKENS_READ,)
            or (node.op == "expect" and type(node.args[-1]) is int)
        }
        return replace(graph, nodes=without(graph.nodes, reads))

    return project(new), project(old)


def _without_keys(new: Graph, old: Graph) -> tuple[Graph, Graph]:
    """Leave out what a call left in a dictionary whose keys are data, or in a list of tokens."""
    left = [(str(n.args[0]), n.args[-1]) for n in new.nodes if n.op == "keep" and n.args]
    owners = tuple(name.partition(DATA)[0] for name, _ in left if DATA in name)
    lists = (re.fullmatch(r"(.*\[)\d+:\d+\]", name) for name, value in left if value == DATA)
    owners += tuple(found[1] for found in lists if found)
    if not owners:
        return new, old

    def project(graph: Graph) -> Graph:
        kept = ((at, node) for at, node in enumerate(graph.nodes) if node.op == "keep")
        dropped = {at for at, node in kept if node.args and str(node.args[0]).startswith(owners)}
        return replace(graph, nodes=without(graph.nodes, dropped))

    return project(new), project(old)


def _with_placeholders(old: Graph, new: Graph) -> Graph:
    """Put the placeholders in the newer graph's results into the same places of the older."""

    def place(node: Node) -> tuple[Value, ...]:
        return (node.op, node.module, *node.args[:-1])

    ends = (node for node in new.nodes if node.op in ("return", "keep"))
    newer = {place(node): node.args for node in ends if holds_placeholder(node.args)}
    if not newer:
        return old
    nodes = (
        node.calling(node.op, *_adopted(node.args, newer[place(node)]))
        if node.op in ("return", "keep") and place(node) in newer
        else node
        for node in old.nodes
    )
    return replace(old, nodes=tuple(nodes))


def _adopted(old: Value, new: Value) -> Value:
    """Return `old` with each placeholder that `new` has in the same position."""
    if is_placeholder(new):
        return new
    if type(old) is not type(new) or not 0 < len(items_of(old)) == len(items_of(new)):
        return old
    items = tuple(map(_adopted, items_of(old), items_of(new)))
    return Make(old.kind, items) if type(old) is Make else items


def _without_settings(step: Step, keys: set[str]) -> Step:
    def project(row: Row) -> Row:
        return replace(row, settings={k: v for k, v in row.settings.items() if k not in keys})

    events, groups = tuple(map(project, step.events)), tuple(map(project, step.groups))
    return canonical_step(replace(step, events=events, groups=groups))
