"""DTensor, FSDP2, DDP and collectives."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..errors import CaptureError, SettingsError
from ..graph.paths import join
from ..graph.tags import Collective, Flag, Reduction
from ..graph.values import Make, Operand, State, Sym, Value
from . import private, walk
from .describe import tensor_type

if TYPE_CHECKING:
    from .holdings import Holdings
    from .tape import Tape

NAMESPACES = ("c10d.", "_c10d_functional.", "_c10d_functional_autograd.", "_dtensor.")
_NAMES = {
    "allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all", "broadcast": "broadcast", "barrier": "barrier", "reduce": "reduce",
    "gather": "gather", "scatter": "scatter", "send": "send", "recv": "recv",
}  # fmt: skip
_PUBLIC: dict[str, tuple[str, tuple[int, ...]]] = {
    "allreduce_": ("all_reduce", (0,)),
    "broadcast_": ("broadcast", (0,)),
    "_allgather_base_": ("all_gather_into_tensor", ()),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", ()),
    "reduce_scatter_": ("reduce_scatter", (0, 1)),
}
#: Methods of DTensor that are autograd functions, which a function mode is not told about.
DTENSOR_METHODS = ("from_local", "to_local", "redistribute", "full_tensor")


def active() -> bool:
    return dist.is_available() and dist.is_initialized()


def real_rank() -> int | None:
    """Return this process's rank, if it is one of several real ones."""
    several = active() and dist.get_world_size() > 1 and dist.get_backend() != "fake"
    return dist.get_rank() if several else None


@contextmanager
def fake_world(world_size: int, rank: int = 0) -> Iterator[None]:
    if type(world_size) is not int or type(rank) is not int or not 0 <= rank < world_size:
        raise SettingsError(
            f"fake_world({world_size!r}, rank={rank!r}) needs whole numbers, with the rank from 0 "
            "to world_size - 1."
        )
    if active():
        raise CaptureError(
            "fake_world() needs to be the only process group, and one is initialised already. "
            "Leave the other fake_world(), or call torch.distributed.destroy_process_group()."
        )
    hook = sys.excepthook  # init_process_group replaces it, and never puts it back.
    dist.init_process_group("fake", store=private.fake_store(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        sys.excepthook = hook
        if active():
            dist.destroy_process_group()


def dtensor_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def collective_name(op: str) -> str | None:
    """Return "all_reduce" for each of the operators that perform one, and None for the others."""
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
    """The bytes are those of the larger side: what is gathered, or what is then scattered."""
    sides = (walk.leaves(side) for side in (*operands, *named.values(), result))
    size = max(sum(t.numel() * t.element_size() for t in side) for side in sides)
    return Collective(name, group_of(named).size(), size)


def reduction_tags(named: dict[str, Any]) -> list[Reduction]:
    """Say how a wrapper's collective reduces, unless by the default, a sum."""
    reduction = encode(named.get("reduce_op"))
    name = reduction.items[0] if isinstance(reduction, Make) else "sum"
    return [Reduction(name)] * (name != "sum")


def public_call(
    name: str, args: tuple[Value, ...], kwargs: dict[str, Value]
) -> tuple[str, tuple[Value, ...], dict[str, Value]] | None:
    if name not in _PUBLIC:
        return None
    # The operators take a list where the functions take one tensor.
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
            return Make("reduce_op", (private.reduction_name(value),))
    if isinstance(value, DeviceMesh):
        ranks = _ranks(value.mesh.flatten().tolist())
        return Make("mesh", (tuple(value.shape), value.mesh_dim_names, ranks))
    if hasattr(value, "is_replicate"):
        detail = [getattr(value, key) for key in ("dim", "reduce_op") if hasattr(value, key)]
        return Make("distributed", (type(value).__name__, *detail))
    return None


def resolve(tensor: torch.Tensor, tape: Tape) -> Operand | None:
    """Account for a tensor that a wrapper made: a pending result, a shard, a gathered weight."""
    if not active():
        return None
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        pending = tape.operand(private.local_part(tensor))
        op = "torch.ops._c10d_functional.wait_tensor.default"
        return tape.add(op, (pending,), {}, tensor_type(tensor), (Flag.VIEW,))
    modules = sorted(tape.holdings.modules.values(), key=lambda m: tape.place.module not in m[1])
    for module, paths in modules:
        for name, current in private.registered(module)[0].items():
            if current is not None and (current is tensor or private.local_part(current) is tensor):
                owner = tape.place.module if tape.place.module in paths else paths[0]
                return _from_parameter(State(join(owner, name)), current, tensor, tape)
    return None


def _from_parameter(state: State, current: Any, wanted: torch.Tensor, tape: Tape) -> Operand | None:
    stored = tape.holdings.state.get(state.path)
    if stored is None or stored.type is None or not stored.type.layout:
        return None
    found: Operand = state
    if id(current) not in tape.holdings.held:  # FSDP has swapped the gathered weight in.
        tape.gathered(current, state)
        whole = tensor_type(current)
        found = tape.add("Tensor.full_tensor", (state,), {}, whole)
        if whole.dtype != stored.type.dtype:
            found = tape.add("Tensor.to", (found,), {"dtype": Sym(str(current.dtype))}, whole)
    if wanted is not current:
        found = tape.add("Tensor.to_local", (found,), {}, tensor_type(wanted))
    return found


@contextmanager
def as_on_first_call(roots: list[torch.nn.Module]) -> Iterator[None]:
    """Have FSDP2 and DDP start as they do on any training step, and leave them so."""
    modules = [module for root in roots for module in root.modules()] if active() else []
    sharded = [module for module in modules if hasattr(module, "reshard")]
    replicated = [m for m in modules if isinstance(m, torch.nn.parallel.DistributedDataParallel)]
    orders = {id(o): (o, o[:]) for module in sharded for o in private.forward_order(module)}
    syncs = [module.require_forward_param_sync for module in replicated]

    def reset() -> None:
        for module in sharded:
            module.reshard()  # type: ignore[operator]
            for order in private.forward_order(module):
                order.clear()

    reset()
    for module in replicated:
        module.require_forward_param_sync = True
    try:
        yield
    finally:
        reset()
        for order, before in orders.values():
            order[:] = before
        for module, sync in zip(replicated, syncs):
            module.require_forward_param_sync = sync


def fully_sharded(holdings: Holdings) -> bool:
    return active() and any(hasattr(module, "reshard") for module, _ in holdings.modules.values())


def replicas(holdings: Holdings) -> list[Any]:
    return [
        m for m in holdings.wrappers if isinstance(m, torch.nn.parallel.DistributedDataParallel)
    ]


def _finished(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return future


def answering(all_reduce: Any) -> Any:
    """Wrap `all_reduce` for the fake backend: DDP's stock hooks read the result from its future."""

    def answered(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        work = all_reduce(tensor, *args, **kwargs)
        return work and SimpleNamespace(wait=work.wait, get_future=lambda: _finished([tensor]))

    return answered


def mend_fake_ddp(holdings: Holdings) -> None:
    """DDP's own reduction fails an assertion on the fake backend, whose futures are empty."""

    def all_reduce(group, bucket):  # type: ignore[no-untyped-def]  # DDP refuses string annotations.
        dist.all_reduce(bucket.buffer(), group=group)
        return _finished(bucket.buffer())

    for module in replicas(holdings):
        if dist.get_backend(module.process_group) == "fake" and not private.has_comm_hook(module):
            module.register_comm_hook(module.process_group, all_reduce)
