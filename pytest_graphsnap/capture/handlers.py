"""Runs and records one function, by its kind: an operation, a cast, a literal or a read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..graph import ops
from ..graph.tags import Tags
from ..graph.values import Ref, Sym, Value
from . import operation, private, sharding, walk
from .catalog import Function, Kind
from .dynamic import kept_axes, mark
from .meta import needs_value
from .scalars import Traced
from .tape import Tape, result_type

if TYPE_CHECKING:
    from .recorder import Recorder

__tracebackhide__ = True
_DTYPE_WORDS = ops.words("type type_as float double half bfloat16 int long short char byte bool")
_FLEX = (
    "flex_attention cannot be replayed; its operands, scale, score_mod and mask_mod are compared"
)


class Handlers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.by_kind = {
            Kind.OPERATION: self._operation,
            Kind.CAST: self._cast,
            Kind.LITERAL: self._literal,
            Kind.READ: self._read,
            Kind.ESCAPE: self._read,
            Kind.FLEX_ATTENTION: self._flex_attention,
        }

    def _run(
        self, function: Function, func: Any, args: Any, kwargs: Any, written: list[Any]
    ) -> tuple[Any, Tags]:
        """Make the real call. Return its result, and tags for the collectives that it implied."""
        aten, weightless = self._recorder.aten, self._recorder.weightless
        watched = aten.joint is not None or self._recorder.distributed
        if watched:
            aten.implied = []
            aten.resume()
        try:
            if weightless:
                result = weightless.run(function, func, args, kwargs, written)
            else:
                result = func(*args, **kwargs)
        finally:
            if watched:
                aten.suspend()
        return result, tuple(aten.implied) if watched else ()

    def _operation(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, name = self._recorder.tape, function.name
        if name == "setattr" and function.attribute == "data" and self._set_data(func, *args):
            return None
        call = operation.prepare(tape, function, args, kwargs)
        if name == "backward":
            self._recorder.guard.clear_gradients()
        result, implied = self._run(function, func, args, kwargs, call.written)
        if result is NotImplemented:
            return result
        if implied and not sharding.collective_name(call.op):
            call.tags += implied
        if not isinstance(result, torch.Tensor):
            if type(result) in (int, float, bool) and call.operands and ops.foreign(call.op):
                ref = tape.add(call.op, call.args, call.kwargs, result_type(result), call.tags)
                return self._recorder.reads.number(ref, result)
            if name.startswith("_assert") and call.args:
                tape.add("expect", (call.args[0], True), {})
                return result
            if not (
                call.written or walk.leaves(result) or name == "backward" or ops.foreign(call.op)
            ):
                return result
        elif not call.written and call.operands and result is call.operands[0]:
            # Whether an activation is contiguous depends on the device, so that is not asked.
            given = type(call.args[0]) is not Ref or tape.nodes[call.args[0].index].op == "input"
            if name == "contiguous" and given:
                return result
            result = self._twin(result)
        self._recorder.aten.mark(operation.finish(tape, call, func, args, kwargs, result))
        return result

    def _set_data(self, setter: Any, target: torch.Tensor, source: torch.Tensor) -> bool:
        """After `a.data = b`, an activation `a` is simply `b`. Return whether it was one."""
        tape, origin = self._recorder.tape, self._recorder.tape.known(target)
        if joint := self._recorder.aten.joint:
            joint.bind(target, joint.operand(source))
        if not isinstance(origin, Ref) or tape.nodes[origin.index].op == "input":
            return False
        if id(target) in self._recorder.holdings.held:
            return False
        setter(target, source)
        tape.bind(target, tape.operand(source))
        return True

    def _twin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return another object for a tensor that an operation handed back untouched.

        Dropout in eval mode does that, and `x + drop(x)` must not read as `drop(x) + drop(x)`.
        """
        if not tensor.requires_grad:
            twin = tensor.detach()
        elif tensor.layout is not torch.strided or torch.is_inference_mode_enabled():
            return tensor
        else:
            with torch.enable_grad():
                twin = torch.ops.aten.alias.default(tensor)
        if joint := self._recorder.aten.joint:
            joint.alias(private.local_part(tensor), private.local_part(twin))
        return twin

    def _cast(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, source = self._recorder.tape, args[0]
        result, _ = self._run(function, func, args, kwargs, [])
        if not isinstance(result, torch.Tensor):
            return result
        given = (*args[1:], *kwargs.values())
        asked = function.name in _DTYPE_WORDS or result.dtype is not source.dtype
        named: dict[str, Value] = {}
        if asked or any(isinstance(value, torch.dtype | torch.Tensor) for value in given):
            named["dtype"] = Sym(str(result.dtype))
        if kwargs.get("memory_format", torch.preserve_format) is not torch.preserve_format:
            named["memory_format"] = Sym(str(kwargs["memory_format"]))
        if kwargs.get("copy"):
            named["copy"] = True
        if result is source:
            # A module may assign the result back, and then it has to be the same parameter.
            if (
                not named
                or id(source) in self._recorder.holdings.held
                or isinstance(source, nn.Parameter)
            ):
                return result
            result = self._twin(source)
        operand = tape.operand(source)
        if named:
            described = mark(result_type(result), kept_axes(tape.type_of(operand)))
            operand = tape.add("Tensor.to", (operand,), named, described)
            self._recorder.aten.mark(operand)
        tape.bind(result, operand)
        return result

    def _literal(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, position = self._recorder.tape, int(function.name == "new_tensor")
        data = args[position] if len(args) > position else next(iter(kwargs.values()))
        data = kwargs.get("data", data)
        result, _ = self._run(function, func, args, kwargs, [])
        dtype = Sym(str(result.dtype))
        if result is data:
            return result
        if isinstance(data, torch.Tensor):
            source = tape.operand(data)
            described = mark(result_type(result), kept_axes(tape.type_of(source)))
            if function.name in ("tensor", "new_tensor"):
                source = tape.add("torch.detach", (source,), {}, tape.type_of(source))
            ref = tape.add("Tensor.to", (source,), {"dtype": dtype, "copy": True}, described)
        elif _holds_values(data, tape) or (result.is_meta and type(data).__module__ != "numpy"):
            values = tape.encode_index(data, top=False)
            ref = tape.add("torch.tensor", (values,), {"dtype": dtype}, result_type(result))
        elif isinstance(data, list | tuple | int | float) and type(data).__module__ != "numpy":
            ref = tape.unseen.literal(result)
        else:
            ref = tape.unseen.from_outside(result)
        tape.bind(result, ref)
        return result

    def _flex_attention(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        """Its score and mask functions cannot be written down, so record them on one position."""
        recorder, tape = self._recorder, self._recorder.tape
        query, key, value, score_mod, (*blocks, mask_mod), scale = args[:6]
        with recorder.as_the_model():
            position = torch.zeros(4, dtype=torch.int32, device=query.device).unbind()
            mods = score_mod(query.new_zeros(()), *position), mask_mod(*position)
        result, _ = self._run(function, func, args, kwargs, [])
        # Only the key-value blocks: the others derive from them, and vary with torch's release.
        given = tape.encode((query, key, value, *mods, scale, *blocks[2:6]))
        tape.bind(result, tape.add("gap", (_FLEX, *given), {}, result_type(result)))
        return result

    def _read(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, name = self._recorder.tape, function.name
        if self._recorder.weightless and any(
            map(self._recorder.weightless.unknown, walk.leaves(args))
        ):
            raise needs_value(f"a tensor's value (`{name.strip('_')}`)")
        if function.kind is Kind.ESCAPE:
            self._recorder.guard.before_write(
                args[0]
            )  # What leaves may be written to out of sight.
            result, source = func(*args, **kwargs), tape.operand(args[0])
            tape.add("escape", (f"a tensor left torch through `{name.strip('_')}`", source), {})
            tape.unseen.escaped.append(source)
            return result
        call = operation.prepare(tape, function, args, kwargs)
        return self._recorder.reads.read(
            name, call.op, call.args, call.kwargs, func(*args, **kwargs)
        )


def _holds_values(data: Any, tape: Tape) -> bool:
    if isinstance(data, list | tuple):
        return any(_holds_values(item, tape) for item in data)
    return isinstance(data, torch.Tensor | Traced) or id(data) in tape.floats
