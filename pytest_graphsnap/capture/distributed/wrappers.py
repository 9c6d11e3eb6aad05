"""DTensor, FSDP2 and DDP around a model, and what they need to run in a fake world."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ..model.holdings import Holdings
from ..pytorch import private
from .world import active


@contextmanager
def as_on_first_call(roots: list[torch.nn.Module]) -> Iterator[None]:
    """Reset FSDP2 and DDP to the start of a step, and restore their bookkeeping afterwards."""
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


def fully_sharded_on_meta(holdings: Holdings) -> bool:
    sharded = [m for m in holdings.all_modules() if hasattr(m, "reshard")] if active() else []
    return bool(sharded) and all(p.is_meta for module in sharded for p in module.parameters())


def replicas(holdings: Holdings) -> list[Any]:
    return [
        m for m in holdings.wrappers if isinstance(m, torch.nn.parallel.DistributedDataParallel)
    ]


def _finished(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return future


def answering(all_reduce: Any) -> Any:
    """Wrap a fake `all_reduce` so that its future holds the tensor, as DDP's stock hooks expect."""

    def answered(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        work = all_reduce(tensor, *args, **kwargs)
        return work and SimpleNamespace(wait=work.wait, get_future=lambda: _finished([tensor]))

    return answered


def mend_fake_ddp(holdings: Holdings) -> None:
    """Give DDP a communication hook on the fake backend, where its own reduction fails."""

    def all_reduce(group, bucket):  # type: ignore[no-untyped-def]  # DDP refuses string annotations.
        dist.all_reduce(bucket.buffer(), group=group)
        return _finished(bucket.buffer())

    for module in replicas(holdings):
        if dist.get_backend(module.process_group) == "fake" and not private.has_comm_hook(module):
            module.register_comm_hook(module.process_group, all_reduce)
