"""Rules that take out what changes no result. A file keeps these; a comparison only notes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from ..canonical import rules as canonical
from ..canonical.draft import Draft
from ..canonical.engine import Rules, simplify
from ..canonical.rules.call_forms import is_number, updated, without
from ..graph import hazards, ops
from ..graph.facts import Strides, facts
from ..graph.model import Graph
from ..graph.modes import autocast_elsewhere, autocast_in
from ..graph.node import Node
from ..graph.types import TensorType
from ..graph.values import Operand, Ref, State, Sym

RULES = Rules()
_ALL = Rules(canonical.RULES, RULES)


@dataclass(frozen=True, slots=True)
class IdleCast:
    """A cast to the dtype that the tensor has."""

    module: str
    dtype: str


@dataclass(frozen=True, slots=True)
class IdleCopy:
    """A copy that nothing writes to."""

    module: str


@dataclass(frozen=True, slots=True)
class IdleDropout:
    """A dropout of rate 0."""

    module: str


@dataclass(frozen=True, slots=True)
class HarmlessWrite:
    """An operation in place, on a tensor that nothing else reads."""

    module: str
    op: str


TakenOut: TypeAlias = IdleCast | IdleCopy | IdleDropout | HarmlessWrite


class Relaxed(Draft):
    """A canonical graph with the inert parts taken out, and a tally of them."""

    def __init__(self, graph: Graph, with_joint: bool = False) -> None:
        super().__init__(graph.nodes, graph.state)
        self.graph = graph
        self.taken_out: Counter[TakenOut] = Counter()
        self.gradients_shown = with_joint
        self.overwrites_saved = hazards.overwriting_saved(graph.nodes, self.memory)
        #: The writes that stay. Some activations save their result only because they are in place.
        self.risky = hazards.on_awkward_targets(graph.nodes, self.memory).union(
            self.overwrites_saved, *self.overwrites_saved.values()
        )
        simplify(self, _ALL, new=None if with_joint else RULES)

    def note(self, what: TakenOut, result: Node | Operand | None) -> Node | Operand | None:
        if result is not None:
            self.taken_out[what] += 1
        return result

    def prune(self) -> None:
        super().prune()
        for lookup in ("unobserved", "exposed"):
            self.__dict__.pop(lookup, None)

    @cached_property
    def has_other_dtypes_elsewhere(self) -> bool:
        """Whether a cast that is idle here may do something on a GPU, under its autocast."""
        return any(autocast_elsewhere(node.modes) for node in self.graph.nodes if node.modes)

    @cached_property
    def exposed(self) -> tuple[set[Hashable], set[Hashable], set[Hashable]]:
        """The storages that the call hands out, that were there before it, and that leave torch."""
        storage, nodes = self.memory.storage, [(i, self.nodes[i]) for i in self.sequence]
        handed = {storage(o) for _, n in nodes if n.op in ops.HANDS_OUT for o in n.operands}
        escaped = {storage(o) for _, n in nodes if n.op == "escape" for o in n.operands}
        given = {storage(Ref(index)) for index, node in nodes if ops.existed_before(node)}
        return handed, given | {storage(State(path)) for path in self.state}, escaped

    def without_copy(self, node: Node) -> Operand | None:
        """Return what the current node copies, unless someone could tell the two apart."""
        source = node.args[0]
        if type(source) not in (Ref, State) or not untouched(node, self):
            return None
        handed, given, escaped = self.exposed
        mine, theirs = self.memory.storage(Ref(self.index)), self.memory.storage(source)
        if mine in escaped or (mine in handed and (theirs in handed or theirs in given)):
            return None
        if (same := self.bypass(node)) and mine in handed:
            handed.add(theirs)  # A second copy of it is now all that keeps two results apart.
        return same

    @cached_property
    def unobserved(self) -> set[int]:
        """The writes after which nobody reads, or holds, the value that they overwrote."""
        memory, nodes, end = self.memory, self.nodes, len(self.nodes)
        order = {index: at for at, index in enumerate(self.sequence)}
        needed_until: dict[Hashable, int] = {memory.storage(State(p)): end for p in self.state}
        found = set()
        for at, index in enumerate(self.sequence):
            targets = memory.writes.get(index, ())
            if targets and all(needed_until.get(memory.storage(t), 0) <= at for t in targets):
                found.add(index)
            users = self.users(index)
            kept = any(nodes[user].op in ("keep", "escape") for user in users)
            held = kept or ops.existed_before(nodes[index])
            until = end if held else max((order[user] for user in users), default=0)
            storage = memory.storage(Ref(index))
            needed_until[storage] = max(needed_until.get(storage, 0), until)
        return found


def _relaxed(draft: Draft) -> Relaxed:
    assert isinstance(draft, Relaxed)
    return draft


def untouched(node: Node, draft: Draft) -> bool:
    """Whether a copy's elements, and where they lie, are as good as those of its source."""
    written = draft.mutated() or draft.mutated(node.args[0])
    return not (written or draft.strides_matter(Strides.VALUES))


