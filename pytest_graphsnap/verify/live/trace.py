"""The fingerprints of every tensor that a run computes, with their places and their operands.

A fingerprint is a sample of a tensor's elements, chosen by their own bits. An element is therefore
kept or dropped alike in every tensor and every run, wherever it was moved to.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...capture.model.holdings import Holdings
from ...capture.pytorch import frames, private
from ...capture.pytorch.patch_table import Target, patched
from ...graph.facts import facts_by_name
from ..agreement import MASKING
from .places import Frame, Place, Stack

#: How many elements a trace keeps at most.
_BUDGET = 2**22
#: A float64 has 52 bits of mantissa. Those below the first four choose the sample, and a number
#: with none set below the first eight, such as 0, 1 or 0.5, says nothing of where it came from.
_SAMPLED_BITS, _TELLING_BITS = 48, 2**44 - 1
#: An interpreter sets this to the module and the frames of the recorded operation that it runs.
RECORDED_PLACE = ContextVar[tuple[str, Stack] | None]("RECORDED_PLACE", default=None)


@dataclass(slots=True)
class Step:
    """One result of one operation."""

    place: Place
    #: The positions of the steps that made or last wrote to its operands.
    reads: tuple[int, ...]
    #: The names of the held tensors among its operands.
    held: tuple[str, ...]
    #: None for a view of all of its operand, and for any view of a tensor that the run was given.
    values: Tensor | None


@dataclass
class Trace:
    """The steps of one run, in order. It can be pickled."""

    steps: list[Step] = field(default_factory=list)
    #: One in `2**level` elements is kept.
    level: int = 0
    #: The steps that made each result, each gradient and each updated weight.
    results: dict[str, tuple[int, ...]] = field(default_factory=dict)
    gradients: dict[str, tuple[int, ...]] = field(default_factory=dict)
    updated: dict[str, tuple[int, ...]] = field(default_factory=dict)


def sampled(values: Tensor, level: int) -> Tensor:
    """Return which of some float64 values are in the sample."""
    bits = (2**level - 1) << (_SAMPLED_BITS - level)
    return values.view(torch.int64).bitwise_and(bits) == 0


def fingerprint(tensor: Tensor, level: int) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_floating_point() or tensor.layout is not torch.strided or tensor.is_nested:
        return torch.empty(0, dtype=torch.float64)
    values = tensor.detach().cpu().double().resolve_neg().reshape(-1)
    values = values[sampled(values, level)] if level else values
    return values[(values.view(torch.int64) & _TELLING_BITS != 0) & (values.abs() < MASKING)]


def user_stack(start: FrameType | None = None) -> Stack:
    return tuple(Frame(*frame) for frame in frames.user_stack(start))


def has_values(tensor: Tensor) -> bool:
    """Return whether a tensor can be read. FSDP frees the memory under some that it keeps."""
    if tensor.is_meta or private.storage_id(tensor) is None:
        return not tensor.is_meta
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()


@dataclass
class _Storage:
    """What made the tensors in one piece of memory."""

    #: By offset, shape and strides.
    views: dict[Any, int] = field(default_factory=dict)
    last_write: int | None = None
    #: The last write through each of the `views`.
    writes: dict[Any, int] = field(default_factory=dict)
    held: str = ""


class Stopped(BaseException):
    """Ends a run after the last step that was wanted."""


class Tracer:
    """Observes one run. With `only`, it fingerprints just those steps, and raises `Stopped`."""

    def __init__(self, rank: int | None = None, only: Sequence[int] = ()) -> None:
        self.trace, self._rank, self._only = Trace(), rank, only
        self._holdings = Holdings(None)
        self._storages: dict[int | None, _Storage] = {}
        self._modules = [""]
        #: Where each node of the autograd graph was made, by its sequence number.
        self._forward: dict[int, tuple[str, Stack]] = {}
        self._kept = 0

    @contextmanager
    def following(self, holdings: Holdings) -> Iterator[None]:
        """Follow module calls, and have attention show its steps as code written by hand does."""
        self._holdings = holdings

        def module_call(real: Any) -> Any:
            def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
                path = holdings.path_of_call(module, self._modules[-1])
                self._modules.append(self._modules[-1] if path is None else path)
                try:
                    return real(module, *args, **kwargs)
                finally:
                    self._modules.pop()

            return call

        with patched({Target.MODULE_CALL: module_call}), sdpa_kernel(SDPBackend.MATH):
            yield

    def begin(self, guard: object, inputs: Sequence[Tensor]) -> Tracer:
        """Note a call's new inputs, whose storages may have the ids of some that were freed."""
        self._storages.update({private.storage_id(tensor): _Storage() for tensor in inputs})
        return self

    def __call__(self, func: Any, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        name, writes = func.overloadpacket.__name__.strip("_"), private.schema_of(func).is_mutable
        self.note(name, operands, results, writes)

    def note(
        self, name: str, operands: Sequence[Tensor], results: Sequence[Tensor], writes: bool
    ) -> None:
        """Add a step for each result. One that `writes` may have results among its operands."""
        if not results:
            return
        module, stack, backward = self._where()
        # Result i of a foreach call reads every n-th operand from i on.
        stride = len(results) if name.startswith("foreach") else 1
        for at, result in enumerate(results):
            own = operands[at % stride :: stride]
            sources = {private.storage_id(tensor): tensor for tensor in own}
            reads = tuple({step for tensor in own for step in self.makers(tensor)})
            held = tuple(filter(None, (self._storage_of(t).held for t in sources.values())))
            key, position = private.storage_id(result), len(self.trace.steps)
            has_nothing_new = facts_by_name(name).uninitialised or not has_values(result)
            if writes:
                self._storage_of(result).last_write = position
                self._storages[key].writes[_geometry(result)] = position
            elif key not in sources:
                self._storages[key] = _Storage(last_write=position)
            else:  # A view.
                is_of_input_or_weight = self._storages[key].last_write is None
                has_nothing_new |= is_of_input_or_weight or result.numel() >= sources[key].numel()
            self._storages[key].views[_geometry(result)] = position
            shape = "" if result.is_nested else str(list(result.shape))
            place = Place(name, shape, module, stack, backward, self._rank)
            self._add(Step(place, reads, held, None), None if has_nothing_new else result)

    def _add(self, step: Step, result: Tensor | None) -> None:
        trace = self.trace
        trace.steps.append(step)
        if result is not None and (not self._only or len(trace.steps) - 1 in self._only):
            step.values = fingerprint(result, trace.level)
            self._kept += len(step.values)
        if self._only and self._only[-1] == len(trace.steps) - 1:
            raise Stopped
        while self._kept > _BUDGET and trace.level < _SAMPLED_BITS // 2:
            trace.level, self._kept = trace.level + 1, 0
            for each in trace.steps:
                if each.values is not None:
                    each.values = each.values[sampled(each.values, trace.level)]
                    self._kept += len(each.values)

    def _storage_of(self, tensor: Tensor) -> _Storage:
        key = private.storage_id(tensor)
        if key not in self._storages:
            name = self._holdings.path_of(tensor, self._modules[-1])
            self._storages[key] = _Storage(held=name or "")
        return self._storages[key]

    def makers(self, tensor: Tensor) -> tuple[int, ...]:
        """Return the step that made a tensor, or those that have written to it since."""
        storage, own = self._storage_of(tensor), _geometry(tensor)
        if (made := storage.views.get(own, storage.last_write)) is None:
            return ()
        writes = storage.writes.items()
        later = [step for view, step in writes if step > made and not _are_chunks(own, view)]
        return tuple(later or [made])

    def _where(self) -> tuple[str, Stack, bool]:
        stack = user_stack()
        if (node := private.current_autograd_node()) is None:
            here = RECORDED_PLACE.get() or (self._modules[-1], stack)
            self._forward.setdefault(private.next_sequence_number() - 1, here)
            return *here, False
        module, forward = self._forward.get(private.sequence_number(node), ("", ()))
        return module, (*stack, *forward), True

    def finish(self, *ends: Mapping[str, Tensor]) -> Trace:
        """Return the trace, given the run's results, gradients and updated weights."""
        results, gradients, updated = (
            {name: self.makers(private.local_part(tensor)) for name, tensor in tensors.items()}
            for tensors in ends
        )
        return replace(self.trace, results=results, gradients=gradients, updated=updated)


def _geometry(tensor: Tensor) -> Any:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return id(tensor)
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _are_chunks(a: Any, b: Any) -> bool:
    """Return whether two views differ only in their offsets, as the gates of a GRU do."""
    return isinstance(a, tuple) and isinstance(b, tuple) and a[0] != b[0] and a[1:] == b[1:]
