"""Works out from one graph which values each of its tensors can have."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import Literal, TypeAlias

from ...graph import ops
from ...graph.facts import facts
from ...graph.gaps import FLEX
from ...graph.literals import literal_numbers
from ...graph.model import Entry
from ...graph.modes import NO_GRAD
from ...graph.node import Node
from ...graph.tags import Flag
from ...graph.traversal import Upstream, producers, reachable
from ...graph.types import TensorType, tensors_in
from ...graph.values import Operand, Ref, State, Sym
from ...verify.leaves import IGNORED_LABEL
from ..match.side import Side
from .evaluator import can_run

_MINUS_INFINITY = Sym("-torch.inf")
#: How many views a write is followed through.
_MOST_VIEWS = 64
#: A node; or its result after so many writes to that.
_Place: TypeAlias = int | tuple[int, int]


class Domains:
    def __init__(self, side: Side, has_changed: Callable[[Side, State], bool]) -> None:
        self._side, self._has_changed = side, has_changed
        #: What depends on float inputs or state, a draw, a sine or the like, or what cannot be run.
        self._arbitrary = Upstream(self._arbitrary_step)
        self._learning = Upstream(self._learning_step)
        self._masked_out = Upstream(partial(self._infinity_step, _fills_in_infinity))
        self._singular = Upstream(partial(self._infinity_step, _has_poles))

    def is_free(self, value: Operand) -> bool:
        """Return whether trials may choose a value. If not, its real producer has to run."""
        side, result = self._side, self._side.draft.type_of(value)
        if isinstance(value, State) or (node := side.nodes[value.index]).op == "input":
            return True
        if not can_run(node) or self._is_slice_of_state(node) or self.bound(value):
            return True
        plain = isinstance(result, TensorType) and result.static and result.floating
        return plain and value.index in self._arbitrary

    def learns(self, value: Operand) -> bool:
        """Return whether a gradient may be asked for it: it comes from an input or a weight."""
        if isinstance(value, Ref):
            return self._in_the_end(value) in self._learning
        entry = self.entry(value)
        return bool(entry and entry.kind == "param" and not (entry.frozen and self._trains))

    def entry(self, value: Operand) -> Entry | None:
        return self._side.draft.state.get(value.path) if isinstance(value, State) else None

    def is_parameter(self, value: Operand) -> bool:
        return (entry := self.entry(value)) is not None and entry.kind == "param"

    def constant(self, value: Operand) -> Entry | None:
        """Return the row of a tensor whose values the code defines, and that is only read.

        A persistent buffer that is filled with one number may be loaded with any, unless that
        number is what has changed.
        """
        entry = self.entry(value)
        if not (entry and entry.fixed) or self._side.draft.memory.mutated(value):
            return None
        is_loaded = entry.kind != "const" and entry.digest and entry.digest.is_filled
        changed = isinstance(value, State) and self._has_changed(self._side, value)
        return None if is_loaded and not changed else entry

    def stored_values(self, value: Operand) -> tuple[str, ...] | None:
        """Return a constant's elements, if the file spells them out."""
        entry = self.constant(value)
        if not (entry and entry.type and entry.digest and entry.digest.form == "values"):
            return None
        whole = len(entry.digest.numbers) == entry.type.numel and not entry.type.layout
        return entry.digest.numbers if whole else None

    def is_masked_out(self, value: Operand) -> bool:
        """Return whether it may hold a `-inf` that the code wrote, as into attention scores."""
        return isinstance(value, Ref) and self._in_the_end(value) in self._masked_out

    def may_be_singular(self, value: Operand) -> bool:
        """Return whether it is no number for some inputs, as after `log` or a division."""
        return isinstance(value, Ref) and self._in_the_end(value) in self._singular

    def is_probability(self, value: Operand) -> bool:
        if not isinstance(value, Ref) or self._side.draft.memory.mutated(value):
            return False
        return facts(self._side.nodes[value.index].op).probability

    def is_mask(self, value: Operand) -> bool:
        """Return whether an input holds only 0 and 1.

        Floats of 0 and 1 may be any data, unless the model asks which of the two they are.
        """
        if not isinstance(value, Ref) or Flag.MASK not in self._side.nodes[value.index].tags:
            return False
        return not self._is_float(value) or any(map(_tests_equality, self._readers(value)))

    def special_values(self, value: Operand) -> set[int]:
        """Return the other integers that the model looks for in one that held only 0 and 1.

        Those are the label that a loss ignores, or a third state of a mask.
        """
        found: set[int] = set()
        for node in () if self._is_float(value) else self._readers(value):
            if facts(node.op).loss:
                found.add(node.kwargs.get("ignore_index", IGNORED_LABEL))
            elif _tests_equality(node):
                found.update(map(int, literal_numbers(node)))
        return {number for number in found - {0, 1} if type(number) is int and abs(number) < 2**31}

    def bound(self, value: Operand) -> int | None:
        """Return what integers stay below: a draw's range, or the rows of their embedding."""
        return self._bounds.get(value)

    @cached_property
    def flex_samples(self) -> set[int]:
        """The nodes of flex_attention's functions, whose values on zeros say nothing of them."""
        side = self._side

        def is_start(node: Node) -> bool:  # Capture's stand-ins: a score, and four positions.
            return ops.base_name(node.op).endswith("zeros") and node.shape in ((), (4,))

        calls = (node for node in side.nodes if node.op == "gap" and node.args[:1] == (FLEX,))
        mods = (arg for node in calls for arg in node.args[4:6])  # Of `score_mod` and `mask_mod`.
        ends = [arg.index for arg in mods if type(arg) is Ref]
        above = set(
            reachable(
                ends, lambda at: () if is_start(side.nodes[at]) else producers(side.nodes[at])
            )
        )
        starts = (index for index in above if is_start(side.nodes[index]))
        return set(reachable(starts, lambda at: above.intersection(side.draft.users(at))))

    @cached_property
    def reads_nan(self) -> bool:
        """Whether any node of the graph treats NaN in a way of its own."""
        return any(ops.tests_non_finite(self._side.nodes[index]) for index in self._side.sequence)

    def _readers(self, value: Operand) -> Iterator[Node]:
        """Yield the nodes that read a value, also after it was viewed, padded or the like."""
        nodes, start = self._side.nodes, [value.index] if isinstance(value, Ref) else []

        def users(index: int) -> Iterable[int]:
            hands_on = index in start or _rearranges(nodes[index])
            return self._side.draft.users(index) if hands_on else ()

        return (nodes[index] for index in reachable(start, users))

    def _is_float(self, value: Operand) -> bool:
        return any(t.differentiable for t in tensors_in(self._side.draft.type_of(value)))

    @cached_property
    def _trains(self) -> bool:
        """Whether any parameter is trainable. If none is, `learns` takes them all as trainable."""
        return any(e.kind == "param" and not e.frozen for e in self._side.draft.state.values())

    def _arbitrary_step(self, index: int) -> Literal[True] | list[int]:
        node = self._side.nodes[index]
        if facts(node.op).periodic or not can_run(node) or ops.draws(node):
            return True
        floats = list(filter(self._is_float, node.operands))
        return State in map(type, floats) or _latest_first(floats)

    def _learning_step(self, place: _Place) -> Literal[True] | list[_Place]:
        if isinstance(place, tuple):
            return self._makers(place) if self._is_float(Ref(place[0])) or place[1] else []
        node = self._side.nodes[place]
        name = ops.base_name(node.op)
        if NO_GRAD in node.modes or name == "detach":
            return []
        if node.op in ("input", "gap") or name == "requires_grad_":
            return True
        return any(type(o) is State and self.learns(o) for o in node.operands) or self._reads(place)

    def _infinity_step(
        self, is_source: Callable[[Node], bool], place: _Place
    ) -> Literal[True] | list[_Place]:
        if isinstance(place, tuple):
            return self._makers(place)
        node = self._side.nodes[place]
        hands_on = ops.only_moves(node) or facts(node.op).keeps_infinity
        return is_source(node) or (self._reads(place) if hands_on else [])

    def _makers(self, value: tuple[int, int]) -> list[_Place]:
        """Return the last of a value's writes and the value before that; or else its own node."""
        index, writes = value
        return [self._writers[index][writes - 1], (index, writes - 1)] if writes else [index]

    def _reads(self, reader: int) -> list[_Place]:
        """Return a node's producers, each with how many writes to its result the node sees."""
        order = self._side.order if self._writers else {reader: 0}
        return [
            (index, bisect_left(self._writers.get(index, ()), order[reader], key=order.__getitem__))
            for index in _latest_first(self._side.nodes[reader].operands)
        ]

    def _in_the_end(self, value: Ref) -> _Place:
        return value.index, len(self._writers.get(value.index, ()))

    @cached_property
    def _writers(self) -> dict[int, list[int]]:
        """For each float, the nodes that write to it or to a view of it."""

        def floats(operands: list[Operand]) -> list[int]:
            return [o.index for o in operands if isinstance(o, Ref) and self._is_float(o)]

        found: dict[int, list[int]] = {}
        for write, targets in self._side.draft.memory.writes.items():
            viewed = reachable(floats(targets), lambda at: floats(self._side.shares(at)))
            for index in islice(viewed, _MOST_VIEWS):
                found.setdefault(index, []).append(write)
        return found

    def _is_slice_of_state(self, node: Node) -> bool:
        """A slice of a tensor whose values are not stored can be far smaller than that."""
        if node.op != "getitem" or not (isinstance(node.type, TensorType) and node.type.static):
            return False
        table, *indices = node.operands
        return not indices and isinstance(table, State) and not self.stored_values(table)

    @cached_property
    def _bounds(self) -> dict[Operand, int]:
        side, found = self._side, dict[Operand, int]()
        for index in side.sequence:
            node = side.nodes[index]
            if node.op == "torch.randint" and not (node.operands or node.kwargs.get("low")):
                if type(high := node.kwargs.get("high")) is int and high > 0:
                    found[Ref(index)] = high
            elif node.op == "F.embedding" and len(node.operands) == 2:
                ids, table = node.operands[0], side.draft.tensor(node.operands[1])
                while isinstance(ids, Ref) and side.nodes[ids.index].op == "torch.reshape":
                    ids = next(iter(side.nodes[ids.index].operands), State(""))
                computed = isinstance(ids, Ref) and side.nodes[ids.index].op != "input"
                if table and table.shape and (rows := table.shape[0]) and not computed:
                    found[ids] = min(rows, found.get(ids, rows))
        return found


def _latest_first(operands: list[Operand]) -> list[int]:
    """Return the producers, the latest first. A residual would lead a search past all layers."""
    return sorted([o.index for o in operands if type(o) is Ref], reverse=True)


def _fills_in_infinity(node: Node) -> bool:
    known = facts(node.op)
    given = (*node.args, *node.kwargs.values())
    return _MINUS_INFINITY in given and not (known.compares or known.bounds)


def _has_poles(node: Node) -> bool:
    divides = ops.base_name(node.op).rstrip("_") == "div" and type(node.args[-1]) is Ref
    return divides or facts(node.op).poles


def _tests_equality(node: Node) -> bool:
    known = facts(node.op)
    return (known.compares and known.commutes) or (ops.is_cast(node) and node.dtype == "bool")


def _rearranges(node: Node) -> bool:
    return ops.only_moves(node) and len(node.operands) == 1 and node.type is not None