@RULES.on("Tensor.to", args=1)
def idle_cast(node: Node, draft: Draft) -> Node | Operand | None:
    source = draft.tensor(node.args[0])
    if not source or source != node.type or without(node, "dtype", "copy"):
        return None
    if _relaxed(draft).has_other_dtypes_elsewhere:
        return None
    if node.kwargs.get("copy"):
        return node.calling("torch.clone", node.args[0])
    return _relaxed(draft).note(IdleCast(node.module, source.dtype), draft.bypass(node))


@RULES.on("torch.clone torch.ops.aten.clone.default", args=1)
def idle_copy(node: Node, draft: Draft) -> Node | Operand | None:
    if node.kwargs.get("memory_format") not in (None, Sym("torch.contiguous_format")):
        return None
    return _relaxed(draft).note(IdleCopy(node.module), _relaxed(draft).without_copy(node))


@RULES.on("Tensor.contiguous", args=1)
def contiguous(node: Node, draft: Draft) -> Operand | None:
    return draft.bypass(node) if not node.kwargs and untouched(node, draft) else None


@RULES.where(lambda op: facts(op).dropout and not ops.in_place(op), args=1)
def idle_dropout(node: Node, draft: Draft) -> Node | Operand | None:
    if node.kwargs.get("p") != 0:
        return None
    return _relaxed(draft).note(IdleDropout(node.module), draft.bypass(node))


def _has_twin(op: str) -> bool:
    return op.startswith("Tensor.") and ops.in_place(op) and facts(op).twin


@RULES.where(lambda op: op.startswith("F.") or _has_twin(op))
def harmless_write(node: Node, draft: Draft) -> Node | Operand | None:
    flagged = node.op.startswith("F.")
    if not node.args or (flagged and node.kwargs.get("inplace") is not True):
        return None
    idle = facts(node.op).dropout and not ops.draws(node)
    if not (idle or (_is_unseen(node, _relaxed(draft)) and _twin_computes_it(node, draft))):
        return None
    op = node.op if flagged else "torch." + ops.base_name(node.op).removesuffix("_")
    twin = node.calling(op, *node.args, **without(node, "inplace"))
    return _relaxed(draft).note(HarmlessWrite(node.module, ops.base_name(op)), twin)


def _is_unseen(write: Node, draft: Relaxed) -> bool:
    """Whether the write changes nothing but its own result, for the model and for autograd."""
    target = write.args[0]
    if type(target) is not Ref or draft.nodes[target.index].modes != write.modes:
        return False
    if draft.index not in draft.unobserved or draft.index in draft.risky:
        return False
    storage = draft.memory.storage
    # It would read elements that it has already overwritten.
    if any(o != target and storage(o) == storage(target) for o in write.operands):
        return False
    # Autograd cannot work these out from their result.
    slopes = (write.kwargs.get(key, 0) for key in ("negative_slope", "alpha", "lower"))
    if write.op.startswith("F.") and not all(is_number(s) and s >= 0 for s in slopes):
        return False
    return not draft.strides_matter(Strides.VALUES)


def _twin_computes_it(write: Node, draft: Draft) -> bool:
    """Whether the function returns the dtype and layout that the write leaves as they are."""
    target = draft.tensor(write.args[0])
    if not target or not target.strided:
        return False
    if facts(write.op).widens and (_any_autocast(write) or not target.differentiable):
        return False
    others = filter(None, map(draft.tensor, write.operands))
    return all(other.strided and not _promotes(target, other) for other in others)


def _any_autocast(node: Node) -> bool:
    return bool(autocast_in(node.modes)) or autocast_elsewhere(node.modes)


def _promotes(target: TensorType, other: TensorType) -> bool:
    """Whether combining the two may give a wider dtype than the target's."""
    if other.dtype in (target.dtype, "bool") or (
        target.differentiable and not other.differentiable
    ):
        return False
    if target.floating and other.floating:  # A 0-d tensor counts as a number beside a larger one.
        wide = target.dtype == "float64" or (target.dtype == "float32" and other.dtype != "float64")
        return not (wide or (target.shape and not other.shape))
    return target.dtype != "int64"


@RULES.where(lambda op: facts(op).casts_first and op == "torch." + ops.base_name(op), args=1)
def idle_dtype(node: Node, draft: Draft) -> Node | Operand | None:
    source = draft.tensor(node.args[0]) if "dtype" in node.kwargs else None
    if not source or not source.floating or source.dtype != node.dtype or _any_autocast(node):
        return None
    idle = IdleCast(node.module, source.dtype)
    return _relaxed(draft).note(idle, updated(node, without(node, "dtype")))
