"""Calls that differ from an earlier one only in their tensors, as nearly all of a model's do.

Such a call is not bound, encoded and examined again: its node is the earlier one's with other
operands. Only a call that does nothing but return one tensor, of certain sizes, sets a precedent.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ...graph.node import Node
from ...graph.values import Operand, Ref, Sym
from ..pytorch.functions import Function
from ..pytorch.private import PLAIN_TENSORS
from .operation import Call
from .tape import Tape

#: Two values of one of these types that are equal are written alike. Not so 0.0 and -0.0.
_EXACT = frozenset({int, bool, str, type(None), type(...), torch.dtype, torch.device})
_SEQUENCES = frozenset({tuple, list, torch.Size})
#: The cache key of a call: its function and its arguments, with only the types of its tensors.
Form = tuple[Any, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Precedent:
    node: Node
    #: Keeps the id in its form from being used again.
    function: Function
    #: Whether the call's first operand is its first tensor, and not a list or a number.
    tensor_first: bool


#: Nothing in a form or in its node's call belongs to one run, so all runs share them.
PRECEDENTS: dict[Form | None, Precedent] = {}
_MOST = 4096


def form_of(
    tape: Tape, function: Function, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor]
) -> Form | None:
    """Return a call's form, or None if an argument is not plain. Append its tensors to `given`."""
    parts: list[Any] = [id(function), *kwargs]
    plain = _describe((*args, *kwargs.values()) if kwargs else args, parts, given, tape.floats)
    return tuple(parts) if plain else None


def _describe(
    values: Iterable[Any], parts: list[Any], given: list[torch.Tensor], traced: Container[int]
) -> bool:
    """Append the values to `parts` and the tensors to `given`. Return whether all are plain."""
    for value in values:
        kind = type(value)
        parts.append(kind)
        if kind in PLAIN_TENSORS:
            given.append(value)
        elif kind in _EXACT:
            parts.append(value)
        elif kind is float and id(value) not in traced:
            parts.append(value.hex())
        elif kind in _SEQUENCES or kind is slice:
            items = (value.start, value.stop, value.step) if kind is slice else value
            parts.append(len(items))
            if not _describe(items, parts, given, traced):
                return False
        else:
            return False
    return True


def learn(
    form: Form, call: Call, node: Node, given: list[torch.Tensor], operands: list[Operand]
) -> None:
    """Store a call as the precedent for its form, if it qualifies. `operands` match `given`."""
    # Binding may reorder the tensors, which does not show where one of them is given twice.
    in_order = node.operands == operands and len(set(operands)) == len(operands)
    if in_order and _only_computes(call, len(given)):
        if len(PRECEDENTS) >= _MOST:
            PRECEDENTS.clear()
        first = bool(given and call.operands) and call.operands[0] is given[0]
        PRECEDENTS[form] = Precedent(node, call.function, first)


@cache
def cast_to(dtype: torch.dtype) -> Node:
    """Return the node that every plain cast to a dtype repeats, however it is spelled."""
    return Node("Tensor.to", (Ref(0),), {"dtype": Sym(str(dtype))})


def _only_computes(call: Call, tensors: int) -> bool:
    function, facts = call.function, call.function.facts
    if call.tags or call.written or call.draws or call.dynamic:
        return False
    if function.is_operator or function.attribute or facts.uninitialised:
        return False
    return not facts.value_sized or (call.op == "getitem" and tensors == 1)
