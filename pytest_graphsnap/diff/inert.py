"""Rules that take out what changes no result. A file keeps these; a comparison only notes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

from ..canonical import form
from ..canonical.rewrite import Draft, Rules
from ..canonical.spelling import is_number, updated, without
from ..graph import ops
from ..graph.model import Graph
from ..graph.node import Node
from ..graph.types import tensors_in
from ..graph.values import EVERYTHING, Make, Operand, Ref, State, Value

RULES = Rules(form.RULES)
#: Also rules that hold up to rounding, or that would make a report hard to match with the code.
LOOSE_RULES = Rules(RULES)

_HAS_TWIN = ops.words(
    "add sub mul div pow neg abs exp log sqrt rsqrt reciprocal relu tanh sigmoid clamp clamp_min "
    "clamp_max masked_fill index_add index_copy scatter scatter_add addcmul addcdiv addmm baddbmm "
    "tril triu cos sin floor round square lerp cumsum bitwise_and bitwise_or bitwise_not"
)


class Relaxed(Draft):
    """A graph with the inert parts taken out, and a tally of them by module."""

    def __init__(self, graph: Graph, loose: bool = False) -> None:
        super().__init__(graph.nodes, graph.state)
        self.graph = graph
        self.taken_out: Counter[tuple[str, str]] = Counter()
        self.across_modules = loose
        self.simplify(LOOSE_RULES if loose else RULES)

    def note(self, node: Node, what: str, result: Node | Operand | None) -> Node | Operand | None:
        if result is not None:
            self.taken_out[node.module, what] += 1
        return result

    def prune(self) -> None:
        super().prune()
        self.__dict__.pop("unobserved", None)

    @cached_property
    def unobserved(self) -> set[int]:
        """The writes after which nobody reads, or holds, the value that they overwrote."""
        memory, nodes, end = self._before, self.nodes, len(self.nodes)
        order = {index: at for at, index in enumerate(self.sequence)}
        needed_until: dict[Hashable, int] = {memory.storage(State(p)): end for p in self.state}
        found = set()
        for at, index in enumerate(self.sequence):
            targets = memory.writes.get(index, ())
            if targets and all(needed_until.get(memory.storage(t), 0) <= at for t in targets):
                found.add(index)
            users = self.users.get(index, ())
            held = nodes[index].op in ("input", "gap") or "global" in nodes[index].tags
            held = held or any(nodes[user].op in ("keep", "escape") for user in users)
            until = end if held else max((order[user] for user in users), default=0)
            storage = memory.storage(Ref(index))
            needed_until[storage] = max(needed_until.get(storage, 0), until)
        return found


def _relaxed(draft: Draft) -> Relaxed:
    assert isinstance(draft, Relaxed)
    return draft


def _untouched(node: Node, draft: Draft) -> bool:
    return not (draft.mutated() or draft.mutated(node.args[0]))


@RULES.on("Tensor.to")
def idle_cast(node: Node, draft: Draft) -> Node | Operand | None:
    if draft.tensor(node.args[0]) != node.type or without(node, "dtype", "copy"):
        return None
    if node.kwargs.get("copy"):
        return node.calling("torch.clone", node.args[0])
    what = f"a cast to {node.dtype}, which does nothing here"
    return _relaxed(draft).note(node, what, draft.bypass(node))


@RULES.on("torch.clone torch.ops.aten.clone.default")
def idle_copy(node: Node, draft: Draft) -> Node | Operand | None:
    source = node.args[0]
    if "channels_last" in repr(node.kwargs) or not _untouched(node, draft):
        return None
    given = type(source) is State or draft.nodes[source.index].op == "input"
    if given and any(draft.nodes[u].op in ops.SINKS for u in draft.users.get(draft.index, ())):
        return None  # Without it, the caller would get its own tensor back, or the model's.
    return _relaxed(draft).note(node, "a copy that nothing writes to", draft.bypass(node))


@RULES.on("Tensor.contiguous")
def contiguous(node: Node, draft: Draft) -> Operand | None:
    return draft.bypass(node) if not node.kwargs and _untouched(node, draft) else None


@RULES.where(lambda op: ops.base_name(op) in ops.DROPOUTS)
def idle_dropout(node: Node, draft: Draft) -> Node | Operand | None:
    idle = node.kwargs.get("p") == 0
    return _relaxed(draft).note(node, "a dropout of rate 0", draft.bypass(node)) if idle else None


@RULES.where(lambda op: op.startswith("F.") or (op.startswith("Tensor.") and op.endswith("_")))
def harmless_write(node: Node, draft: Draft) -> Node | Operand | None:
    flagged = node.kwargs.get("inplace") is True
    if not (flagged or (node.op[7:-1] in _HAS_TWIN and node.op.startswith("Tensor."))):
        return None
    source = node.args[0]
    idle = ops.base_name(node.op) in ops.DROPOUTS and not ops.draws(node)
    same_modes = type(source) is Ref and draft.nodes[source.index].modes == node.modes
    if not (idle or (same_modes and draft.index in _relaxed(draft).unobserved)):
        return None
    op = node.op if flagged else "torch." + node.op[7:-1]
    twin = node.calling(op, *node.args, **without(node, "inplace"))
    what = f"an in-place `{ops.base_name(op)}` on a tensor that nothing else reads"
    return _relaxed(draft).note(node, what, twin)


@LOOSE_RULES.on("torch.div")
def reciprocal_factor(node: Node, draft: Draft) -> Node | None:
    a, b = node.args
    tensor = draft.tensor(a)
    floats = tensor and tensor.floating and is_number(b) and not node.kwargs
    return node.calling("torch.mul", a, 1 / b) if floats else None


@LOOSE_RULES.on("torch.add torch.sub torch.mul torch.pow")
def neutral_number(node: Node, draft: Draft) -> Node | Operand | None:
    a, b = node.args
    if node.op == "torch.mul" and a == b:
        return node.calling("torch.pow", a, 2)
    if not is_number(b) or node.kwargs or draft.tensor(a) != node.type:
        return None
    if b == (node.op in ("torch.mul", "torch.pow")) and _untouched(node, draft):
        return draft.bypass(node)
    if node.op == "torch.sub":
        return node.calling("torch.add", a, -b)
    # 1 / math.sqrt(8) and 8 ** -0.5 differ in the last bit of a double.
    short = float(f"{b:.12g}") if type(b) is float and node.dtype != "float64" else b
    return None if short == b else node.calling(node.op, a, short)


@LOOSE_RULES.on("F.scaled_dot_product_attention")
def rounded_scale(node: Node, draft: Draft) -> Node | None:
    scale = node.kwargs.get("scale")
    return updated(node, {**node.kwargs, "scale": float(f"{scale:.12g}")}) if scale else None


@LOOSE_RULES.where(lambda op: op != "input")
def piece_as_slice(node: Node, draft: Draft) -> Node | None:
    """A piece of a split or an unbind is a slice."""

    def piece(operand: Operand) -> Value:
        if type(operand) is not Ref or len(operand.item) != 1:
            return operand
        whole, (at,) = draft.nodes[operand.index], operand.item
        result = draft.tensor(operand)
        source = draft.tensor(whole.args[0]) if whole.args else None
        if whole.op not in ("torch.split", "torch.unbind") or not result or not source:
            return operand
        if not source.static or draft.mutated(operand):
            return operand
        axis, part = whole.kwargs["dim"] % len(source.shape), at
        if whole.op == "torch.split":
            start = _offset(whole, at, axis)
            part = Make("slice", (start, start + (result.shape[axis] or 0), None))  # type: ignore[assignment]
        return draft.emit(
            whole.calling("getitem", whole.args[0], (*[EVERYTHING] * axis, part)), result
        )

    if not any(type(operand) is Ref and operand.item for operand in node.operands):
        return None
    rewired = node.rewired(piece)
    return None if rewired.operands == node.operands else rewired


def _offset(split: Node, at: int, axis: int) -> int:
    size = split.kwargs["split_size_or_sections"]
    if type(size) is int:
        return size * at
    return sum(part.shape[axis] or 0 for part in tensors_in(split.type)[:at])
