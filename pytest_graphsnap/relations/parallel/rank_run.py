"""What one rank does in one trial. Its process ends afterwards, so nothing is put back."""

from __future__ import annotations

import gc
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...capture.model.holdings import Holdings
from ...capture.model.reachability import reachable
from ...capture.pytorch import dynamo, frames, private
from ...capture.restore.guard import Guard
from ...capture.restore.random_state import seed_everything
from ...capture.tape.output_structure import exhausted
from ...errors import CaptureError
from ...verify.live.disagreement import Compared, Key
from ...verify.live.random_values import is_plain
from ...verify.live.returned import flattened, paired
from ...verify.live.subject import Setup, differentiate, is_weight
from ...verify.live.trace import Tracer, has_values
from ...verify.live.widening import Widening, is_narrow
from .joined_trace import Link, RankTrace
from .rank_findings import Call, Channel, Unwaited
from .traffic import Traffic, Transfer


@dataclass(frozen=True)
class Job:
    model: Any
    parallelize: Callable[[Any], Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: The inputs whose gradients are compared, by their labels.
    learning: Mapping[str, Tensor]
    #: The reference's results, without values.
    expected: Mapping[str, Tensor]
    #: Without inputs and values, which are in `args` and the `model` already.
    setup: Setup
    traced: bool = False
    #: Whether to stop after `parallelize`, having found the rank's weights.
    only_weights: bool = False


class End(NamedTuple):
    """A tensor that a rank's run leaves, if it does, and the steps of the trace that made it."""

    values: Tensor | None = None
    steps: tuple[int, ...] = ()


@dataclass
class Held:
    """A weight of a rank's, or its local part. `values` is flat."""

    values: Tensor
    #: Its gradient and its update.
    ends: dict[Compared, End] = field(default_factory=dict)
    #: Whether the call computed with it. A stage may keep layers that it never runs.
    used: bool = False


@dataclass
class RankResult:
    held: list[Held]
    #: What each rank has to have whole: the results, and the inputs' gradients.
    whole: dict[Key, End] = field(default_factory=dict)
    drew: str = ""
    rounded: bool = False
    #: The dtypes short of float64 that the call computed in.
    narrow: set[torch.dtype] = field(default_factory=set)
    trace: RankTrace | None = None
    #: The modules of torch's that it had to import.
    imported: Sequence[str] = ()


class RankRun:
    def __init__(self, job: Job, tell: Callable[[Call | Unwaited], None]) -> None:
        self._job, self._traffic = job, Traffic(tell, self._trace_arrival)
        self._tracer: Tracer | None = None
        self._links: dict[Channel, list[Link]] = defaultdict(list)
        #: The link of each recv that has not arrived, by the id of its transfer.
        self._awaited: dict[int, Link] = {}
        #: The storages that were computed with, and the ids of the operands of all operations.
        self._read: set[int | None] = set()
        self._operands: set[int] = set()
        self._narrow: set[torch.dtype] = set()

    def result(self) -> RankResult:
        job = self._job
        gc.freeze()  # From here on, `gc.get_objects()` has only what the user's code makes.
        gc.disable()
        if job.setup.widened:
            torch.set_default_dtype(torch.float64)
        seed_everything(job.setup.seed)
        with self._traffic.watching(), dynamo.eagerly(), torch.enable_grad():
            with Widening(job.setup.widened, Guard(), self._observe):
                call = job.parallelize(job.model)
            if not callable(call):
                raise CaptureError(
                    "`parallelize` has to return what to call with the whole input, such as the "
                    f"sharded model, not {type(call).__name__}."
                )
            made = _made() + [each.value for each in reachable({"": call, "model": job.model})]
            holdings = _holdings(job.model, made)
            weights = {id(weight): (weight, _flat(weight)) for weight in _weights(holdings, made)}
            if job.only_weights:
                return RankResult([Held(values) for _, values in weights.values()])
            return self._call(call, holdings, weights)

    def _call(
        self, call: Any, holdings: Holdings, weights: dict[int, tuple[Tensor, Tensor]]
    ) -> RankResult:
        """Run the sharded call and its backward pass, and collect what they leave.

        `weights` has each weight by id, with its values before the call. The `Guard` watches
        nothing, since nothing is put back.
        """
        job, mode = self._job, Widening(self._job.setup.widened, Guard(), self._observe)
        self._read, self._operands, self._narrow = set(), set(), set()
        seed_everything(job.setup.seed)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(bool(job.setup.grad)))
            if job.traced:
                self._tracer = Tracer(dist.get_rank())
                stack.enter_context(self._tracer.following(holdings))
            with mode:
                returned = _by_expected_path(call(*job.args, **job.kwargs), job.expected)
            differentiate(returned, job.setup.backward, mode)
        for late in _weights(holdings, _made()):  # A stage may be built by the first call.
            if id(late) not in weights and late.grad is not None:
                weights[id(late)] = late, _flat(late)
        held = [self._held(weight, before, mode) for weight, before in weights.values()]
        storages = Counter(private.storage_id(weight) for weight, _ in weights.values())
        for each, (weight, _) in zip(held, weights.values()):
            # A shard may be a view of a whole weight, which is then not the one that is used.
            storage, local = private.storage_id(weight), private.local_part(weight)
            itself = storages[storage] == 1 or id(local) in self._operands
            each.used = storage in self._read and itself
        whole = {(Compared.RESULT, path): self._end(tensor) for path, tensor in returned.items()}
        for name, tensor in job.learning.items():
            whole[Compared.GRADIENT, name] = self._end(tensor.grad)
        trace = RankTrace(self._tracer.trace, self._links) if self._tracer else None
        return RankResult(held, whole, mode.drew, mode.rounded, self._narrow, trace)

    def _end(self, tensor: Tensor | None) -> End:
        if tensor is None:
            return End()
        local = private.local_part(tensor)
        self._traffic.check_use([local])
        steps = self._tracer.makers(local) if self._tracer else ()
        return End(local.detach().to_dense().clone(), steps)

    def _held(self, weight: Tensor, before: Tensor, mode: Widening) -> Held:
        gradient = getattr(weight, "main_grad", weight.grad)  # Megatron's DDP accumulates there.
        if isinstance(gradient, DTensor) and isinstance(weight, DTensor):
            with mode:  # As an optimizer would, this sums a gradient that is `Partial`.
                gradient = gradient.redistribute(placements=weight.placements).to_local()
        ends = {Compared.GRADIENT: self._end(gradient)}
        after, steps = self._end(weight if has_values(private.local_part(weight)) else None)
        update = None
        if after is not None and after.numel() == before.numel():
            update = None if torch.equal(after.flatten(), before) else after.flatten() - before
        return Held(before, ends | {Compared.UPDATE: End(update, steps)})

    # Observing.

    def _observe(self, func: Any, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Called after each ATen operation. Note what it read, and the transfers that it began.

        An operation that began none may not read what a transfer is still writing.
        """
        transfers, self._traffic.recent = self._traffic.recent, []
        name = func.overloadpacket.__name__
        self._operands.update(map(id, operands))
        if not (func.is_view or name.startswith("new_") or name.endswith("_like")):
            self._read.update(map(private.storage_id, operands))
            self._narrow.update(tensor.dtype for tensor in results if is_narrow(tensor.dtype))
            if not transfers:
                self._traffic.check_use(operands)
        for transfer in transfers:
            if func.namespace != "c10d":  # A functional collective works on copies of its own.
                transfer.inputs, transfer.outputs = list(operands), list(results)
            elif frames.called_by_c10d():
                self._traffic.handed_out(transfer)
            self._trace_call(transfer)
        if self._tracer and not transfers:
            self._tracer(func, operands, results)

    def _trace_call(self, transfer: Transfer) -> None:
        """Note which steps made what a transfer sends, so that the ranks' traces can be joined.

        Its result is noted now too. Only a recv's is put off, until its data has arrived.
        """
        if self._tracer:
            link = Link(tuple(at for each in transfer.inputs for at in self._tracer.makers(each)))
            self._links[transfer.call.channel].append(link)
            self._awaited[id(transfer)] = link
            if transfer.call.kind != "recv":
                self._trace_arrival(transfer)

    def _trace_arrival(self, transfer: Transfer) -> None:
        if self._tracer and (link := self._awaited.pop(id(transfer), None)):
            first = len(self._tracer.trace.steps)
            self._tracer.note(transfer.call.kind, transfer.inputs, transfer.outputs, writes=True)
            link.got = range(first, len(self._tracer.trace.steps))


def _by_expected_path(output: Any, expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a rank's results, each whole, under the paths of the reference's that they match."""
    results = flattened(exhausted(output))
    pairs: Mapping[str, str] = {path: path for path in results if path in expected}
    with suppress(CaptureError):  # What is missing is reported with the rest.
        pairs = paired(expected, results).pairs
    return {path: _whole(results[own]) for path, own in pairs.items()}


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _flat(weight: Tensor) -> Tensor:
    return private.local_part(weight).detach().flatten().clone()


def _made() -> list[Any]:
    """Return the modules and tensors that the user's code has made and kept, wherever it has.

    Until the first collection they are listed as they were made, and so alike on each rank.
    """
    kinds = (nn.Module, Tensor)
    found = [weakref.ref(each) for each in gc.get_objects() if issubclass(type(each), kinds)]
    gc.enable()
    gc.collect()
    return [each for reference in found if (each := reference()) is not None]


def _holdings(model: Any, made: list[Any]) -> Holdings:
    """Name the rank's modules by their paths in its copy of the model, or in one that it built."""
    holdings = Holdings(model)
    modules = [each for each in made if issubclass(type(each), nn.Module)]
    modules = list(filter(private.is_built, modules))
    inner = {id(child) for module in modules for child in module.children()}
    for module in modules:
        if id(module) not in inner and holdings.modules.keys().isdisjoint(
            map(id, module.modules())
        ):
            holdings.adopt(module, "", None)
    return holdings


def _weights(holdings: Holdings, others: list[Any]) -> list[Tensor]:
    named = [(paths[0], each) for each, paths in holdings.held.values()]
    named += [("", each) for each in others]
    found = {}
    for name, each in named:
        if issubclass(type(each), Tensor) and is_weight(name, each):
            local = private.local_part(each)
            if is_plain(local) and has_values(local):  # Tracing a pipeline leaves fake weights.
                found[id(each)] = each
    return list(found.values())
