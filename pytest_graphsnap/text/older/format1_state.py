"""What format 1 did not record of state, constants and effects, or recorded in another way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Set
from dataclasses import replace

from ...graph.gaps import FILLED_UNSEEN, RAW_KERNEL, RETURNED
from ...graph.model import Entry, Graph
from ...graph.node import Node
from ...graph.snapshot import Recording
from ...graph.tags import Flag
from ...graph.types import TensorType, Type
from ...graph.values import Make, Operand, Ref, State, Sym, Value, keyed, pairs_of

_REGISTRY_NAMES = ("_modules", "_parameters", "_buffers")
_REGISTRIES = {Make("attr", (name,)) for name in _REGISTRY_NAMES}


def without_checkpoint_details(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 1 had only a checkpoint's keys, and not even those in a model with wrappers."""
    state = {}
    for path, entry in new.state.items():
        if entry.kind == "part" or (entry.kind == "extra" and entry.wrapped):
            if path in old.state:
                state[path] = old.state[path]
            continue
        digest = old.state[path].digest if entry.shares and path in old.state else entry.digest
        unsaved = entry.unsaved and not entry.wrapped
        state[path] = replace(entry, digest=digest, unsaved=unsaved, saved_as=None, shares=None)
    return new.with_state(state), old


def without_new_effects(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 1 had no raw kernels, no lost waits, and no ranges of an export."""

    def project(node: Node) -> Node:
        unseen = node.op in ("gap", "escape") and node.args[:1] in ((RAW_KERNEL,), (FILLED_UNSEEN,))
        if unseen or node.op == "accepts":
            return replace(node.calling("unused"), tags=())  # The canonical form drops it.
        if Flag.UNAWAITED in node.tags:
            return replace(node, tags=tuple(tag for tag in node.tags if tag != Flag.UNAWAITED))
        return node

    return _mapped(new, project), old


def without_tables(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Once a tensor had left torch, format 1 had a gap for all that came from NumPy."""

    def project(node: Node) -> Node:
        if Flag.TABLE in node.tags or (node.op == "gap" and node.args[:1] == (RETURNED,)):
            return replace(node.calling("gap", RETURNED), tags=())
        return node

    if not any(Flag.TABLE in node.tags for node in new.forward.nodes):
        return new, old
    return _mapped(new, project), _mapped(old, project)


def _mapped(recording: Recording, project: Callable[[Node], Node]) -> Recording:
    return recording.with_graphs(lambda graph: graph.mapped(project))


def without_other_models(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 1 had the tensors of a passed or met model as inputs, or wrote out their values.

    On both sides each becomes a tensor of which only the type is known.
    """
    other = {path: entry for path, entry in new.state.items() if entry.origin}
    if not other:
        return new, old
    read = {o.path for node in old.forward.nodes for o in node.operands if type(o) is State}
    listed = {path for path in old.state if _through_registry(path)}
    gone = (other.keys() - read) | listed
    kept_inputs = {node.args for node in new.forward.nodes if node.op == "input"}
    models = {node.args[:1] for node in old.forward.nodes if _in_module(node)}
    types = {entry.type for path, entry in other.items() if path in gone}

    def is_weight(node: Node) -> bool:
        if node.op == "input":
            return node.args[:1] in models and node.args not in kept_inputs
        return Flag.GLOBAL in node.tags and node.type in types

    modules = replace(old.forward, state=_without(old.state, listed)).modules()

    def project(side: Recording) -> Recording:
        def graph_of(graph: Graph) -> Graph:
            blanks = {Ref(at): node.type for at, node in enumerate(graph.nodes) if is_weight(node)}
            weights = {State(path): e.type for path, e in graph.state.items() if path in gone}
            return _blanked(graph, dict([*blanks.items(), *weights.items()]), modules)

        state = _without(side.state, listed | (other.keys() - old.state.keys()))
        joint = side.joint and graph_of(_without_their_gradients(side.joint))
        return replace(side, forward=graph_of(side.forward), joint=joint).with_state(state)

    return project(new), project(old)


def _without(state: Mapping[str, Entry], paths: Set[str]) -> dict[str, Entry]:
    return {path: entry for path, entry in state.items() if path not in paths}


def _through_registry(path: str) -> bool:
    return not set(path.split(".")).isdisjoint(_REGISTRY_NAMES)


def _without_their_gradients(joint: Graph) -> Graph:
    *nodes, end = joint.nodes
    if len(end.args) != 1 or type(end.args[0]) is not Make:
        return joint
    own = [pair for pair in pairs_of(end.args[0]) if not _through_registry(str(pair[0]))]
    return replace(joint, nodes=(*nodes, end.calling("return", keyed("dict", own))))


def _in_module(node: Node) -> bool:
    return node.op == "input" and not _REGISTRIES.isdisjoint(node.args)


def _blanked(graph: Graph, blanks: dict[Operand, Type], modules: set[str]) -> Graph:
    """Give each use of these values an empty tensor, and leave out the modules that are new."""
    nodes: list[Node] = []
    moved: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        if Ref(index) in blanks or (node.op == "gradient" and node.args[0] in blanks):
            continue
        calls = tuple(call for call in node.calls if call[0] in modules)
        known = not node.module or node.module in modules
        node = replace(
            node, calls=calls, module=node.module if known else (calls and calls[-1][0]) or ""
        )

        def swap(operand: Operand, user: Node = node) -> Value:
            if isinstance(kind := blanks.get(operand), TensorType):
                empty = user.calling(
                    "torch.empty", size=kind.shape, dtype=Sym(f"torch.{kind.dtype}")
                )
                nodes.append(replace(empty, type=kind, tags=(), modes=(), uid=-1))
                return Ref(len(nodes) - 1)
            return Ref(moved[operand.index], operand.item) if type(operand) is Ref else operand

        node = node.rewired(swap)
        moved[index] = len(nodes)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
