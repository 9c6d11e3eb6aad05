"""Tensors that no recorded operation made: constants from elsewhere, and gaps."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ...graph import ops
from ...graph.digest import Digest
from ...graph.facts import facts
from ...graph.gaps import RETURNED
from ...graph.node import Node
from ...graph.tags import Flag
from ...graph.traversal import used
from ...graph.values import Operand, Ref, State, Sym, Value
from ..pytorch import private
from ..pytorch.digests import constant_digest, elements
from ..pytorch.tensor_types import tensor_type
from .dependence import depending
from .leaf_origins import LeafOrigin
from .node_list import NodeList
from .numpy_tables import NumpyTables

#: A constant that the model does not hold is written out up to this size, so that the file runs.
WRITTEN_OUT = 4096
LARGE = "a large constant that the model does not hold; only its fingerprint is compared"
_OUT_OF_SIGHT = "a tensor was made out of sight, as by another thread or an extension"
_STRAY = "a result was left outside the model, its inputs and its output"


def constant_call(tensor: torch.Tensor) -> tuple[str, tuple[Value, ...], dict[str, Value]]:
    """Return the operation and the arguments of a node that holds a tensor's values."""
    dtype = Sym(str(tensor.dtype))
    if private.local_part(tensor).is_meta:
        return "gap", ("a constant on the meta device, whose values are unknown",), {}
    if not tensor.numel():
        return "torch.empty", (), {"size": tuple(tensor.shape), "dtype": dtype}
    if tensor.numel() <= WRITTEN_OUT and not tensor_type(tensor).layout:
        return "torch.tensor", (elements(tensor),), {"dtype": dtype}
    digest = constant_digest(tensor)
    return "gap", (LARGE, digest.text() if digest else ""), {}


@dataclass
class _Unknown:
    """A tensor of unknown origin: its gap, and the node to use if it proves to be a constant."""

    index: int
    tensor: weakref.ref[torch.Tensor]
    as_constant: Node | None


