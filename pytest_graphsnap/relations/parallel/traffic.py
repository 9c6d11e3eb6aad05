"""Watches the collectives, sends and recvs of one rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...capture.distributed.collectives import collective_name, group_of
from ...capture.model import walk
from ...capture.pytorch import frames, private
from ...capture.pytorch.patch_table import Target, patched
from ...verify.live.trace import user_stack
from .call_log import ANY
from .rank_findings import Broken, Call, Channel, Unwaited

#: These are matched by the size of their output, and other calls by that of their input.
_SIZED_BY_OUTPUT = ("scatter", "recv")


@dataclass
class Transfer:
    """A call that this rank has made."""

    call: Call
    inputs: list[Tensor]
    outputs: list[Tensor]
    work: Any = None


class Traffic:
    """Tells of each call before it is made.

    A collective is waited for at once, so that no result depends on timing. Code that would have
    used its tensors too early is found by `check_use` instead.
    """

    def __init__(
        self, tell: Callable[[Call | Unwaited], None], arrived: Callable[[Transfer], None]
    ) -> None:
        self._tell, self._arrived = tell, arrived
        #: The calls since this was last emptied.
        self.recent: list[Transfer] = []
        #: Those that the user's code has yet to wait for, by the ids of their handles.
        self._pending: dict[int, Transfer] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        def waiting(real: Any) -> Any:
            def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
                with private.no_dispatch_mode():
                    result = real(work, *args, **kwargs)
                    transfer = self._pending.pop(id(work), None)
                    if transfer and transfer.call.kind == "recv":
                        self._arrived(transfer)
                return result

            return wait

        waits = (Target.WORK_WAIT, Target.WORK_GET_FUTURE, Target.WORK_IS_COMPLETED)
        with private.around_collectives(self._issue), patched(dict.fromkeys(waits, waiting)):
            yield

    def _issue(self, operator: Any, named: dict[str, Any], run: Callable[[], Any]) -> Any:
        transfer = _transfer(collective_name(str(operator)) or str(operator), named)
        self._tell(transfer.call)
        result = run()
        if result is not None:
            transfer.work = private.work_of(result)
            if transfer.call.channel.is_collective:
                transfer.work.wait()
        self.recent.append(transfer)
        if transfer.call.kind == "barrier":  # It waits for all earlier collectives.
            pending = self._pending.items()
            self._pending = {key: t for key, t in pending if not t.call.channel.is_collective}
        return result

    def handed_out(self, transfer: Transfer) -> None:
        """Note that Python code has got a call's handle, and has to wait for it."""
        if transfer.work is not None:
            self._pending[id(transfer.work)] = transfer

    def check_use(self, tensors: Sequence[Tensor]) -> None:
        """Raise if a pending call is still writing to any of these tensors."""
        for transfer in list(self._pending.values()):
            if any(_overlap(output, tensor) for output in transfer.outputs for tensor in tensors):
                self._tell(found := Unwaited(transfer.call, user_stack()))
                raise Broken(found)


def _transfer(kind: str, named: dict[str, Any]) -> Transfer:
    """Describe a call, given the arguments of its operator in the `c10d` namespace."""

    def tensors(*prefixes: str) -> list[Tensor]:
        return walk.leaves([value for name, value in named.items() if name.startswith(prefixes)])

    inputs = [] if kind == "recv" else tensors("input", "tensors")
    outputs = [] if kind == "send" else tensors("output", "tensors")
    group, rank = group_of(named), dist.get_rank()
    members = tuple(dist.get_process_group_ranks(group))
    channel = Channel(group.group_name, members)
    if "tag" in named:
        at = named.get("dst", named.get("src"))
        peer = ANY if at is None else members[at]
        channel = Channel(channel.group, (rank, peer) if inputs else (peer, rank), named["tag"])
    sized = outputs if kind in _SIZED_BY_OUTPUT else inputs
    uneven = kind == "all_to_all"
    call = Call(
        kind,
        rank,
        channel,
        user_stack(),
        dtype=str(sized[0].dtype).removeprefix("torch.") if sized else "",
        elements=None if uneven or not sized else sum(tensor.numel() for tensor in sized),
        reduction=frames.reduction_name(named["reduce_op"]) if "reduce_op" in named else "",
        root=members[named["root_rank"]] if "root_rank" in named else None,
        sends=_splits(inputs, named.get("input_split_sizes"), len(members)) if uneven else (),
        expects=_splits(outputs, named.get("output_split_sizes"), len(members)) if uneven else (),
    )
    if kind == "broadcast" and call.root != rank:
        inputs = []
    if kind == "broadcast" and call.root == rank:
        outputs = []
    return Transfer(call, inputs, outputs)


def _splits(tensors: list[Tensor], rows: list[int] | None, members: int) -> tuple[int, ...]:
    """Return the number of elements for each member in one side of an all_to_all."""
    if rows is None:
        return tuple(tensor.numel() for tensor in tensors)
    if not rows:
        return (tensors[0].numel() // members,) * members
    return tuple(count * tensors[0].shape[1:].numel() for count in rows)


def _overlap(pending: Tensor, used: Tensor) -> bool:
    """Return whether two tensors share elements. Of a non-contiguous one only the first counts."""
    used, storage = private.local_part(used), private.storage_id(pending)
    if storage is None or storage != private.storage_id(used):
        return False
    starts = [int(tensor.storage_offset()) for tensor in (pending, used)]
    sizes = [t.numel() if t.is_contiguous() else 1 for t in (pending, used)]
    return max(starts) < min(start + size for start, size in zip(starts, sizes))
