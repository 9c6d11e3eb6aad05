"""What format 2 did not record, and so cannot be compared with a file of that format or before.

Each function in `_STEPS` takes the newer recording and the older, and returns both without one
kind of fact.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ...canonical.form import canonical_snapshot
from ...canonical.step_events import canonical_step
from ...graph import ops
from ...graph.digest import DRAWN, Digest
from ...graph.gaps import BUILT_UNHEARD, KEY_ORDER
from ...graph.model import Graph, Origin
from ...graph.modes import OtherAutocast
from ...graph.node import Node
from ...graph.snapshot import Recording, Snapshot
from ...graph.step import Action
from ...graph.tags import Flag
from ...graph.traversal import reachable, without, without_kernels
from ...graph.values import Operand, Ref, State, Sym
from .format2_data import without_data
from .other_runs import in_other_runs

#: The reasons of the gaps that format 2 did not declare.
_NEW_GAPS = (BUILT_UNHEARD,)
_SCALER_EVENTS = (Action.UNSCALE, Action.UPDATE_SCALE)


def as_format_2(older: Snapshot, snapshot: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Return the older snapshot and the other, with the facts that format 2 holds."""
    olds, news = {old.condition: old for old in older.recordings}, []
    for new in snapshot.recordings:
        old = olds.get(new.condition, older.main)
        for step in _STEPS:
            new, old = step(new, old)
        news.append(new)
        if new.condition in olds:
            olds[new.condition] = old
    snapshot = replace(snapshot, recordings=tuple(news), format=2)
    snapshot = in_other_runs(snapshot, lambda other: as_format_2(older, other)[1])
    projected = replace(older, recordings=tuple(olds.values()))
    return canonical_snapshot(projected), canonical_snapshot(snapshot)


