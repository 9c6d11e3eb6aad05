"""Records at ATen level what a function mode cannot see.

That is TorchScript, the insides of vmap, the collectives that DTensor implies, and, for a joint
graph, everything.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...graph import ops
from ...graph.tags import Collective, DividedBy, Tag
from ...graph.values import Ref
from ..distributed import collectives, wrappers
from ..model import walk
from ..pytorch import private
from ..pytorch.frames import framework_step, running_fsdp_group
from ..pytorch.functions import Function, Kind, identify
from ..pytorch.tensor_types import result_type
from ..tape import operation
from ..tape.tape import Tape, Unnameable
from ..weightless.kernels import communicate
from .context import Context
from .python_kernels import KernelEntry

__tracebackhide__ = True
#: What FSDP and DDP do to the activations that pass through them.
_HANDED_ON = ("view", "clone", "detach", "alias")


class AtenRecorder(private.DispatchMode):
    def __init__(self, context: Context) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._context, self._status, self._joint = context, context.status, context.joint
        #: Tags for the collectives inside the function that is being recorded.
        self.implied: list[Tag] = []
        self._entry: KernelEntry | None = None
        self._sharded_without_weights = wrappers.fully_sharded_on_meta(context.tape.holdings)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, status = kwargs or {}, self._status
        inside = status.inside or status.in_backward
        has_wrapper_tensor = any(kind.__name__ in private.WRAPPER_TENSORS for kind in types)
        if has_wrapper_tensor and (inside or self._in_framework()):
            return NotImplemented  # It runs its local operations and collectives, which we see.
        function = identify(func)
        was_inside, status.inside = status.inside, True
        try:
            with private.no_torch_function():
                if function.kind is Kind.QUERY or private.faking():
                    return func(*args, **kwargs)
                return self._record(function, func, args, kwargs, inside)
        finally:
            status.inside = was_inside

    def _in_framework(self) -> str | None:
        return framework_step(self._status.base_frame) if self._status.distributed else None

    def _record(self, function: Function, func: Any, args: Any, kwargs: Any, inside: bool) -> Any:
        """Run and record an operator. If `inside` a recorded call, only the joint tape gets it."""
        weightless, joint = self._context.weightless, self._joint
        tapes: list[Tape] = [] if inside else [self._context.tape]
        phase = self._in_framework()
        if joint is not None:
            tapes.append(joint)
            phase = joint.locate() or phase
        if phase and not self._passes_activation_on(function, args, tapes):
            return self._run_for_wrapper(function, func, args, kwargs, tapes, phase)
        nodeless = self._without_a_node(function.name, tapes, phase)
        calls = [
            (tape, _prepare(tape, function, args, kwargs)) for tape in tapes if tape not in nodeless
        ]
        if weightless and not inside:
            written = calls[0][1].written if calls and calls[0][1] else []
            result = weightless.run(function, func, args, kwargs, written)
        else:
            result = self._run(function, func, args, kwargs)
        for tape in nodeless:
            tape.bind(result, tape.operand(args[0]))
        for tape, call in calls:
            self._add(tape, call, function, func, args, kwargs, result)
        if inside and (tag := self._collective_tag(function, args, kwargs, result)):
            self.implied.append(tag)
        return result

    def _without_a_node(self, name: str, tapes: list[Tape], phase: str | None) -> list[Tape]:
        """Return the tapes on which an operation's result simply stands for its operand."""
        if phase and name in _HANDED_ON:
            return tapes
        return [self._joint] if name == "detach" and self._joint is not None else []

    def _run(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        if self._context.weightless and _leaves_meta(function.name, args, kwargs):
            return torch.zeros_like(args[0], dtype=kwargs.get("dtype"), device=kwargs["device"])
        if self._entry and ops.foreign(function.op):
            return self._run_kernel(self._entry, func, args, kwargs)
        return func(*args, **kwargs)

    def _run_for_wrapper(
        self, function: Function, func: Any, args: Any, kwargs: Any, tapes: list[Tape], phase: str
    ) -> Any:
        """Run an operation that FSDP or DDP makes in `phase`. Only collectives are recorded."""
        weightless, joint = self._context.weightless, self._joint
        if weightless and kwargs.get("device") and self._sharded_without_weights:
            kwargs = {**kwargs, "device": torch.device("meta")}  # A buffer for weights.
        sends = weightless and function.op.startswith("torch.ops.c10d.")
        result = communicate(func, args, kwargs) if sends else func(*args, **kwargs)
        tag = self._collective_tag(function, args, kwargs, result)
        # DDP also broadcasts its bucket order, once, which is no part of the model.
        if tag and (tag.name != "broadcast" or "sync" in phase):
            self._add_collective(tapes, tag, function.plan(args, kwargs).bind(args, kwargs)[1])
        elif joint is not None and self._status.in_backward and not ops.is_view(function.op):
            joint.note_wrapper_step(function.name, [*args, *kwargs.values()])
        return result

    @contextmanager
    def entering(self, entry: KernelEntry) -> Iterator[None]:
        """Have the next custom operator run in `entry`, which records its kernel."""
        self._entry = entry
        try:
            yield
        finally:
            self._entry = None

    def _run_kernel(self, entry: KernelEntry, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a custom operator in `entry`. Its kernel's operations go on the forward tape only."""
        joint, self._joint, self._entry = self._joint, None, None
        try:
            with private.with_torch_function(), entry:
                return func(*args, **kwargs)
        finally:
            self._joint = joint

    def _add_collective(self, tapes: list[Tape], tag: Collective, named: dict[str, Any]) -> None:
        tags: list[Tag] = [tag, *collectives.reduction_tags(named)]
        fsdp = running_fsdp_group() if self._status.in_backward else None
        if fsdp and self._joint is not None:  # One layer's backward gathers the next one's weights.
            module, divisor = fsdp
            if divisor is not None and "reduce" in tag.name:
                tags.append(DividedBy(float(divisor)))
            if known := self._joint.holdings.modules.get(id(module)):
                self._joint.position.module = known[1][0]
        for tape in tapes:
            tape.add_collective(*tags)

    @staticmethod
    def _passes_activation_on(function: Function, args: Any, tapes: list[Tape]) -> bool:
        handed_on = function.name in (*_HANDED_ON, "_to_copy") and bool(tapes)
        return handed_on and all(isinstance(tape.known(args[0]), Ref) for tape in tapes)

    @staticmethod
    def _collective_tag(
        function: Function, args: Any, kwargs: Any, result: Any
    ) -> Collective | None:
        if name := collectives.collective_name(function.op):
            operands, named = function.plan(args, kwargs).bind(args, kwargs)
            return collectives.collective_tag(name, operands, named, result)
        return None

    def _add(
        self,
        tape: Tape,
        call: operation.Call | None,
        function: Function,
        func: Any,
        args: Any,
        kwargs: Any,
        result: Any,
    ) -> None:
        """Put an operator that has run on a tape. `call` is None if it could not be encoded."""
        if function.name == "lift_fresh":
            tape.bind(result, tape.outside.from_outside(result))
        elif call is None:
            reason = f"`{function.name}` took an argument that cannot be written down"
            sources = map(tape.operand, walk.leaves([args, list(kwargs.values())]))
            described = result_type(result)
            op = "gap" if walk.leaves(result) else "escape"
            ref = tape.add(op, (reason, *sources), {}, described if op == "gap" else None)
            tape.bind(result, ref)
        elif function.kind is Kind.READ:
            if tape is not self._joint:
                self._context.reads.read(function.name, call.op, call.args, call.kwargs, result)
        elif walk.leaves(result) or call.written or collectives.collective_name(call.op):
            ref = operation.finish(tape, call, func, args, kwargs, result)
            if tape is not self._joint and call.op.startswith("torch.ops.c10d."):
                self._context.pending.started(ref, result, call.named.get("async_op", True))


def _leaves_meta(name: str, args: Any, kwargs: Any) -> bool:
    """Whether a gradient without values is on its way to a real tensor, such as an input."""
    return name == "_to_copy" and args[0].is_meta and str(kwargs.get("device", "meta")) != "meta"


def _prepare(tape: Tape, function: Function, args: Any, kwargs: Any) -> operation.Call | None:
    if function.name == "lift_fresh":
        return None
    try:
        return operation.prepare(tape, function, args, kwargs)
    except Unnameable:
        return None
