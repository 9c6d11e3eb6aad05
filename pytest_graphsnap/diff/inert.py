"""Rules that take out what changes no result. A file keeps these; a comparison only notes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from functools import cached_property

from ..canonical import form
from ..canonical.rewrite import Draft, Rules
from ..canonical.spelling import updated, without
from ..graph import ops
from ..graph.model import Graph
from ..graph.modes import CUSTOM_GRAD, NO_GRAD, autocast_in
from ..graph.node import Node
from ..graph.tags import Flag
from ..graph.values import Operand, Ref, State

RULES = Rules(form.RULES)

_HAS_TWIN = ops.words(
    "add sub mul div pow neg abs exp log sqrt rsqrt reciprocal relu tanh sigmoid clamp clamp_min "
    "clamp_max masked_fill index_add index_copy scatter scatter_add addcmul addcdiv addmm baddbmm "
    "tril triu cos sin floor round square lerp cumsum bitwise_and bitwise_or bitwise_not"
)
#: Autograd keeps these operations' results; and it keeps the operands of all but these.
_SAVES_RESULT = ops.words(
    "relu sigmoid tanh softmax log_softmax softmin exp exp2 expm1 sqrt rsqrt reciprocal tan norm "
    "vector_norm std prod cumprod logsumexp logcumsumexp amax amin max min median inverse inv "
    "scaled_dot_product_attention lstm gru rnn_tanh rnn_relu cdist pdist"
)
_SAVES_NO_OPERAND = ops.VIEWS | ops.words(
    "add sub neg sum mean cumsum cat stack clone to pad repeat flip roll tril triu copy setitem "
    "eq ne gt ge lt le isnan isinf isfinite argmax argmin relu sigmoid tanh softmax exp"
)


class Relaxed(Draft):
    """A graph with the inert parts taken out, and a tally of them by module."""

    def __init__(self, graph: Graph, rules: Rules = RULES, with_joint: bool = False) -> None:
        super().__init__(graph.nodes, graph.state)
        self.graph = graph
        self.taken_out: Counter[tuple[str, str]] = Counter()
        self.across_modules = rules is not RULES
        self.gradients_shown = with_joint
        self.simplify(rules)

    def note(self, node: Node, what: str, result: Node | Operand | None) -> Node | Operand | None:
        if result is not None:
            self.taken_out[node.module, what] += 1
        return result

    def prune(self) -> None:
        super().prune()
        for lookup in ("unobserved", "overwrites_saved", "exposed"):
            self.__dict__.pop(lookup, None)

    @cached_property
    def overwrites_saved(self) -> set[int]:
        """The writes to a tensor that autograd may have kept, after which `backward` raises."""
        memory, found = self._before, set()
        saved: set[Hashable] = set()
        for index in self.sequence:
            node, targets = self.nodes[index], memory.writes.get(index, ())
            if any(memory.storage(target) in saved for target in targets):
                found.add(index)
            if NO_GRAD in node.modes or CUSTOM_GRAD in node.modes:
                continue
            name = ops.base_name(node.op).rstrip("_")
            if name in _SAVES_RESULT or (node.kwargs.get("inplace") and name not in ops.DROPOUTS):
                saved.add(memory.storage(Ref(index)))
            scales = name in ("mul", "div", "masked_fill") and node.operands[:1] == [*node.args[:1]]
            if name not in _SAVES_NO_OPERAND and name not in ops.DROPOUTS:
                alone = scales and (len(node.operands) == 1 or name == "masked_fill")
                kept = node.operands[1:] if alone else node.operands
                saved.update(memory.storage(o) for o in kept if o not in targets)
        return found

    @cached_property
    def exposed(self) -> tuple[set[Hashable], set[Hashable]]:
        """The storages that the call hands out, and those that were there before it."""
        storage, nodes = self._before.storage, [(i, self.nodes[i]) for i in self.sequence]
        handed = {storage(o) for _, n in nodes if n.op in ("return", "keep") for o in n.operands}
        given = {storage(Ref(index)) for index, node in nodes if node.op == "input"}
        return handed, given | {storage(State(path)) for path in self.state}

    def shares_if_not_copied(self, source: Operand) -> bool:
        """Whether the current copy keeps a result apart from a tensor that someone holds."""
        handed, given = self.exposed
        mine, theirs = self._before.storage(Ref(self.index)), self._before.storage(source)
        return mine in handed and (theirs in handed or theirs in given)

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
            held = nodes[index].op in ("input", "gap") or Flag.GLOBAL in nodes[index].tags
            held = held or any(nodes[user].op in ("keep", "escape") for user in users)
            until = end if held else max((order[user] for user in users), default=0)
            storage = memory.storage(Ref(index))
            needed_until[storage] = max(needed_until.get(storage, 0), until)
        return found


def _relaxed(draft: Draft) -> Relaxed:
    assert isinstance(draft, Relaxed)
    return draft


def untouched(node: Node, draft: Draft) -> bool:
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
    if "channels_last" in repr(node.kwargs) or not untouched(node, draft):
        return None
    if _relaxed(draft).shares_if_not_copied(source):
        return None
    return _relaxed(draft).note(node, "a copy that nothing writes to", draft.bypass(node))


@RULES.on("Tensor.contiguous")
def contiguous(node: Node, draft: Draft) -> Operand | None:
    return draft.bypass(node) if not node.kwargs and untouched(node, draft) else None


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
    unseen = same_modes and draft.index in _relaxed(draft).unobserved
    if not (idle or (unseen and draft.index not in _relaxed(draft).overwrites_saved)):
        return None
    op = node.op if flagged else "torch." + node.op[7:-1]
    twin = node.calling(op, *node.args, **without(node, "inplace"))
    what = f"an in-place `{ops.base_name(op)}` on a tensor that nothing else reads"
    return _relaxed(draft).note(node, what, twin)


@RULES.on("torch.softmax torch.log_softmax torch.sum torch.mean torch.cumsum")
def idle_dtype(node: Node, draft: Draft) -> Node | Operand | None:
    source = draft.tensor(node.args[0]) if "dtype" in node.kwargs else None
    if not source or not source.floating or source.dtype != node.dtype:
        return None
    if autocast_in(node.modes):
        return None
    what = f"a cast to {node.dtype}, which does nothing here"
    return _relaxed(draft).note(node, what, updated(node, without(node, "dtype")))
