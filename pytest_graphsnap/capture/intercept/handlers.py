"""Runs and records one function, by its kind: an operation, a cast, a literal or a read."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from ...graph import ops
from ...graph.gaps import FLEX
from ...graph.tags import Tags
from ...graph.values import Ref, Sym, Value
from ..distributed import collectives
from ..model import walk
from ..pytorch import private
from ..pytorch.frames import is_users, testing_frame
from ..pytorch.functions import Function, Kind
from ..pytorch.tensor_types import result_type
from ..tape import operation
from ..tape.dynamic_sizes import mark, uncertain_axes
from ..tape.precedents import PRECEDENTS, cast_to, form_of, learn
from ..tape.tape import Tape
from ..tape.traced_numbers import Traced
from ..training.housekeeping import fetches_gradient
from ..weightless.kernels import is_plain_cast
from ..weightless.shapes import needs_value
from .context import Context
from .dispatch_mode import AtenRecorder
from .python_kernels import KernelEntry

__tracebackhide__ = True
_NO_GRADIENT_YET = "`.grad` is None when the code looks at it, so what it does to one is not seen"
_DTYPE_WORDS = ops.words("type type_as float double half bfloat16 int long short char byte bool")


class Handlers:
    def __init__(
        self,
        context: Context,
        aten: AtenRecorder,
        as_the_model: Callable[[bool], AbstractContextManager[None]],
    ) -> None:
        self._tape, self._reads, self._joint = context.tape, context.reads, context.joint
        self._weightless, self._aten, self._as_the_model = context.weightless, aten, as_the_model
        self._context = context
        #: Whether the dispatch mode must also see the operators inside each recorded call.
        self._needs_aten = context.joint is not None or context.status.distributed

    def _run(
        self, function: Function, func: Any, args: Any, kwargs: Any, written: list[Any]
    ) -> tuple[Any, Tags]:
        """Make the real call. Return its result, and tags for the collectives that it implied."""
        aten, weightless, needs_aten = self._aten, self._weightless, self._needs_aten
        if needs_aten:
            aten.implied = []
            aten.resume()
        try:
            if weightless:
                result = weightless.run(function, func, args, kwargs, written)
            else:
                result = func(*args, **kwargs)
        finally:
            if needs_aten:
                aten.suspend()
        return result, tuple(aten.implied) if needs_aten else ()

    def _operation(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        """Run and record an operation, by its precedent if there is one."""
        tape = self._tape
        given: list[torch.Tensor] = []
        form = None if self._needs_aten else form_of(tape, function, args, kwargs, given)
        if precedent := PRECEDENTS.get(form):
            tape.dynamic = False
            operands = []
            for tensor in given:  # Here a loop is quicker than `map` or a comprehension.
                operands.append(tape.operand(tensor))
            if not tape.dynamic:
                if weightless := self._weightless:
                    result = weightless.run_again(precedent, given, function, func, args, kwargs)
                else:
                    result = func(*args, **kwargs) if kwargs else func(*args)
                if precedent.tensor_first and result is given[0]:
                    if function.name == "contiguous" and self._is_input_or_state(operands[0]):
                        return result
                    result = self._new_alias(result)
                tape.add_like(precedent.node, operands, result)
                return result
        sets_data = function.attribute == "data" and function.op == "setattr"
        if sets_data and self._set_data(func, *args):
            return None
        call = operation.prepare(tape, function, args, kwargs)
        operands, count = list(map(tape.operand, given)) if form else [], len(tape.nodes)
        result = self._run_and_record(call, func, args, kwargs)
        if form and isinstance(result, torch.Tensor) and len(tape.nodes) == count + 1:
            learn(form, call, tape.nodes[count], given, operands)
        return result

    def _run_and_record(self, call: operation.Call, func: Any, args: Any, kwargs: Any) -> Any:
        tape, function = self._tape, call.function
        name = function.name
        if name == "backward":
            for listener in tape.listeners:
                listener.before_backward()
        with self._following_kernel(call):
            result, implied = self._run(function, func, args, kwargs, call.written)
        if result is None and function.attribute == "grad":
            self._note_missing_gradient()
        if result is NotImplemented:
            return result
        if implied and not collectives.collective_name(call.op):
            call.tags += implied
        if not isinstance(result, torch.Tensor):
            return self._record_other_result(call, func, args, kwargs, result)
        if not call.written and call.operands and result is call.operands[0]:
            if name == "contiguous" and self._is_input_or_state(call.args[0]):
                return result
            result = self._new_alias(result)
        return self._add_node(call, func, args, kwargs, result)

    def _record_other_result(
        self, call: operation.Call, func: Any, args: Any, kwargs: Any, result: Any
    ) -> Any:
        """Record a call that gave no single tensor. Return what the model gets."""
        name, is_custom = call.function.name, ops.foreign(call.op)
        if type(result) in (int, float, bool) and call.operands and is_custom:
            ref = self._tape.add(call.op, call.args, call.kwargs, result_type(result), call.tags)
            return self._reads.number(ref, result)
        if name.startswith("_assert") and call.args:
            self._tape.add("expect", (call.args[0], True), {})
        elif call.written or walk.leaves(result) or name == "backward" or is_custom:
            self._add_node(call, func, args, kwargs, result)
        return result

    def _add_node(
        self, call: operation.Call, func: Any, args: Any, kwargs: Any, result: Any
    ) -> Any:
        ref = operation.finish(self._tape, call, func, args, kwargs, result)
        if call.function.facts.uninitialised and not call.written:
            self._tape.fills.made(ref, result)
        if self._joint:
            self._joint.mark(ref)
        return result

    def _following_kernel(self, call: operation.Call) -> AbstractContextManager[object]:
        """Return a context in which an operator's kernel is recorded, if that is in Python."""
        tape, function = self._tape, call.function
        key = function.is_operator and private.python_kernel_key(call.op, tape.position.device)
        if not key:
            return nullcontext()
        given = walk.leaves([call.operands, list(call.named.values())])
        if any(tensor.is_meta or type(tensor) not in private.PLAIN_TENSORS for tensor in given):
            tape.declare_gap(f"the kernel of `{function.name}` is followed only on plain weights")
            return nullcontext()
        importlib.import_module("torch._dynamo")  # `custom_op` would, inside the recording.
        composite = key == private.COMPOSITE
        recording = partial(self._as_the_model, self._needs_aten and composite)
        entry = KernelEntry(self._context, call, recording)
        # The joint graph has the operator itself, so the dispatch mode must see that first.
        return self._aten.entering(entry) if self._needs_aten and not composite else entry

    def _note_missing_gradient(self) -> None:
        """Declare a gap if the user's code or `zero_grad` finds no `.grad` before a backward."""
        code = testing_frame().f_code
        asked = is_users(code.co_filename) or code.co_name == "zero_grad"
        if asked and not (self._joint and self._joint.gradients):
            self._tape.declare_gap(_NO_GRADIENT_YET)

    def _is_input_or_state(self, value: Value) -> bool:
        """Whether a value is no activation, whose contiguity would depend on the device."""
        return type(value) is not Ref or self._tape.nodes[value.index].op == "input"

    def _set_data(self, setter: Any, target: torch.Tensor, source: torch.Tensor) -> bool:
        """If `target` is an activation, set its `.data`, bind it to `source`, and return True."""
        tape, origin = self._tape, self._tape.known(target)
        if joint := self._joint:
            joint.bind(target, joint.operand(source))
        if not isinstance(origin, Ref) or tape.nodes[origin.index].op == "input":
            return False
        is_gradient = joint and fetches_gradient(tape.nodes[origin.index])
        if is_gradient or id(target) in tape.holdings.held:
            return False
        setter(target, source)
        tape.bind(target, tape.operand(source))
        return True

    def _new_alias(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return another object for a tensor that an operation handed back untouched.

        Dropout in eval mode does that, and `x + drop(x)` must not read as `drop(x) + drop(x)`.
        """
        if not tensor.requires_grad:
            alias = tensor.detach()
        elif tensor.layout is not torch.strided or torch.is_inference_mode_enabled():
            return tensor
        elif type(tensor) is torch.Tensor and torch.is_grad_enabled() and not tensor.is_nested:
            alias = tensor[...]  # The same as `aten.alias`, in half the time.
        else:
            with torch.enable_grad():
                alias = torch.ops.aten.alias.default(tensor)
        if joint := self._joint:
            joint.alias(private.local_part(tensor), private.local_part(alias))
        return alias

    def _cast(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, source = self._tape, args[0]
        result, _ = self._run(function, func, args, kwargs, [])
        if not isinstance(result, torch.Tensor):
            return result
        if function.name == "cpu":
            tape.read_on_host()
        named = _cast_keywords(function, args, kwargs, result)
        if result is source:
            # A module may assign the result back, and then it has to be the same parameter.
            if not named or id(source) in tape.holdings.held or isinstance(source, nn.Parameter):
                return result
            result = self._new_alias(source)
        tape.dynamic = False
        operand = tape.operand(source)
        if [*named] == ["dtype"] and not (tape.dynamic or self._needs_aten):
            tape.add_like(cast_to(result.dtype), [operand], result)
            return result
        if named:
            described = mark(result_type(result), uncertain_axes(tape.type_of(operand)))
            operand = tape.add("Tensor.to", (operand,), {**named}, described)
            if self._joint:
                self._joint.mark(operand)
        tape.bind(result, operand)
        return result

    def _literal(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        """Run and record `torch.tensor(data)` or the like, as a copy, a list or a constant."""
        tape, position = self._tape, 1 if function.name == "new_tensor" else 0  # After `self`.
        data = args[position] if len(args) > position else next(iter(kwargs.values()))
        data = kwargs.get("data", data)
        result, _ = self._run(function, func, args, kwargs, [])
        dtype = Sym(str(result.dtype))
        if result is data:
            return result
        if isinstance(data, torch.Tensor):
            source = tape.operand(data)
            described = mark(result_type(result), uncertain_axes(tape.type_of(source)))
            if function.name in ("tensor", "new_tensor"):
                source = tape.add("torch.detach", (source,), {}, tape.type_of(source))
            ref = tape.add("Tensor.to", (source,), {"dtype": dtype, "copy": True}, described)
        elif _holds_computed(data, tape) or (result.is_meta and type(data).__module__ != "numpy"):
            values = tape.encode_index(data, top=False)
            ref = tape.add("torch.tensor", (values,), {"dtype": dtype}, result_type(result))
        elif isinstance(data, list | tuple | int | float) and type(data).__module__ != "numpy":
            ref = tape.outside.literal(result)
        else:
            ref = tape.outside.from_outside(result)
        if origin := tape.outside.origins.get(ref.index):
            origin.argument = tape.given.path_of(data)
            in_joint = self._joint and self._joint.known(result)
            origin.in_joint = in_joint.index if type(in_joint) is Ref else None
        tape.bind(result, ref)
        return result

    def _flex_attention(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        """Record a gap, with the score and mask functions as they run on one position."""
        tape = self._tape
        query, key, value, score_mod, (*blocks, mask_mod), scale = args[:6]
        with self._as_the_model(True):
            position = torch.zeros(4, dtype=torch.int32, device=query.device).unbind()
            mods = score_mod(query.new_zeros(()), *position), mask_mod(*position)
        result, _ = self._run(function, func, args, kwargs, [])
        # Only the key-value blocks: the others derive from them, and vary with torch's release.
        given = tape.encode((query, key, value, *mods, scale, *blocks[2:6]))
        tape.bind(result, tape.add("gap", (FLEX, *given), {}, result_type(result)))
        return result

    def _read(self, function: Function, func: Any, args: Any, kwargs: Any) -> Any:
        tape, name = self._tape, function.name
        if self._weightless and any(map(self._weightless.unknown, walk.leaves(args))):
            raise needs_value(f"a tensor's value (`{name.strip('_')}`)")
        if function.kind is Kind.ESCAPE:
            tape.read_on_host()
            tape.before_write(args[0])  # What leaves may be written to out of sight.
            result, source = func(*args, **kwargs), tape.operand(args[0])
            tape.add("escape", (f"a tensor left torch through `{name.strip('_')}`", source), {})
            tape.outside.escaped.append(source)
            return tape.outside.tables.leaving(source, result)
        call = operation.prepare(tape, function, args, kwargs)
        return self._reads.read(name, call.op, call.args, call.kwargs, func(*args, **kwargs))

    BY_KIND: ClassVar[dict[Kind, Callable[..., Any]]] = {
        Kind.OPERATION: _operation,
        Kind.CAST: _cast,
        Kind.LITERAL: _literal,
        Kind.READ: _read,
        Kind.ESCAPE: _read,
        Kind.FLEX_ATTENTION: _flex_attention,
    }


def _cast_keywords(
    function: Function, args: Any, kwargs: Any, result: torch.Tensor
) -> Mapping[str, Value]:
    """Return what a cast asks for, as the keywords of `Tensor.to`. A device is none of them."""
    if is_plain_cast(args, kwargs):
        return cast_to(result.dtype).kwargs
    given = (*args[1:], *kwargs.values())
    asked = function.name in _DTYPE_WORDS or result.dtype is not args[0].dtype
    named: dict[str, Value] = {}
    if asked or any(isinstance(value, (torch.dtype, torch.Tensor)) for value in given):
        named["dtype"] = Sym(str(result.dtype))
    if kwargs.get("memory_format", torch.preserve_format) is not torch.preserve_format:
        named["memory_format"] = Sym(str(kwargs["memory_format"]))
    # By position, it is the flag after `non_blocking`.
    if kwargs.get("copy") or [arg for arg in args if type(arg) is bool][1:] == [True]:
        named["copy"] = True
    return named


def _holds_computed(data: Any, tape: Tape) -> bool:
    if isinstance(data, list | tuple):
        return any(_holds_computed(item, tape) for item in data)
    return isinstance(data, torch.Tensor | Traced) or id(data) in tape.floats
