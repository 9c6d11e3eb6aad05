"""FLOPs, peak memory, syncs and dropped work by module, for `cost=`.

They are worked out from the tapes as they ran, before any rule drops or reorders a node. So they
cost no second run, and are the same on every device and without weights.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch

from ...canonical.draft import Draft
from ...graph import ops
from ...graph.facts import facts
from ...graph.flops import Shape, flops
from ...graph.measures import Usage
from ...graph.model import Graph
from ...graph.modes import BACKWARD, KERNEL
from ...graph.node import Calls, Node
from ...graph.paths import lineage
from ...graph.types import Type, tensors_in
from ...graph.values import Ref, State, Value
from ..listener import Listener
from ..tape.tape import Tape
from ..training.joint_tape import JointTape

#: Nodes that make no activation, whatever their type.
_GIVEN = ops.words("input gradient torch.get_rng_state")


class CostMeter(Listener):
    def __init__(self, tape: Tape, joint: JointTape | None) -> None:
        self._tape, self._joint = tape, joint
        self._syncs: Counter[str] = Counter()

    def read_on_host(self) -> None:
        self._syncs[self._tape.position.module] += 1

    def usage(self) -> dict[str, Usage]:
        """Return the cost of each module. Call it once the session is closed."""
        nodes, graph = self._tape.nodes, _graph_of(self._tape)
        sizes, owners = _allocations(graph)
        work, peaks = _flops(nodes, graph), _peaks(nodes, sizes, owners)
        if joint := self._joint:
            work += _flops((n for n in joint.nodes if BACKWARD in n.modes), _graph_of(joint))
            peaks[""] = max(peaks[""], _training_peak(joint))
        syncs = self._syncs + Counter(n.module for n in nodes if _sized_by_values(n, nodes))
        totals = [_with_ancestors(own) for own in (work, syncs, _dropped(graph, sizes))]
        modules = {"", *peaks}.union(*totals)
        return {p: Usage(totals[0][p], peaks[p], totals[1][p], totals[2][p]) for p in modules}


def _with_ancestors(own: Counter[str]) -> Counter[str]:
    total: Counter[str] = Counter()
    for module, amount in (+own).items():
        for path in ("", *lineage(module)):
            total[path] += amount
    return total


def _graph_of(tape: Tape) -> Graph:
    return Graph(tuple(tape.nodes), state=tape.holdings.state)


def _shape(result: Type) -> Shape:
    """Return the first tensor's shape. A value-dependent size is 1, so weights do not matter."""
    shapes = (tensor.shape for tensor in tensors_in(result))
    return tuple(1 if size is None else size for size in next(shapes, ()))


@lru_cache(maxsize=4096)
def _bytes(result: Type) -> int:
    return sum(
        math.prod(_shape(tensor)) * getattr(torch, tensor.dtype).itemsize
        for tensor in tensors_in(result)
    )


def _flops(some: Iterable[Node], graph: Graph) -> Counter[str]:
    def shape_of(value: Value) -> Shape:
        return _shape(graph.type_of(value))

    found: Counter[str] = Counter()
    for node in some:
        if len(node.operands) > 1 and KERNEL not in node.modes:
            found[node.module] += flops(node, _shape(node.type), shape_of)
    return found


def _sized_by_values(node: Node, nodes: Sequence[Node]) -> bool:
    """Whether the host must read values to learn the size of a result, as for `x[mask]`."""
    if not facts(node.op).value_sized or all(t.static for t in tensors_in(node.type)):
        return False
    name = ops.base_name(node.op)
    if name in ("getitem", "index"):
        return any(nodes[ref.index].dtype == "bool" for ref in ops.value_refs(node)[-1:])
    return name != "where" or len(node.operands) == 1


def _allocations(graph: Graph) -> tuple[list[int], list[int]]:
    """Return the bytes that each node allocates, and the node whose memory its result is in."""
    sizes, owners = [0] * len(graph.nodes), list(range(len(graph.nodes)))
    for index, node in enumerate(graph.nodes):
        shared = ops.aliased(node)
        if shared and not _copies(node, graph):
            owners[index] = owners[shared[0].index] if type(shared[0]) is Ref else index
        elif node.op not in _GIVEN and KERNEL not in node.modes:
            sizes[index] = _bytes(node.type)
    return sizes, owners


def _copies(node: Node, graph: Graph) -> bool:
    """Whether an operation that may give a view has made a tensor of its own."""
    if node.op == "getitem":
        return any(_shape(graph.type_of(index)) for index in node.operands[1:])
    if node.op == "Tensor.to":
        before = graph.type_of(node.args[0])
        return "copy" in node.kwargs or getattr(before, "dtype", None) != node.dtype
    return not (ops.is_view(node.op) or facts(node.op).dropout or ops.written(node))


def _last_uses(nodes: Sequence[Node], owners: list[int]) -> list[int]:
    last = list(range(len(nodes)))
    for index, node in enumerate(nodes):
        for operand in node.operands:
            if type(operand) is Ref:
                last[owners[operand.index]] = index
    return last


def _peaks(nodes: Sequence[Node], sizes: list[int], owners: list[int]) -> Counter[str]:
    """Return each module's peak of live bytes. A tensor lives from its node to its last use."""
    freed: dict[int, list[int]] = {}
    for index, last in enumerate(_last_uses(nodes, owners)):
        if sizes[index]:
            freed.setdefault(last, []).append(index)
    held: Counter[tuple[str, int]] = Counter()
    peaks: Counter[str] = Counter()
    whole: Calls = (("", 0),)
    for index, node in enumerate(nodes):
        if size := sizes[index]:
            for call in whole + node.calls:
                held[call] = now = held[call] + size
                if now > peaks[call[0]]:
                    peaks[call[0]] = now
        for made in freed.get(index, ()):
            for call in whole + nodes[made].calls:
                held[call] -= sizes[made]
    return peaks


def _training_peak(joint: JointTape) -> int:
    """Return the peak of live bytes over both passes, not counting the weights' gradients."""
    sizes, owners = _allocations(_graph_of(joint))
    for leaf, gradient in joint.gradients.items():
        if type(leaf) is State and type(gradient) is Ref:
            sizes[owners[gradient.index]] = 0
    return _peaks(joint.nodes, sizes, owners)[""]


def _dropped(graph: Graph, sizes: list[int]) -> Counter[str]:
    draft = Draft(graph.nodes, graph.state)
    draft.prune()
    found: Counter[str] = Counter()
    for index in set(range(len(sizes))).difference(draft.sequence):
        found[graph.nodes[index].module] += sizes[index]
    return found
