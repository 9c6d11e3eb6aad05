"""The two sides of a rewrite, and which of their nodes differ. Needs no torch."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ...graph import ops
from ...graph.facts import facts
from ...graph.node import Node
from ...graph.syntax import template
from ...graph.types import TensorType, tensors_in
from ...graph.values import Operand, Ref
from ...runtime.program import Program
from ...verify.leaves import Leaf


@dataclass(frozen=True)
class Rewrite:
    """Two programs with the same leaves and the same shared nodes."""

    old: Program
    new: Program
    #: Whether the results are checks, which are compared by the way that they go.
    about_checks: bool = False
    #: Whether the results also have to lie in memory alike.
    about_strides: bool = False
    #: Whether the model goes on to look for NaN, so that NaN is a result like any other.
    nan_is_read: bool = False
    #: The real tensors of some leaves, by their indices. With any, these are the only trial.
    given: tuple[tuple[int, Any], ...] = field(default=(), compare=False)

    @property
    def sides(self) -> tuple[Program, Program]:
        return self.old, self.new

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return self.old.leaves

    def nodes(self) -> Iterator[Node]:
        """Yield the shared nodes, and each side's own."""
        yield from (*self.old.nodes, *self.new.own)

    @property
    def elements(self) -> int:
        """How many elements the leaves and the results of all nodes hold."""
        made = (tensor for node in self.nodes() for tensor in tensors_in(node.type))
        return sum(leaf.type.numel for leaf in self.leaves) + sum(t.numel for t in made)

    @cached_property
    def key(self) -> Hashable:
        """A cache key, which is equal for the same rewrite in another layer."""
        sides = [(_key(p.nodes), p.shared, p.results, _key(p.guards)) for p in self.sides]
        return (self.leaves, *sides, self.about_checks, self.about_strides, self.nan_is_read)

    @cached_property
    def differing(self) -> list[list[int]]:
        """For each side, the indices of the nodes whose call on these operands the other lacks."""
        old, new = self._value_numbers
        return [
            [at for at, number in enumerate(mine) if number not in theirs]
            for mine, theirs in ((old, set(new)), (new, set(old)))
        ]

    def is_trivial(self) -> bool:
        """Return whether both sides are the same operations, although one may repeat some."""
        if any(_is_unique(node) for program in self.sides for node in program.own):
            return False
        old, new = (
            [(numbers[result.index], result.item) for result in program.results]
            for program, numbers in zip(self.sides, self._value_numbers)
        )
        return old == new

    def in_exact_arithmetic(self) -> Rewrite:
        """Return the rewrite without its casts between floats, and with one dtype for all floats.

        It is for `is_trivial`, and not to be run.
        """
        return Rewrite(_without_float_dtypes(self.old), _without_float_dtypes(self.new))

    @cached_property
    def _value_numbers(self) -> list[list[int]]:
        """For each side, a number for each value. Equal calls on equal operands get one."""
        table: dict[Hashable, int] = {}
        found = []
        for program in self.sides:
            numbers = list(range(-program.start, 0))
            for node in program.own:
                operands = [(numbers[o.index], o.item) for o in node.operands if type(o) is Ref]
                if ops.commutes(node):
                    operands.sort()
                key = (template(node), *operands, node.type, ops.counted_modes(node))
                numbers.append(table.setdefault(key, len(table)))
            found.append(numbers)
        return found


def _is_unique(node: Node) -> bool:
    """Return whether making this call twice is not the same as making it once."""
    known = facts(node.op)
    effect = ops.ordered(node) or bool(ops.written(node))
    has_no_elements = 0 in (node.shape or ())
    has_garbage = known.uninitialised and not has_no_elements
    return effect or node.op == "gap" or known.dropout or has_garbage


def _without_float_dtypes(program: Program) -> Program:
    """Return the program with all floats typed as float64, and its float casts bypassed."""
    sources: dict[Operand, Ref] = {}
    nodes: dict[int, Node] = {}
    for at, node in program.indexed():
        node = node.in_place_of(node, [sources.get(one, one) for one in node.operands])
        if type(result := node.type) is TensorType and result.floating and not ops.reads_bits(node):
            if _is_plain_float_cast(program, node):
                sources[Ref(at)] = node.args[0]
            kwargs = {key: value for key, value in node.kwargs.items() if key != "dtype"}
            result = replace(result, dtype="float64")
            node = replace(node.calling(node.op, *node.args, **kwargs), type=result)
        nodes[at] = node
    results = tuple(sources.get(one, one) for one in program.results)
    return replace(program.with_nodes(nodes), results=results)


def _is_plain_float_cast(program: Program, node: Node) -> bool:
    if not ops.is_cast(node) or len(node.args) != 1 or len(node.kwargs) != 1:
        return False
    source = program.type_of(node.args[0])
    return type(source) is TensorType and source.floating and not ops.counted_modes(node)


def _key(nodes: tuple[Node, ...]) -> Hashable:
    return tuple([(template(node), tuple(node.operands), node.type, node.modes) for node in nodes])