def _without_new_gaps(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    def project(graph: Graph) -> Graph:
        escapes = ((at, node) for at, node in enumerate(graph.nodes) if node.op == "escape")
        dropped = {
            at
            for at, node in escapes
            if Flag.NOTE in node.tags or (node.args and node.args[0] in _NEW_GAPS)
        }
        return replace(graph, nodes=without(graph.nodes, dropped)) if dropped else graph

    return new.with_graphs(project), old


def _without_other_autocasts(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    def project(graph: Graph) -> Graph:
        if not any(type(mode) is OtherAutocast for node in graph.nodes for mode in node.modes):
            return graph
        nodes = (
            replace(node, modes=tuple(m for m in node.modes if type(m) is not OtherAutocast))
            for node in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    return new.with_graphs(project), old


def _without_buffer_values(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 2 had no values of the checkpoint's tables, and had those of a moving average."""
    state = dict(new.state)
    for path, entry in new.state.items():
        if entry.kind in ("buffer", "param") and entry.digest:
            state[path] = replace(entry, digest=None)
        elif entry.digest == DRAWN and path in old.state:
            state[path] = replace(entry, digest=old.state[path].digest)
    return new.with_state(state), old


def _without_met_gradients(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Without a backward pass, format 2 marked no lost gradients in a model that a call met."""
    met = {p for p, entry in new.state.items() if entry.origin is Origin.MET and not new.joint}
    state = {p: replace(e, unreached=False) if p in met else e for p, e in new.state.items()}
    return new.with_state(state), old


def _without_loss_constants(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 2 took any call with `beta=0` to ignore its first operand, and left out its values.

    So it did for the constant in `smooth_l1_loss(constant, x, beta=0)`. One that the model holds
    had the digest "scratch", and any other was written as a `torch.empty` of its type.
    """
    state, nodes, scratch = dict(new.state), list(new.forward.nodes), Digest("scratch")

    def viewed(value: Operand) -> Iterable[Operand]:
        source = nodes[value.index] if isinstance(value, Ref) else None
        return source.operands[:1] if source and ops.is_view(source.op) else ()

    firsts = [first for n in nodes if n.kwargs.get("beta") == 0 for first in n.operands[:1]]
    for value in reachable(firsts, viewed):
        if isinstance(value, State):
            if value.path in old.state and old.state[value.path].digest == scratch:
                state[value.path] = replace(state[value.path], digest=scratch)
        elif Flag.GLOBAL in (node := nodes[value.index]).tags:
            alike = [each for each in old.forward.nodes if each.type == node.type]
            blank = next((each for each in alike if each.op == "torch.empty"), None)
            if blank and not any(each.args == node.args for each in alike):
                nodes[value.index] = replace(node.calling(blank.op, **blank.kwargs), tags=())
    return replace(new, forward=replace(new.forward, nodes=tuple(nodes))).with_state(state), old


def _without_kernels(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 2 had a custom operator as one node, and nothing of its kernel."""
    return replace(new, forward=replace(new.forward, nodes=without_kernels(new.forward.nodes))), old


def _without_settings(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 2 had an overwritten setting as a note if it was the model's, and no order of keys."""
    named = {(node.module, node.args[:1]) for node in old.forward.nodes if node.op == "keep"}

    def project(node: Node) -> Node:
        order = node.op == "keep" and str(node.args[0]).startswith(KEY_ORDER)
        if not (order or Flag.SETTING in node.tags):
            return node
        if (node.module, node.args[:1]) not in named:
            return replace(node.calling("unused"), tags=())
        return replace(node, tags=tuple(Flag.NOTE if t is Flag.SETTING else t for t in node.tags))

    return replace(new, forward=new.forward.mapped(project)), old


def _without_cuda_scaler(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 2 recorded nothing of a GradScaler that torch had turned off for want of a GPU."""
    if old.step and any(event.action in _SCALER_EVENTS for event in old.step.events):
        return new, old
    if not any(Flag.CUDA_SCALE in node.tags for node in new.forward.nodes):
        return new, old
    new = new.with_graphs(_unscaled)
    if new.step:
        events = (
            replace(e, settings={k: v for k, v in e.settings.items() if k != "skips_overflows"})
            for e in new.step.events
            if e.action not in _SCALER_EVENTS
        )
        new = replace(new, step=canonical_step(replace(new.step, events=tuple(events))))
    return new, old


def _unscaled(graph: Graph) -> Graph:
    """Replace each product with the scale by its other operand."""
    scales = {Ref(at) for at, node in enumerate(graph.nodes) if Flag.CUDA_SCALE in node.tags}
    bypassed: dict[Operand, Operand] = {}
    nodes = []
    for at, node in enumerate(graph.nodes):
        nodes.append(node.rewired(lambda operand: bypassed.get(operand, operand)))
        others = [operand for operand in nodes[-1].operands if operand not in scales]
        if ops.base_name(node.op) == "mul" and len(others) == 1 < len(node.operands):
            bypassed[Ref(at)] = others[0]
    return replace(graph, nodes=tuple(nodes))


def _without_final_copies(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 2 left out a contiguous ATen `clone` that nothing wrote to, also before an output."""

    def is_copy(node: Node) -> bool:
        form = node.kwargs.get("memory_format")
        return node.op == "torch.ops.aten.clone.default" and form == Sym("torch.contiguous_format")

    def project(graph: Graph, before: Graph) -> Graph:
        nodes = graph.nodes
        if any(map(is_copy, before.nodes)) or ops.writes_in(nodes, range(len(nodes))):
            return graph
        views = (n.calling("Tensor.contiguous", *n.args) if is_copy(n) else n for n in nodes)
        return replace(graph, nodes=tuple(views))

    joint = project(new.joint, old.joint) if new.joint and old.joint else new.joint
    return replace(new, forward=project(new.forward, old.forward), joint=joint), old


_STEPS = (
    _without_new_gaps,
    _without_buffer_values,
    _without_met_gradients,
    _without_loss_constants,
    _without_kernels,
    _without_settings,
    _without_other_autocasts,
    _without_cuda_scaler,
    _without_final_copies,
    without_data,
)
