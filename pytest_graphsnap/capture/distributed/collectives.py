"""Collectives, groups, meshes and placements, as a graph holds them."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...graph.tags import Collective, Reduction
from ...graph.values import Make, Sym, Value
from ..model import walk
from ..pytorch import private
from ..pytorch.frames import reduction_name
from .world import active

NAMESPACES = ("c10d.", "_c10d_functional.", "_c10d_functional_autograd.", "_dtensor.")
_NAMES = {
    "allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all", "broadcast": "broadcast", "barrier": "barrier", "reduce": "reduce",
    "gather": "gather", "scatter": "scatter", "send": "send", "recv": "recv",
}  # fmt: skip
#: For a c10d operator: its function, and the arguments that the operator wraps in a list.
_PUBLIC: dict[str, tuple[str, tuple[int, ...]]] = {
    "allreduce_": ("all_reduce", (0,)),
    "broadcast_": ("broadcast", (0,)),
    "_allgather_base_": ("all_gather_into_tensor", ()),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", ()),
    "reduce_scatter_": ("reduce_scatter", (0, 1)),
}


def collective_name(op: str) -> str | None:
    """Return the collective that an operator performs, such as "all_reduce", or else None."""
    operator = op.removeprefix("torch.ops.")
    if not operator.startswith(NAMESPACES):
        return None
    bare = operator.split(".")[1].replace("_", "")
    return next((name for word, name in _NAMES.items() if word in bare), None)


def group_of(named: dict[str, Any]) -> Any:
    group = named.get("process_group", named.get("group_name", named.get("group")))
    if isinstance(group, str):
        return private.group_named(group)
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def collective_tag(
    name: str, operands: list[Any], named: dict[str, Any], result: Any
) -> Collective:
    """Return a collective's tag. Its size is the bytes of its largest argument or result."""
    sides = (walk.leaves(side) for side in (*operands, *named.values(), result))
    size = max(sum(t.numel() * t.element_size() for t in side) for side in sides)
    return Collective(name, group_of(named).size(), size)


def reduction_tags(named: dict[str, Any]) -> list[Reduction]:
    """Return a tag for how a wrapper's collective reduces, or none if it sums."""
    reduction = encode(named.get("reduce_op"))
    name = reduction.items[0] if isinstance(reduction, Make) else "sum"
    return [] if name == "sum" else [Reduction(name)]


def public_call(
    name: str, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> tuple[str, tuple[Value, ...], dict[str, Value]] | None:
    """Return a c10d operator's call as that of a `torch.distributed` function, if it has one."""
    if name not in _PUBLIC:
        return None
    function, listed = _PUBLIC[name]
    if not all(len(args[at]) == 1 for at in listed):
        return None
    named: dict[str, Value] = {"group": Make("group", kwargs["process_group"].items)}
    if "reduce_op" in kwargs:
        named["op"] = Sym(f"torch.distributed.ReduceOp.{kwargs['reduce_op'].items[0].upper()}")
    if "root_rank" in kwargs:
        named["group_src"] = kwargs["root_rank"]
    operands = tuple(arg[0] if at in listed else arg for at, arg in enumerate(args))
    return f"torch.distributed.{function}", operands, named


def _ranks(ranks: list[int]) -> Value:
    step = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    evenly = range(ranks[0], ranks[-1] + step, step)
    return ("range", evenly.start, evenly.stop, step) if ranks == list(evenly) else tuple(ranks)


def group_value(group: Any, helper: str) -> Make:
    return Make(helper, (_ranks(dist.get_process_group_ranks(group)),))


def encode(value: Any) -> Value:
    """Return a group, a reduction, a mesh or a placement as a graph holds it; else None."""
    if not active():
        return None
    if isinstance(value, dist.ProcessGroup):
        return group_value(value, "group_name")
    if isinstance(value, torch.ScriptObject):
        if "ProcessGroup" in str(private.script_type(value)):
            return group_value(dist.ProcessGroup.unbox(value), "boxed_group")
        if "ReduceOp" in str(private.script_type(value)):
            return Make("reduce_op", (reduction_name(value),))
    if isinstance(value, DeviceMesh):
        ranks = _ranks(value.mesh.flatten().tolist())
        return Make("mesh", (tuple(value.shape), value.mesh_dim_names, ranks))
    if hasattr(value, "is_replicate"):
        detail = [getattr(value, key) for key in ("dim", "reduce_op") if hasattr(value, key)]
        return Make("distributed", (type(value).__name__, *detail))
    return None
