"""What one call does: the table of operations, read together with the call's arguments and tags."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from .facts import Aliases, Draws, Saves, Strides, Updates, facts
from .facts import evaluable as evaluable
from .modes import CUSTOM_GRAD, NO_GRAD, OFF_ANYWHERE, Autocast, Modes
from .node import Node
from .tags import Collective, Flag, Writes
from .types import TensorType, tensors_in
from .values import Operand, Ref, Sym, Value, collect_operands


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Record which way the model's Python code went on a value.
BRANCHES = words("branch expect")
#: Look at a value and compute nothing: a Python branch, an assertion, a value that leaves torch.
CHECKS = BRANCHES | {"escape"}
#: Stay in the graph although nothing reads them.
SINKS = CHECKS | words("input return keep gradient collective")
#: Give a tensor to the caller, or leave it where a later call finds it.
HANDS_OUT = words("return keep")
#: Stand for code that capture could not see.
GAPS = words("gap escape")
#: A call without one of these keywords writes only if its name or its tags say so.
_WRITE_KEYS = words("out inplace running_mean max_norm training use_input_stats")
_DRAW_KEYS = words("dropout_p dropout")
_MODE_KEYS = words("mode rounding_mode")


@lru_cache(maxsize=4096)
def base_name(op: str) -> str:
    """Return "add" for torch.add, Tensor.add and torch.ops.aten.add.Tensor."""
    parts = op.split(".")
    return parts[3] if op.startswith("torch.ops.") and len(parts) > 3 else parts[-1]


def foreign(op: str) -> bool:
    """Whether this is an operator from outside ATen, whose name tells nothing."""
    return op.startswith("torch.ops.") and not op.startswith("torch.ops.aten.")


def commutes(node: Node) -> bool:
    return not node.kwargs and may_commute(node.op)


@lru_cache(maxsize=4096)
def may_commute(op: str) -> bool:
    return facts(op).commutes and not op.startswith(("Tensor.", "torch.ops.")) and not in_place(op)


def value_refs(node: Node) -> list[Ref]:
    return [operand for operand in node.operands if type(operand) is Ref]


# Writes.


@lru_cache(maxsize=4096)
def in_place(op: str) -> bool:
    name = base_name(op)
    marked = name.endswith("_") and not name.endswith("__") and not op.startswith("operator.")
    return (marked and not foreign(op)) or op in ("setitem", "assign")


@lru_cache(maxsize=4096)
def _always_writes(op: str) -> bool:
    return in_place(op) or facts(op).updates is Updates.STATISTICS


def may_write(op: str, kwargs: Mapping[str, object]) -> bool:
    """A quick test, which is false for most calls without tags that write to nothing."""
    return _always_writes(op) or not _WRITE_KEYS.isdisjoint(kwargs)


def written(node: Node) -> list[Operand]:
    """Return the operands that a node writes to."""
    args, kwargs = node.args, node.kwargs
    if not (
        node.tags or _always_writes(node.op) or (kwargs and not _WRITE_KEYS.isdisjoint(kwargs))
    ):
        return []
    targets: list[Value] = [*args[:1]] if in_place(node.op) or kwargs.get("inplace") else []
    targets.append(kwargs.get("out"))
    updates = facts(node.op).updates
    if updates is Updates.LONG_ROWS:
        targets += args[1:2] if "max_norm" in kwargs else ()
    elif updates is Updates.STATISTICS or (updates is not Updates.NOTHING and _trains(node)):
        # They are the last two operands where the signature requires them.
        targets += [kwargs.get("running_mean"), kwargs.get("running_var"), *args[1:][-2:]]
    for tag in node.tagged(Writes):
        at = tag.argument
        targets += [kwargs.get(at)] if isinstance(at, str) else args[at : at + 1]
    return collect_operands(targets, [])


def writes_in(nodes: Sequence[Node], indices: Iterable[int]) -> dict[int, list[Operand]]:
    """Return the operands that each writing node writes to."""
    found = {}
    for index in indices:
        node = nodes[index]
        if (node.kwargs or node.tags or _always_writes(node.op)) and (targets := written(node)):
            found[index] = targets
    return found


def _trains(norm: Node) -> bool:
    default = norm.op == "F.instance_norm"
    return bool(norm.kwargs.get("training", norm.kwargs.get("use_input_stats", default)))


# Storage.


@lru_cache(maxsize=4096)
def is_view(op: str) -> bool:
    """Whether it exists to look at its first operand in another way, even if it may copy."""
    known = facts(op)
    return known.aliases is Aliases.FIRST and not known.dropout and not in_place(op)


@lru_cache(maxsize=4096)
def restrides(op: str) -> bool:
    """Whether it may change, in place, how a tensor views its storage, as `unsqueeze_` does."""
    known = facts(op)
    return in_place(op) and known.aliases is not Aliases.NONE and not known.dropout


@lru_cache(maxsize=4096)
def is_fresh(op: str) -> bool:
    """Whether its result has a storage of its own, unless the call writes or is tagged."""
    return facts(op).aliases is Aliases.NONE


def aliased(node: Node) -> list[Operand]:
    """Return the operands that a node's result may share storage with."""
    if is_fresh(node.op) and not (node.tags or may_write(node.op, node.kwargs)):
        return []
    known = facts(node.op)
    if node.type is None and not in_place(node.op):
        return []
    found: list[Operand] = []
    if known.aliases is Aliases.ANY or Flag.VIEW in node.tags:
        found = node.operands
    elif known.aliases is Aliases.FIRST and not (known.dropout and draws(node)):
        found = collect_operands(node.args[:1], [])
    elif known.aliases is Aliases.ALONE and len(node.operands) == 1:
        found = node.operands
    if node.type is not None and (
        in_place(node.op) or "out" in node.kwargs or "inplace" in node.kwargs
    ):
        return found + written(node)
    return found


