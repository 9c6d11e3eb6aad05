"""Brings a graph into canonical form."""

from __future__ import annotations

from dataclasses import replace
from itertools import count, groupby
from operator import attrgetter, eq

from ..graph import ops
from ..graph.model import Graph
from ..graph.names import NodeNamer, stem
from ..graph.node import Calls, Node
from ..graph.paths import is_index, last_part
from ..graph.snapshot import Snapshot
from ..graph.values import Operand, Ref, State
from .draft import Draft
from .engine import simplify
from .order import CallBlock, arrange
from .rules import RULES, SPLIT_BIAS_RULES


def canonicalize(graph: Graph, split_bias: bool = False) -> Graph:
    """Return the canonical form. Applying it again changes nothing."""
    if graph.canonical_with is split_bias:
        return graph
    draft = Draft(graph.nodes, graph.state)
    simplify(draft, SPLIT_BIAS_RULES if split_bias else RULES)
    nodes = finish(draft)
    # A constant that nothing reads is bookkeeping, and no part of the architecture.
    read = {o.path for node in nodes for o in node.operands if type(o) is State}
    state = {path: e for path, e in graph.state.items() if e.kind != "const" or path in read}
    graph = replace(graph, nodes=nodes, state=state)
    object.__setattr__(graph, "canonical_with", split_bias)
    return graph


def canonical_snapshot(snapshot: Snapshot) -> Snapshot:
    """Return the snapshot with each of its graphs in canonical form."""
    recordings = []
    for recording in snapshot.recordings:
        forward = canonicalize(recording.forward, snapshot.options.split_bias)
        joint = recording.joint and canonicalize(recording.joint)
        both = replace(recording, forward=forward, joint=joint)
        recordings.append(both.with_state({**forward.state, **joint.state}) if joint else both)
    return replace(snapshot, recordings=tuple(recordings))


class _AnyOrder(Draft):
    def order_matters(self) -> bool:
        return False


def in_any_order(graph: Graph) -> Graph:
    """Return the graph with all commutative operands sorted, even those `fixed_order` pinned."""

    def freed(node: Node) -> Node:
        function = node.op.replace("Tensor.", "torch.")
        fixed = function != node.op and ops.may_commute(function)
        return node.calling(function, *node.args, **node.kwargs) if fixed else node

    draft = _AnyOrder([freed(node) for node in graph.nodes], graph.state)
    simplify(draft, RULES)
    return replace(graph, nodes=finish(draft))


def finish(draft: Draft) -> tuple[Node, ...]:
    """Put a draft's nodes in order, and number and name them."""
    placed: list[tuple[int, Calls]] = []
    _place(arrange(draft, _calls_kept(draft)), (), {}, placed)
    if len(placed) < len(draft.sequence):
        # Two module calls depend on each other, as when a hook writes to a weight during one.
        # The nodes have no such cycle, so they are ordered without their calls.
        placed.clear()
        _place(arrange(draft, dict.fromkeys(draft.sequence, ())), (), {}, placed)
    # The return was placed as soon as its operands were, but effects may follow those.
    old = draft.nodes
    if placed and old[placed[-1][0]].op != "return":
        placed.sort(key=lambda pair: old[pair[0]].op == "return")
    refs = {index: Ref(position) for position, (index, _) in enumerate(placed)}
    unmoved = all(map(eq, refs, count()))
    namer, nodes = NodeNamer(), []
    for index, calls in placed:
        node = old[index]
        name = namer(node.module, stem(node))
        # A stored graph is usually canonical already, and then its nodes are reused.
        if not (unmoved and node.name == name and node.calls == calls):
            operands: list[Operand] = []
            for one in node.operands:
                if type(one) is Ref:
                    one = Ref(refs[one.index].index, one.item) if one.item else refs[one.index]
                operands.append(one)
            node = node.repeated(
                operands, node.type, node.module, calls, node.modes, node.source, node.uid, name
            )
        nodes.append(node)
    return tuple(nodes)


class _Call:
    """A recorded module call. It adds itself to `tree`, after the call around it."""

    def __init__(self, calls: Calls, tree: dict[Calls, _Call]) -> None:
        if calls:
            self.parent: _Call = tree.get(calls[:-1]) or _Call(calls[:-1], tree)
        self.items: list[Node | None] = []
        #: The calls around its nodes that are not inlined. It starts as just this call.
        self.kept = calls[-1:]
        tree[calls] = self


def _calls_kept(draft: Draft) -> dict[int, Calls]:
    """Return the module calls around each node, without those short enough to be inlined."""
    tree: dict[Calls, _Call] = {}
    homes: list[_Call] = []
    for calls, run in groupby(map(draft.nodes.__getitem__, draft.sequence), attrgetter("calls")):
        call, nodes = tree.get(calls) or _Call(calls, tree), list(run)
        call.items += nodes
        homes += [call] * len(nodes)
    inner = list(tree.values())[1:]
    for call in reversed(inner):
        if _is_inlined(call.kept[0][0], call.items):
            call.kept = ()
        call.parent.items += [None] if call.kept else call.items
    for call in inner:
        call.kept = call.parent.kept + call.kept
    return dict(zip(draft.sequence, map(attrgetter("kept"), homes)))


def _is_inlined(path: str, items: list[Node | None]) -> bool:
    """Whether a module call is inlined. In `items`, None is an inner call that is not.

    A call of one item is inlined. So is one of two nodes that are both its own or read no state,
    unless it is a numbered layer. Adding an activation to a one-line module then changes one line.
    """
    if len(items) != 2 or is_index(last_part(path)):
        return len(items) == 1
    a, b = items
    if a is None or b is None:
        return False
    return a.module == b.module == path or State not in map(type, (*a.operands, *b.operands))


def _place(
    block: CallBlock, calls: Calls, seen: dict[str, int], into: list[tuple[int, Calls]]
) -> None:
    """Append a block's nodes to `into`, and number each module's calls in their new order."""
    for item in block.items:
        if isinstance(item, int):
            into.append((item, calls))
        else:
            count = seen[item.path] = seen.get(item.path, -1) + 1
            _place(item, (*calls, (item.path, count)), seen, into)
