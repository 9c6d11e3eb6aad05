"""Words for what differs about the call as a whole: its inputs, its output, what was recorded."""

from __future__ import annotations

from ...diff import differences as d
from ...diff.inert import HarmlessWrite, IdleCast, IdleCopy, IdleDropout, TakenOut
from ...diff.judge import Judged
from ...graph.syntax import template
from ...graph.types import type_text
from ...graph.values import Ref, State
from ..schema import Line
from .finding import Finding, Order, remark
from .value_names import Lines
from .words import shorten

#: A longer `return` is told by the places that differ.
_WIDEST_RETURN = 100
_CONTAINERS = {"fields": "an object", "row": "a named tuple"}
_PARTS = {
    d.Part.BACKWARD: "the backward pass is",
    d.Part.NUMERICS: "numerics are",
    d.Part.INIT: "initial values (`init=`) are",
    d.Part.COST: "the cost (`cost=`) is",
    d.Part.COMPILE: "graph breaks (`compile=`) are",
}
_CROSSINGS = {
    d.Crossing.CALLS: "is no longer called as before",
    d.Crossing.ARGUMENTS: "is given other arguments",
    d.Crossing.RESULT: "has another of its results read",
    d.Crossing.TYPE: "gives a result of another type",
    d.Crossing.GRADIENTS: "has moved into or out of `no_grad`",
}


def plain_finding(one: Judged) -> Finding:
    """Word a difference that stands alone."""
    match one.difference:
        case d.ArgumentRenamed(before=was, after=now):
            return remark(
                one, f"the positional argument `{was}` is now called `{now}`", Order.INPUTS
            )
        case d.InertPartChanged(part=part, added=added):
            return remark(
                one, f"{'added' if added else 'removed'}: {_inert(part)}", Order.IDLE_PARTS
            )
        case d.CallChanged(callee=callee, what=what):
            return remark(one, f"{callee}, which is ignored, {_CROSSINGS[what]}")
        case d.OutputRetyped(path=path, before=old, after=new):
            types = " -> ".join(type_text(each, long=True) for each in (old, new))
            return remark(one, f"{path} has another type: {types}")
        case d.InputWritten(input=node, added=added):
            return remark(one, f"{template(node)} is {'now' if added else 'no longer'} written to")
        case d.PartCameOrWent(part=part, added=added):
            now = "checked, and not stored yet" if added else "stored, and no longer checked"
            return remark(one, f"{_PARTS[part]} {now}", Order.MEASURES)
        case d.FocusChanged(before=was_on, after=now_on):
            sides = (", ".join(globs) or "the whole model" for globs in (was_on, now_on))
            return remark(one, "the snapshot's focus: {} -> {}".format(*sides))
        case d.Migrated(trials=trials):
            same = f"the results are the same in {trials:,} trials"
            return remark(one, f"the checkpoint has another layout, and after `migrate=` {same}")
        case d.TolerancesChanged(before=a, after=b):
            limits = f"{(a.rtol, a.atol)} -> {(b.rtol, b.atol)}"
            return remark(one, f"the numerics tolerances (rtol, atol): {limits}", Order.MEASURES)
    raise AssertionError(f"no words for {type(one.difference).__name__}")


def _inert(part: TakenOut) -> str:
    match part:
        case IdleCast(dtype=dtype):
            return f"a cast to {dtype}, which does nothing here"
        case HarmlessWrite(op=op):
            return f"an in-place `{op}` on a tensor that nothing else reads"
        case IdleCopy():
            return "a copy that nothing writes to"
        case IdleDropout():
            return "a dropout of rate 0"


def inputs_finding(judged: list[Judged], following: list[Judged]) -> Finding:
    """Return one finding for all changed inputs, which counts what is `following` from them."""
    lines = tuple(_input_line(one.difference) for one in judged)
    title, counted = "inputs changed", tuple(following)
    return Finding(tuple(judged), "", lines, Order.INPUTS, title=title, counted=counted)


def _input_line(one: d.Difference) -> Line:
    match one:
        case d.InputChanged(before=a, after=b) if a and b:
            was, now = type_text(a.type, long=True), type_text(b.type, long=True)
            return " ", f"{template(b)}: {was} -> {now}"
        case d.InputChanged(before=a, after=b) if node := a or b:
            return "-" if a else "+", f"{template(node)}: {type_text(node.type, long=True)}"
        case d.ArgumentsReordered(before=first, after=second):
            return " ", f"the positional arguments: ({', '.join(first)}) -> ({', '.join(second)})"
        case d.FlagChanged(name=name, before=old, after=new):
            return " ", f"{name}: {old} -> {new}"
    raise AssertionError(one)


def output_finding(judged: list[Judged], old: Lines, new: Lines) -> Finding:
    lines = [(sign, "return " + side.returned()) for sign, side in (("-", old), ("+", new))]
    if any(len(text) > _WIDEST_RETURN for _, text in lines) or lines[0][1] == lines[1][1]:
        slots = (one.difference for one in judged if isinstance(one.difference, d.OutputChanged))
        lines = [
            (sign, f"{one.path}: {_slot(side, slot)}")
            for one in slots
            for sign, side, slot in (("-", old, one.before), ("+", new, one.after))
            if slot is not None
        ]
    return Finding(tuple(judged), "", tuple(lines), Order.OUTPUT, title="the output changed")


def _slot(side: Lines, slot: d.Slot) -> str:
    match slot:
        case Ref(index):
            return side.nodes[index].name
        case State(path):
            return path
        case d.Container(kind, fields) if kind in _CONTAINERS:
            return shorten(f"{_CONTAINERS[kind]} of {list(fields)}")
        case d.Container(kind):
            return f"a {kind}"
    return shorten(slot.source) if slot else ""