class OutsideTensors:
    def __init__(self, tape: NodeList) -> None:
        self._tape = tape
        self._unknown: list[_Unknown] = []
        #: By index, where each of these tensors has come from.
        self.origins: dict[int, LeafOrigin] = {}
        self.tables = NumpyTables(tape)
        #: The values that have left torch so far.
        self.escaped: list[Operand] = []
        #: Objects, such as functions in the output, whose results `note_strays` must find alive.
        self.kept_alive: list[object] = []
        #: A callback that may make an input of a tensor of unknown origin, and return its operand.
        self.as_data: Callable[[torch.Tensor], Operand | None] = lambda _: None

    def literal(self, tensor: torch.Tensor) -> Ref:
        tags = (Flag.REQUIRES_GRAD,) if tensor.requires_grad else ()
        leaf = self._tape.add(*constant_call(tensor), tensor_type(tensor), tags)
        return self._with_origin(leaf) if tensor.numel() else leaf

    def _with_origin(self, leaf: Ref) -> Ref:
        self.origins[leaf.index] = LeafOrigin.here()
        return leaf

    def from_outside(self, tensor: torch.Tensor) -> Ref:
        """Add a constant for data from NumPy or the like; a gap if a tensor has left torch."""
        if not self.escaped:
            return self.literal(tensor)
        sources, self.escaped = self.escaped, self.escaped[-1:]
        ref = self._tape.add("gap", (RETURNED, *dict.fromkeys(sources)), {}, tensor_type(tensor))
        op, args, kwargs = constant_call(tensor)
        self.tables.came_back(ref, self._tape.nodes[-1].calling(op, *args, **kwargs))
        return self._with_origin(ref)

    def count(self) -> int:
        """Return the number of tensors of unknown origin, plus those that the model holds."""
        return len(self._unknown) + len(self._tape.holdings.held)

    def filled_a_cache(self) -> bool:
        """Whether a result is still alive that depends on no input and no weight."""
        if not self._surviving_results():
            return False
        gc.collect(1)
        depends = depending(self._tape)
        return not all(map(depends, self._surviving_results()))

    def _surviving_results(self) -> list[Ref]:
        nodes, unknown = self._tape.nodes, {each.index for each in self._unknown}
        alive = self._tape.alive()
        return [r for r in alive if r.index not in unknown and nodes[r.index].op != "input"]

    def tensor(self, tensor: torch.Tensor) -> Ref:
        """Add a gap for a tensor of unknown origin. `finish` may make a constant of it."""
        tape = self._tape
        ref = tape.add("gap", (_OUT_OF_SIGHT,), {}, tensor_type(tensor))
        constant = None
        if tensor.grad_fn is None:
            op, args, kwargs = constant_call(tensor)
            constant = replace(tape.nodes[-1].calling(op, *args, **kwargs), tags=(Flag.GLOBAL,))
        self._unknown.append(_Unknown(ref.index, weakref.ref(tensor), constant))
        for listener in tape.listeners:
            listener.met_tensor(tensor)
        return self._with_origin(ref)

    def unwritten(self) -> set[int]:
        """Return the nodes of the tensors of unknown origin that no write has reached."""
        alive = ((each.index, each.tensor()) for each in self._unknown)
        return {at for at, t in alive if t is not None and not self._tape.may_have_changed(t)}

    def declare(self, unsteady: Callable[[torch.Tensor], bool], reason: str) -> None:
        """Keep as a gap, with this reason, each tensor of unknown origin that is `unsteady`."""
        for each in self._unknown:
            tensor = each.tensor()
            if each.as_constant and tensor is not None and unsteady(tensor):
                each.as_constant = replace(each.as_constant.calling("gap", reason), tags=())

    def note_strays(self, output: Value) -> None:
        """Declare each *stray*: an unused result that outlives the run, as a logged loss does."""
        tape = self._tape
        strays = self._alive_and_unread(output)
        if strays:
            gc.collect()
            strays = self._alive_and_unread(output)
        for ref in strays:
            tape.add_beside(ref.index, "escape", _STRAY, ref)
        self.kept_alive.clear()

    def _alive_and_unread(self, output: Value) -> list[Ref]:
        tape, nodes = self._tape, self._tape.nodes
        made = [
            ref
            for ref in tape.alive()
            if nodes[ref.index].op not in ("input", "gap") and not ops.written(nodes[ref.index])
        ]
        if not made:
            return []
        read = used([*nodes, Node("return", (output,), {})])
        unread = {ref for ref in made if ref.index not in read}
        return sorted(unread, key=lambda ref: (ref.index, ref.item))

    def finish(self) -> None:
        """Make constants of the unknown tensors that are alive. Drop the run's results first."""
        nodes = self._tape.nodes
        if any(each.tensor() is not None for each in self._unknown):
            gc.collect(1)
        gaps = []
        for each in self._unknown:
            if each.tensor() is not None and each.as_constant:
                nodes[each.index] = each.as_constant
            else:
                gaps.append(each.index)
        if gaps:
            self._give_operands(gaps)
        if self._unknown or self._tape.digested:
            self._forget_scratch()

    def _give_operands(self, gaps: list[int]) -> None:
        """Give each gap the results before it that nothing else read, as they may have fed it."""
        nodes, start = self._tape.nodes, 0
        read = {ref.index for node in nodes for ref in ops.value_refs(node)}
        for index in gaps:
            unread = [
                Ref(at)
                for at in range(start, index)
                if at not in read
                and nodes[at].dtype
                and nodes[at].op not in ("input", "torch.get_rng_state")
            ]
            nodes[index], start = nodes[index].calling("gap", _OUT_OF_SIGHT, *unread), index

    def _forget_scratch(self) -> None:
        """Drop the values of constants that are overwritten, or ignored, wherever they are used."""
        tape = self._tape
        roots: dict[int | str, Operand] = {path: State(path) for path in tape.digested}
        roots |= {each.index: Ref(each.index) for each in self._unknown}
        needed, ignored = set(), set()
        for index, node in enumerate(tape.nodes):
            for operand in node.operands:
                root = roots.get(operand.index if isinstance(operand, Ref) else operand.path)
                if root is None:
                    continue
                first = node.operands.count(operand) == 1 and node.args[:1] == (operand,)
                if first and ops.is_view(node.op) and node.op != "Tensor.to":
                    roots[index] = root
                elif _ignores(node, operand, first):
                    ignored.add(root)
                else:
                    needed.add(root)
        for root in ignored - needed:
            if isinstance(root, State):
                entry = tape.holdings.state[root.path]
                tape.holdings.state[root.path] = replace(entry, digest=Digest("scratch"))
            elif Flag.GLOBAL in (node := tape.nodes[root.index]).tags:
                dtype = Sym(f"torch.{node.dtype}")
                empty = node.calling("torch.empty", size=node.shape, dtype=dtype)
                tape.nodes[root.index] = replace(empty, tags=())


def _ignores(node: Node, operand: Operand, first: bool) -> bool:
    """Whether a node reads none of an operand's values. `first`: it is only the first argument."""
    overwrites = ops.in_place(node.op) and facts(node.op).overwrites
    if node.kwargs.get("out") == operand:
        return node.operands.count(operand) == 1
    gathers = any("gather" in c.name or "scatter" in c.name for c in ops.collectives(node))
    return first and (overwrites or ignores_addend(node) or gathers)


def ignores_addend(node: Node) -> bool:
    """Whether a node is `addmm` or the like with `beta=0`, and so ignores its first operand."""
    return node.kwargs.get("beta") == 0 and "add" in ops.base_name(node.op)
