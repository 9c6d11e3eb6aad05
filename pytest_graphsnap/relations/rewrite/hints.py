"""Reads from a rewrite's nodes what its trials should aim at."""

from __future__ import annotations

from ...canonical.layouts import may_copy
from ...graph import ops
from ...graph.facts import Strides, facts
from ...graph.literals import literal_numbers
from ...graph.node import Node
from ...graph.traversal import producers
from ...graph.types import tensors_in
from ...runtime.program import Program
from ...verify.samples import PLAUSIBLE
from ...verify.trials import FEW_ELEMENTS, Hints
from .sides import Rewrite

#: A call with more numbers holds a table.
MOST_NUMBERS = 4
_MOST_NAMED, _MOST_BOUNDS = 8, 12


def hints_for(rewrite: Rewrite) -> Hints:
    own = (*rewrite.old.own, *rewrite.new.own)
    types = [leaf.type for leaf in rewrite.leaves]
    types += [tensor for node in rewrite.nodes() for tensor in tensors_in(node.type)]
    sizes = sorted({size for t in types for size in t.shape if size and size > 2}, reverse=True)
    steps = (tensor for node in own if facts(node.op).steps for tensor in tensors_in(node.type))
    return Hints(
        numbers=tuple(dict.fromkeys([*_own_numbers(rewrite), *_shared_numbers(rewrite.old)])),
        bounds=(*sizes[-_MOST_BOUNDS:], 2, 1),
        piecewise=any(facts(node.op).piecewise for node in rewrite.nodes()),
        picks=any(facts(node.op).picks for node in rewrite.nodes()),
        few_steps=any(t.numel < FEW_ELEMENTS for t in steps),
        tests_non_finite=any(map(ops.tests_non_finite, own)),
        loss=any(facts(node.op).loss for node in own),
        reads_strides=rewrite.about_strides or _reads_strides(own),
        dropout=any(facts(node.op).dropout and not ops.draws(node) for node in rewrite.nodes()),
        guarded=any(program.guards for program in rewrite.sides),
        float16=any(tensor.dtype == "float16" for tensor in types),
    )


def _own_numbers(rewrite: Rewrite) -> list[float]:
    """Return the numbers that the sides compute with, first those that only one of them names."""
    both: list[float] = []
    for program in rewrite.sides:
        piecewise = any(facts(node.op).piecewise for node in program.own)
        numbers = (number for node in program.own for number in _operand_numbers(node))
        both += dict.fromkeys(number for number in numbers if piecewise or number != 1)
    return list(dict.fromkeys(sorted(both, key=both.count)))[:_MOST_NAMED]


def _operand_numbers(node: Node) -> list[float]:
    """Return the numbers of a call that an operand might come close to."""
    numbers = literal_numbers(node)
    if len(numbers) > MOST_NUMBERS or node.op in ("getitem", "torch.arange"):
        return []
    is_limit = facts(node.op).piecewise and not ops.only_moves(node)
    return [float(n) for n in numbers if n and (is_limit or abs(n) <= PLAUSIBLE)]


def _shared_numbers(program: Program) -> list[float]:
    """Return what the shared nodes compare the leaves with, such as a special token."""
    found: list[float] = []
    for at, node in program.indexed():
        if at < program.start and at in program.varying and facts(node.op).steps:
            tables = (program.node(i) for i in producers(node) if i >= len(program.leaves))
            for source in (node, *(table for table in tables if table.op == "torch.tensor")):
                found += [float(number) for number in literal_numbers(source) if number]
    return list(dict.fromkeys(found))[:_MOST_NAMED]


def _reads_strides(nodes: tuple[Node, ...]) -> bool:
    if any(facts(node.op).strides is Strides.VALUES for node in nodes):
        return True
    return any(may_copy(node.op) for node in nodes) and any(map(ops.written, nodes))