def existed_before(node: Node) -> bool:
    """Whether a node's result may be a tensor that was there before the call."""
    return node.op in ("input", "gap") or Flag.GLOBAL in node.tags


def only_moves(node: Node) -> bool:
    """Whether each element of a node's result is one of its operands', or a literal."""
    known = facts(node.op)
    if base_name(node.op) == "interpolate":
        return str(node.kwargs.get("mode", "nearest")).startswith("nearest")
    return known.moves or known.aliases in (Aliases.FIRST, Aliases.ANY)


def reads_bits(node: Node) -> bool:
    """Return whether a node is a `view(dtype)`, which gives its operand's bits another meaning."""
    return base_name(node.op) == "view" and "dtype" in node.kwargs


def is_cast(node: Node) -> bool:
    return facts(node.op).casts and "dtype" in node.kwargs


def is_elementwise(node: Node) -> bool:
    """Whether a node's result has the broadcast shape of its operands, whatever their values."""
    return facts(node.op).elementwise and (base_name(node.op) != "where" or len(node.args) == 3)


def tests_non_finite(node: Node) -> bool:
    """Whether a node treats NaN or infinity in a way of its own, as `x != x` does."""
    known, args = facts(node.op), node.args
    if known.compares and len(args) == 2:
        return args[0] == args[1] or Sym in map(type, args)
    return known.tests_non_finite


def strides_read(node: Node) -> Strides:
    """Return what depends on how a node's operands lie in memory."""
    known = facts(node.op)
    if known.strides:
        return known.strides
    # An ATen operation is often the kernel that was picked, and draws fill memory in its order.
    picked = node.op.startswith("torch.ops.") and not known.contiguous
    drawn = (known.draws or node.kwargs or node.tags) and draws(node)
    return Strides.KERNEL if picked or drawn else Strides.NOTHING


def is_contiguous(node: Node) -> bool:
    """Whether a node's result is contiguous, whatever its operands are."""
    return facts(node.op).contiguous and not ("memory_format" in node.kwargs or written(node))


def saved(node: Node) -> tuple[list[Operand], bool]:
    """Return the operands that autograd may keep for a node, and whether it may keep the result."""
    if CUSTOM_GRAD in node.modes:  # The Function may keep whatever it touches.
        return node.operands, True
    known, results = facts(node.op), tensors_in(node.type)
    if NO_GRAD in node.modes or (results and not any(t.differentiable for t in results)):
        return [], False
    first = collect_operands(node.args[:1], [])
    plain = first == node.operands and _MODE_KEYS.isdisjoint(node.kwargs)
    saves = known.saves_if_plain if plain and known.saves_if_plain is not None else known.saves
    others = node.operands[len(first) :] if Saves.OTHERS in saves else []
    if not (in_place(node.op) or node.kwargs.get("inplace")):
        return (first if Saves.FIRST in saves else []) + others, Saves.RESULT in saves
    # What it overwrites is gone. A method keeps a copy, and an activation works from its result.
    return others, Saves.RESULT in saves or (Saves.FIRST in saves and not known.twin)


# Effects.


def draws(node: Node) -> bool:
    """Whether a node advances a random generator."""
    return (node.tags != () and Flag.RANDOM in node.tags) or call_draws(node.op, node.kwargs)


def call_draws(op: str, kwargs: Mapping[str, Value]) -> bool:
    when = facts(op).draws
    if not when:
        if not kwargs or _DRAW_KEYS.isdisjoint(kwargs):
            return False
        rate = kwargs.get("dropout_p", kwargs.get("dropout"))
    elif when is Draws.ALWAYS:
        return True
    else:
        rate = kwargs.get("p", 0.5)
    return bool(rate and kwargs.get("training", kwargs.get("train", when is not Draws.IF_TRAINING)))


def may_draw(op: str, kwargs: Mapping[str, object]) -> bool:
    """A quick test, as `may_write`."""
    return bool(facts(op).draws) or not _DRAW_KEYS.isdisjoint(kwargs)


def counted_modes(node: Node) -> Modes:
    """Return the modes that can change what a node does."""
    if not node.modes or node.op in CHECKS or node.op == "keep":
        return ()
    if not node.operands or (isinstance(node.type, TensorType) and not node.type.differentiable):
        return ()
    ignores = is_view(node.op) or facts(node.op).ignores_autocast
    counted = (m for m in node.modes if not (ignores and isinstance(m, Autocast)))
    return tuple([mode for mode in counted if mode != OFF_ANYWHERE])


def collectives(node: Node) -> list[Collective]:
    return node.tagged(Collective) if node.tags else []


def ordered(node: Node) -> bool:
    """Whether a node has an effect besides its writes, and so keeps its place among its like."""
    if not node.tags:
        return bool(node.kwargs or facts(node.op).draws) and call_draws(node.op, node.kwargs)
    return Flag.EFFECT in node.tags or bool(node.tagged(Collective)) or draws(node)
