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
from ..graph.node import Node
from ..graph.values import Operand, Ref, State

RULES = Rules(form.RULES)

_HAS_TWIN = ops.words(
    "add sub mul div pow neg abs exp log sqrt rsqrt reciprocal relu tanh sigmoid clamp clamp_min "
    "clamp_max masked_fill index_add index_copy scatter scatter_add addcmul addcdiv addmm baddbmm "
    "tril triu cos sin floor round square lerp cumsum bitwise_and bitwise_or bitwise_not"
)


class Relaxed(Draft):
    """A graph with the inert parts taken out, and a tally of them by module."""

    def __init__(self, graph: Graph, rules: Rules = RULES) -> None:
        super().__init__(graph.nodes, graph.state)
        self.graph = graph
        self.taken_out: Counter[tuple[str, str]] = Counter()
        self.across_modules = rules is not RULES
        self.simplify(rules)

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
    given = type(source) is State or draft.nodes[source.index].op == "input"
    if given and any(draft.nodes[u].op in ops.SINKS for u in draft.users.get(draft.index, ())):
        return None  # Without it, the caller would get its own tensor back, or the model's.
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
    if not (idle or (same_modes and draft.index in _relaxed(draft).unobserved)):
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
    if any(mode.startswith("autocast") for mode in node.modes):
        return None
    what = f"a cast to {node.dtype}, which does nothing here"
    return _relaxed(draft).note(node, what, updated(node, without(node, "dtype")))
