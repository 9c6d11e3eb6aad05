"""Turns one call of a torch function into a node."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...graph import ops
from ...graph.node import Node
from ...graph.tags import Flag, Tags, Writes
from ...graph.types import Type
from ...graph.values import Make, Ref, State, Value
from ..distributed import collectives
from ..model import walk
from ..pytorch.binding import Plan
from ..pytorch.functions import Function
from ..pytorch.tensor_types import result_type, tensor_type
from .dynamic_sizes import Probe, mark, uncertain_axes
from .tape import Tape


@dataclass(slots=True)
class Call:
    """A call before it runs. Its operands are looked up now, since a write rebinds them."""

    function: Function
    op: str
    operands: list[Any]
    named: dict[str, Any]
    args: tuple[Value, ...]
    kwargs: dict[str, Value]
    tags: Tags
    written: list[torch.Tensor]
    #: Whether a size or a number among its arguments depends on values.
    dynamic: bool
    draws: bool = False


def prepare(tape: Tape, function: Function, args: Any, kwargs: dict[str, Any]) -> Call:
    """Bind and encode a call, and save what it is about to overwrite."""
    tape.dynamic = False  # Encoding the arguments sets it.
    op = function.op
    if function.reflected:
        args = (args[1], args[0])
    elif function.attribute or op == "Tensor.__deepcopy__":
        op, args, kwargs = _plain_form(function, args, kwargs)
    plan = function.plan(args, kwargs)
    operands, named = plan.bind(args, kwargs)
    if op == "getitem" or op == "setitem":
        values = (tape.encode(args[0]), tape.encode_index(args[1]), *tape.encode_each(args[2:]))
    else:
        values = tape.encode_each(operands)
    keywords = dict(zip(named, tape.encode_each(named.values()))) if named else named
    call = Call(function, op, operands, named, values, keywords, (), [], tape.dynamic)
    if plan.pure:
        return call
    if function.random or ops.call_draws(op, keywords):
        call.draws = True
        tape.generators.before_draw()
    if function.is_operator:
        _tag_operator(call, plan)
    if plan.writes or call.tags or ops.may_write(op, named):
        _find_writes(tape, call, plan)
    return call


def _plain_form(function: Function, args: Any, kwargs: dict[str, Any]) -> tuple[str, Any, Any]:
    """Return the operation and arguments for an attribute access, `x.where` or a deep copy."""
    op, name = function.op, function.attribute
    if op == "getattr":
        return op, (args[0], name), {}
    if op == "torch.where":  # `x.where(condition, other)` has its operands in another order.
        given = [*args[1:], *(kwargs[key] for key in ("condition", "other") if key in kwargs)]
        return op, (given[0], args[0], given[1]), {}
    if op == "Tensor.__deepcopy__":
        return "torch.clone", args[:1], {}
    if name == "requires_grad":  # True is the default, and is left out.
        return "Tensor.requires_grad_", args[: 1 if args[1] else 2], {}
    return "assign", (args[0], name, args[1]), {}


def _tag_operator(call: Call, plan: Plan) -> None:
    if call.function.random:
        call.tags += (Flag.RANDOM,)
    if plan.aliases and ops.foreign(call.op):
        call.tags += (Flag.VIEW,)
    if collectives.collective_name(call.op):
        if "group_name" in call.named:
            group = collectives.group_of(call.named)
            call.kwargs["group_name"] = collectives.group_value(group, "group_name")
        if call.op.startswith("torch.ops.c10d.") and not plan.writes and "send" not in call.op:
            call.tags += (Writes(0),)  # Their schemas do not say so.


def _find_writes(tape: Tape, call: Call, plan: Plan) -> None:
    """Set `call.written`, tag the writes that only the schema lists, and tell the listeners."""
    given = {str(at): value for at, value in enumerate(call.operands)} | call.named

    def slots(key: str, value: Any) -> Any:
        """Name tensors by their key in `given`, so that `ops.written` answers with such keys."""
        return State(key) if walk.leaves(value) else value if type(value) is not list else None

    args = tuple(slots(str(at), value) for at, value in enumerate(call.operands))
    stand_in = Node(call.op, args, {k: slots(k, v) for k, v in call.named.items()}, tags=call.tags)
    implied = [operand.path for operand in ops.written(stand_in) if isinstance(operand, State)]
    unlisted = [key for key in plan.writes if key not in implied]
    call.tags += tuple(Writes(int(key) if key.isdigit() else key) for key in unlisted)
    call.written = [t for key in (*implied, *unlisted) for t in walk.leaves(given.get(key))]
    for tensor in call.written:
        tape.before_write(tensor, data=not call.function.facts.keeps_data)


def finish(tape: Tape, call: Call, func: Any, args: Any, kwargs: Any, result: Any) -> Ref:
    """Add the node for a call that has run."""
    function, count_varies = call.function, False
    described = tensor_type(result) if type(result) is torch.Tensor else result_type(result)
    if call.draws:
        tape.generators.after_draw()
    if call.dynamic or function.facts.value_sized:
        described, count_varies = _with_uncertain_sizes(tape, call, func, args, kwargs, result)
    if function.is_operator:
        if collective := collectives.collective_name(call.op):
            tag = collectives.collective_tag(collective, call.operands, call.named, result)
            call.tags += (replace(tag, size=None) if call.dynamic else tag,)
            if call.op.startswith("torch.ops.c10d."):
                return _add_collective(tape, call)
        elif ops.foreign(call.op) and described is None and not call.written:
            call.tags += (Flag.EFFECT,)
    if function.name in ("backward", "grad") or function.attribute == "grad":
        call.tags += (Flag.EFFECT,)
    ref = tape.add(call.op, call.args, call.kwargs, described, call.tags)
    tape.bind(result, ref, described)
    if count_varies:
        tape.add("expect", (tape.add("len", (ref,), {}, "int"), len(result)), {})
    return ref


def _add_collective(tape: Tape, call: Call) -> Ref:
    """Write a collective as the public function that runs it and waits, where there is one.

    Otherwise the operator is followed by a `wait`, which writes to the same tensors.
    """
    tag = call.tags[-1]  # The collective's own, which `finish` has just added.
    if public := collectives.public_call(call.function.name, call.args, call.kwargs):
        return tape.add(*public, None, (Writes(0), tag))
    ref = tape.add(call.op, call.args, call.kwargs, "any", call.tags)
    tape.add("wait", (ref, *call.args[:1]), {}, None, (Writes(1),))
    return ref


def _with_uncertain_sizes(
    tape: Tape, call: Call, func: Any, args: Any, kwargs: Any, result: Any
) -> tuple[Type, bool]:
    """Return the result's type with None for uncertain sizes, and whether its length varies."""
    described = result_type(result)
    tensors = walk.leaves(result)
    if not tensors or any(t.is_nested for t in (*tensors, *walk.leaves(args))):
        return described, False
    in_place = call.written and call.written[0] is result and not call.function.facts.keeps_data
    # A write to one tensor keeps its sizes, unlike `out=` or a write to a list of them.
    if in_place and "out" not in call.named and type(call.args[0]) not in (tuple, Make):
        return mark(described, uncertain_axes(tape.type_of(call.args[0]))), False
    tape.dynamic = call.dynamic  # The probe reads it, and a nested call may have changed it.
    probe = Probe(tape, call.function, func, args, kwargs, result)
    return mark(described, probe.axes(call.operands, call.named)), probe.count_varies
