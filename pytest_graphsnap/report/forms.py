"""Operations without their sizes and names, as they are in any model that runs the same code."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction

from ..diff.detect.arguments import sources
from ..diff.detect.node_diff import counted_modes
from ..diff.detect.node_kinds import SIZE_KEYS
from ..diff.differences import Rewired
from ..diff.match.matching import Matching
from ..diff.match.side import Side, role_of
from ..graph import ops
from ..graph.names import path_stem
from ..graph.node import Node
from ..graph.paths import last_part, relative, within, without_indices
from ..graph.syntax import fill, template
from ..graph.types import tensors_in
from ..graph.values import Make, Operand, Ref, State, Value, items_of
from .wording.value_names import origin

#: Every whole number that these take by position is a size; of the others, those in a sequence.
_ALL_SIZES = ops.words("arange eye")
_SIZED = ops.words(
    "reshape view _unsafe_view expand unflatten zeros ones full empty rand randn new_zeros "
    "new_ones new_full new_empty split split_with_sizes"
)
_REACH = 16
#: In a module with more nodes, counting is slow, and a name tells a node apart as well.
_MOST_COUNTED = 2_000


def resizing(was: Sequence[Value], now: Sequence[Value]) -> Hashable:
    """Return the factors by which sizes have changed: 8 to 16 is the same edit as 32 to 64."""
    if len(was) != len(now):
        return len(was), len(now)
    return tuple(
        (at - len(was), Fraction(b, a) if type(a) is type(b) is int and min(a, b) > 0 else (a, b))
        for at, (a, b) in enumerate(zip(was, now))
        if a != b
    )


def edit_of(a: Node, b: Node, keys: Sequence[int | str]) -> Hashable:
    """Return the arguments that differ, before and after."""
    texts = dict(sources(a)), dict(sources(b))

    def edit(key: int | str) -> Hashable:
        was, now = (
            n.kwargs.get(key) if isinstance(key, str) else next(iter(n.args[key:]), None)
            for n in (a, b)
        )
        sized = key in SIZE_KEYS or (isinstance(key, int) and ops.base_name(b.op) in _SIZED)
        if sized and items_of(was) and items_of(now):
            return resizing(items_of(was), items_of(now))
        return texts[0].get(key), texts[1].get(key)

    return tuple((key, edit(key)) for key in keys)


def _blanked(value: Value, is_size: Callable[[int], bool]) -> Hashable:
    if type(value) is Ref or type(value) is State:
        return Ref
    if type(value) is Make or type(value) is tuple:
        kind = value.kind if type(value) is Make else ""
        return kind, *(_blanked(item, is_size) for item in items_of(value))
    return int if type(value) is int and value > 1 and is_size(value) else value


class Forms:
    def __init__(self, digest: Callable[[Hashable], str]) -> None:
        self._digest = digest
        self._wired: dict[Side, dict[int, str]] = {}
        self._inputs: dict[Side, dict[str, Ref | None]] = {}
        self._given: dict[Side, set[int | None]] = {}
        self._members: dict[Side, dict[Hashable, list[int]]] = {}
        self._turns: dict[Hashable, dict[int, int]] = {}
        self._twins: dict[Hashable, dict[int, Hashable]] = {}

    def call(self, side: Side, index: int) -> Hashable:
        node = side.nodes[index]
        return node.op, role_of(node), *((key, b) for key, _, b in self._arguments(side, node))

    def with_sizes(self, side: Side, index: int) -> str:
        """Return a node's call without its operands, if `call` leaves sizes out of it."""
        node = side.nodes[index]
        given = self._arguments(side, node)
        sized = any(blank != _blanked(value, lambda _: False) for _, value, blank in given)
        return fill(template(node), "_" * len(node.operands)) if sized else ""

    def _arguments(self, side: Side, node: Node) -> list[tuple[int | str, Value, Hashable]]:
        name = ops.base_name(node.op)

        def blanked(key: int | str, value: Value) -> Hashable:
            if key in SIZE_KEYS or (type(key) is int and name in _ALL_SIZES):
                return _blanked(value, lambda _: True)
            if name in ("getitem", "setitem") and key == 1:
                return _blanked(value, self._bounds(side, node).__contains__)
            return _blanked(value, lambda _: name in _SIZED and bool(items_of(value)))

        given: list[tuple[int | str, Value]] = [*enumerate(node.args), *sorted(node.kwargs.items())]
        return [(key, value, blanked(key, value)) for key, value in given]

    def _bounds(self, side: Side, node: Node) -> set[int | None]:
        """In an index, a size is one of the model's inputs, or all or half of an axis."""
        if side not in self._given:
            types = (t for index in side.inputs for t in tensors_in(side.nodes[index].type))
            self._given[side] = {size for t in types for size in t.shape}
        types = (t for o in node.operands[:1] for t in tensors_in(side.draft.type_of(o)))
        own = {size // share for t in types for size in t.shape if size for share in (1, 2)}
        return self._given[side] | own

    def wired(self, matching: Matching, side: Side) -> dict[int, str]:
        """For each node that only this side has: its call, and those of its like that feed it."""
        if side not in self._wired:
            found = self._wired[side] = {}
            for index in side.sequence:
                if matching.pair_of(side, index) is None:
                    node = side.nodes[index]
                    fed = [
                        (found.get(o.index, ""), o.item) if isinstance(o, Ref) else _held(side, o)
                        for o in node.operands
                    ]
                    what = self.call(side, index), counted_modes(node)
                    found[index] = self._digest((*what, *_in_order(node, fed)))
        return self._wired[side]

    def place(self, matching: Matching, side: Side, index: int) -> Hashable:
        """Tell which of its module's values a node reads and feeds, without their names.

        What lies beyond the module is left out: the same code has other neighbours elsewhere.
        """
        own, node = self.wired(matching, side), side.nodes[index]
        only = self._only_input(side).get(node.module)
        read = (o for o in node.operands if not (isinstance(o, Ref) and o.index in own))
        users = (user for user in side.draft.users(index) if user not in own)
        uses = (_use(side, index, user) for user in users)
        near = {(use.op, at) for use, at in uses if within(use.module, node.module)}
        return (
            *_in_order(node, ["input" if o == only else self.told(side, o, index) for o in read]),
            *sorted(near),
        )

    def told(self, side: Side, operand: Operand, reader: int) -> Hashable:
        """Return what an operand is, and which one if the reader's module has several such."""
        if isinstance(operand, State):
            return self.operand(side, operand)
        return self.operand(side, operand), self._twins_around(side, reader).get(operand.index)

    def inner(self, side: Side, index: int) -> Hashable:
        """Tell which of its module's own values a node reads, in the same way in every layer."""
        node = side.nodes[index]
        read = [
            self.told(side, o, index)
            if isinstance(o, Ref)
            and within(side.nodes[o.index].module, node.module)
            and side.nodes[o.index].module != node.module
            else None
            for o in node.operands
        ]
        return _in_order(node, read)

    def turn(self, side: Side, index: int) -> Hashable:
        """Count the equal calls that a node's module makes before it."""
        if len(self._beside(side, index)) > _MOST_COUNTED:
            return side.nodes[index].local_name
        key = side, side.nodes[index].module, side.nodes[index].calls
        if key not in self._turns:
            seen, found = Counter[str](), self._turns.setdefault(key, {})
            for at in self._beside(side, index):
                found[at] = seen[side.calls[at]]
                seen[side.calls[at]] += 1
        return self._turns[key][index]

    def _beside(self, side: Side, reader: int) -> list[int]:
        """Return the nodes of one call of a module."""
        if side not in self._members:
            members = self._members[side] = defaultdict(list)
            for index in side.sequence:
                members[side.nodes[index].module, side.nodes[index].calls].append(index)
        return self._members[side][side.nodes[reader].module, side.nodes[reader].calls]

    def _twins_around(self, side: Side, reader: int) -> dict[int, Hashable]:
        """Name the values in one call of a module that their operation does not tell apart."""
        home, _ = call = side.nodes[reader].module, side.nodes[reader].calls
        if (side, call) not in self._twins:
            own = self._beside(side, reader)
            read = (o.index for at in own for o in side.operands[at] if isinstance(o, Ref))
            known = {at: side.nodes[at] for at in sorted({*own, *read})}
            times, seen = Counter(node.op for node in known.values()), Counter[Hashable]()
            found = self._twins[side, call] = {}
            for at, node in known.items():
                if times[node.op] > 1:
                    path = relative(node.module, home) if within(node.module, home) else None
                    seen[node.op, path] += 1
                    found[at] = path, seen[node.op, path]
        return self._twins[side, call]

    def _only_input(self, side: Side) -> dict[str, Ref | None]:
        """For each module, the one value from outside that its own operations read, if one."""
        if side not in self._inputs:
            found = self._inputs[side] = {}
            for node in side.nodes:
                for operand in (o for o in node.operands if isinstance(o, Ref)):
                    if not within(side.nodes[operand.index].module, node.module):
                        alone = found.setdefault(node.module, operand) == operand
                        found[node.module] = operand if alone else None
        return self._inputs[side]

    @staticmethod
    def operand(side: Side, operand: Operand) -> Hashable:
        if isinstance(operand, State):
            return last_part(operand.path)
        return side.nodes[operand.index].op, operand.item

    def rewiring(self, one: Rewired, was: Operand, now: Operand) -> Hashable:
        """Where two sources do the same, their names are all that tells them apart."""
        (old, new), reader = one.matching.sides, one.node
        assert one.old is not None and one.new is not None
        ends = (old, origin(old, was, one.old)), (new, origin(new, now, one.new))
        kinds = [self.operand(*end) for end in ends]
        names = [_name(*end) for end in ends] if kinds[0] == kinds[1] else []
        calls = [
            self.call(side, o.index) if isinstance(o, Ref) else None
            for side, o in ((old, was), (new, now))
        ]
        at = None if ops.commutes(reader) else reader.operands.index(now)
        return at, *calls, *kinds, *names


def _in_order(node: Node, operands: Sequence[Hashable]) -> tuple[Hashable, ...]:
    return tuple(sorted(operands, key=ascii) if ops.commutes(node) else operands)


def _held(side: Side, tensor: State) -> Hashable:
    """A constant is known by its values."""
    entry = side.draft.state.get(tensor.path)
    return "state", entry and entry.digest


def _name(side: Side, operand: Operand) -> str:
    if isinstance(operand, State):
        return without_indices(operand.path)
    node = side.nodes[operand.index]
    return f"{path_stem(node.module)}.{node.local_name}"


def _use(side: Side, index: int, user: int) -> tuple[Node, int]:
    """Return the first operation downstream that is no view, and which operand of it this is."""
    for _ in range(_REACH):
        later = side.draft.users(user)
        if not (ops.is_view(side.nodes[user].op) and later):
            break
        index, user = user, min(later, key=side.order.__getitem__)
    node = side.nodes[user]
    places = (at for at, o in enumerate(node.operands) if type(o) is Ref and o.index == index)
    return node, 0 if ops.commutes(node) else next(places, 0)
