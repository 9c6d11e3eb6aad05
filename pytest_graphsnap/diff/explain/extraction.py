"""Writes a claim's two cones as a question: leaves, shared producers, and two programs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ...graph import ops
from ...graph.modes import CUSTOM_GRAD
from ...graph.node import Node
from ...graph.tags import Flag
from ...graph.types import TensorType
from ...graph.values import Make, Operand, Ref, State, Sym, number
from ...runtime.budget import Refused
from ...runtime.question import Leaf, Program, Question, Role
from ...verify.answer import Reason
from ..match.side import Side
from .cuts import Cuts, Key
from .domains import Origins
from .evaluator import can_run
from .subgraphs import Claim, Cone, Demand, Read, TooLarge, cone_of

_MOST_GUARDS = 24
_GUARD_REACH = 400


@dataclass(frozen=True)
class _Use:
    side: Side
    read: Read


class Writer:
    def __init__(
        self, cuts: Cuts, origins: dict[Side, Origins], claim: Claim, with_gradients: bool
    ) -> None:
        self._cuts, self._origins, self._claim = cuts, origins, claim
        self._with_gradients = with_gradients
        #: Where each cut's value is: a leaf, or the result of a shared node.
        self._places: dict[Key, Ref] = {}
        self._leaves: list[Leaf] = []
        self._shared: list[Node] = []
        #: Unlike a product with a mask, `where` keeps an infinity out.
        self._selects_less = False

    def question(self, cones: tuple[Cone, Cone]) -> Question:
        cuts, uses = self._cuts, _uses(cones)
        self._selects_less = _selections(cones[0]) > _selections(cones[1])
        # Both sides get the old one's integers, so that a change to those is not blamed on them.
        real = {key: use[0] for key, use in uses.items() if not self._is_free(use[0])}
        demands = [
            Demand(tuple(use.read for use in real.values() if use.side is side))
            for side in cuts.matching.sides
        ]
        producers = [
            cone_of(cuts, side, demand, (), self._origins[side].is_free)
            for side, demand in zip(cuts.matching.sides, demands)
        ]
        shared_uses = _uses(producers)
        every = {
            k: [*uses.get(k, ()), *shared_uses.get(k, ())]
            for k in uses | shared_uses
            if k not in real
        }
        constants = {key: use for key, use in every.items() if _is_constant(use[0])}
        for key in (key for key in every if key not in constants):
            self._places[key] = Ref(len(self._leaves))
            self._leaves.append(self._leaf(key, every[key]))
        for key, use in constants.items():
            if key in shared_uses or len({one.side for one in use}) == 2:
                self._places[key] = _add_constant(use[0], self._shared, len(self._leaves))
        for cone, demand in zip(producers, demands):
            results = self._write(cone, demand, self._shared, len(self._leaves), {})
            wanted = (key for key, use in real.items() if use.side is cone.side)
            self._places.update(zip(wanted, results))
        old, new = (
            self._program(cone, demand, producers[0] if cone is cones[0] else None)
            for cone, demand in zip(cones, (self._claim.old, self._claim.new))
        )
        return Question(
            tuple(self._leaves), tuple(self._shared), old, new, self._claim.about_checks
        )

    def _is_free(self, use: _Use) -> bool:
        return self._origins[use.side].is_free(use.read[0])

    def _leaf(self, key: Key, uses: list[_Use]) -> Leaf:
        """Where the types differ, as after a change of width, both sides are run on the new one."""
        side, (value, _) = uses[-1].side, uses[-1].read
        result = side.draft.type_of(value)
        if not isinstance(result, TensorType) or not result.static:
            raise Refused(
                Reason.NOT_PURE, side.nodes[value.index].op if isinstance(value, Ref) else ""
            )
        if result.dtype not in _DTYPES or result.layout.startswith(
            ("sparse", "nested", "_mkldnn", "jagged")
        ):
            raise Refused(Reason.NOT_PURE, result.layout or result.dtype)
        entry = side.draft.state.get(value.path) if isinstance(value, State) else None
        if (
            entry
            and entry.kind == "const"
            and len(uses) == 1
            and not side.draft.memory.mutated(value)
        ):
            raise Refused(Reason.UNKNOWN_CONSTANT)
        values = [(self._origins[use.side], use.side, use.read[0]) for use in uses]
        below = next(filter(None, (origins.table_size(v) for origins, _, v in values)), None)
        masked = any(
            isinstance(v, Ref) and Flag.MASK in s.nodes[v.index].tags for _, s, v in values
        )
        if result.floating:
            role = Role.WEIGHT if entry else Role.ACTIVATION
        else:
            role = Role.MASK if result.dtype == "bool" or (masked and not below) else Role.INTEGER
        learns = self._with_gradients and result.floating and any(o.learns(v) for o, _, v in values)
        held = any(
            s.draft.memory.storage(v) in s.given for _, s, v in values if s.draft.memory.writes
        )
        masked_out = result.floating and any(
            o.is_masked_out(v) or (self._selects_less and o.may_be_singular(v))
            for o, _, v in values
        )
        return Leaf(replace(result, layout=""), role, learns, held, below, masked_out)

    def _write(
        self, cone: Cone, demand: Demand, into: list[Node], start: int, moved: dict[int, Ref]
    ) -> list[Ref]:
        """Add a cone's nodes to a list whose first has the index `start`. Return its results."""
        side, places = cone.side, dict(self._places)

        def place(operand: Operand, reader: int) -> Ref:
            if (key := cone.keys.get((operand, reader))) is None:
                assert isinstance(operand, Ref)
                return Ref(moved[operand.index].index, operand.item)
            if key not in places:
                places[key] = _add_constant(_Use(side, (operand, reader)), into, start)
            return places[key]

        for index in sorted(cone.nodes - moved.keys(), key=side.order.__getitem__):
            node = side.nodes[index].rewired(lambda operand, at=index: place(operand, at))  # type: ignore[misc]
            modes = tuple(m for m in node.modes if m != CUSTOM_GRAD)
            moved[index] = Ref(start + len(into))
            into.append(node if modes == node.modes else replace(node, modes=modes))
        return [*(place(*read) for read in demand.reads), *(moved[at] for at in demand.results)]

    def _program(self, cone: Cone, demand: Demand, producers: Cone | None) -> Program:
        nodes: list[Node] = []
        moved: dict[int, Ref] = {}
        start = len(self._leaves) + len(self._shared)
        results = self._write(cone, demand, nodes, start, moved)
        count = len(nodes)
        for guard in () if self._claim.about_checks else self._guards(cone, producers):
            self._write(guard, Demand(), nodes, start, moved)
        return Program(tuple(nodes[:count]), tuple(results), tuple(nodes[count:]))

    def _guards(self, cone: Cone, producers: Cone | None) -> Iterator[Cone]:
        """Yield the checks that can be worked out from the question's values alone.

        A new branch is none of them: what it does on its other way is not known to be the same.
        """
        side, is_old = cone.side, cone.side is self._cuts.matching.old
        near = [cone, *filter(None, [producers])]
        sources = [
            *(index for one in near for index in one.nodes),
            *(value.index for one in near for value, _ in one.keys if isinstance(value, Ref)),
            *(j for j in side.inputs if self._cuts.source(side, Ref(j), j, ()) in self._places),
        ]

        def stops(value: Operand) -> bool:
            own = isinstance(value, Ref) and (
                value.index in cone.nodes or value.index in side.only_checked
            )
            return not own and self._origins[side].is_free(value)

        for check in _checks_after(side, sources):
            if side.nodes[check].op == "expect" or (is_old and side.nodes[check].op == "branch"):
                guard = self._guard(side, check, cone, stops)
                yield from [guard] if guard else ()

    def _guard(
        self, side: Side, check: int, cone: Cone, stops: Callable[[Operand], bool]
    ) -> Cone | None:
        try:
            guard = cone_of(self._cuts, side, Demand(results=(check,)), (), stops)
        except TooLarge:
            return None
        extra = guard.nodes - cone.nodes
        known = all(key in self._places for (_, at), key in guard.keys.items() if at in extra)
        nodes = (side.nodes[index] for index in extra)
        pure = all(can_run(n) and not (ops.written(n) or ops.draws(n)) for n in nodes)
        return guard if known and pure else None


_DTYPES = ops.words("float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool")


def _selections(cone: Cone) -> int:
    names = (ops.base_name(cone.side.nodes[index].op).rstrip("_") for index in cone.nodes)
    return sum(name in ("where", "masked_fill", "setitem", "index_put") for name in names)


def _uses(cones: Iterable[Cone]) -> dict[Key, list[_Use]]:
    """Return each cut's first use by each cone, in an order that is the same in every layer."""
    found: dict[Key, list[_Use]] = {}
    for cone in cones:
        reads = sorted(cone.keys, key=lambda read: cone.side.order[read[1]])
        for key, read in {cone.keys[read]: read for read in reads}.items():
            found.setdefault(key, []).append(_Use(cone.side, read))
    return found


def _checks_after(side: Side, sources: Iterable[int]) -> list[int]:
    """Return the checks that these nodes reach through nodes that feed nothing but checks."""
    pending, seen = list(sources) if side.checks else [], set[int]()
    while pending and len(seen) < _GUARD_REACH:
        users = (u for u in side.draft.users(pending.pop()) if u in side.only_checked)
        fresh = [user for user in users if user not in seen]
        seen.update(fresh)
        pending += fresh
    checks = (index for index in seen if side.nodes[index].op in ops.CHECKS)
    return sorted(checks, key=side.order.__getitem__)[:_MOST_GUARDS]


def _is_constant(use: _Use) -> bool:
    value = use.read[0]
    return isinstance(value, State) and use.side.stored_values(value) is not None


def _add_constant(use: _Use, into: list[Node], start: int) -> Ref:
    value = use.read[0]
    assert isinstance(value, State)
    result, texts = use.side.draft.tensor(value), use.side.stored_values(value)
    assert result is not None and texts is not None
    numbers = (float(text) for text in texts)
    items = tuple(number(n) if result.floating or not n.is_integer() else int(n) for n in numbers)
    flat = TensorType(result.dtype, (len(items),))
    into.append(
        Node("torch.tensor", (Make("list", items),), {"dtype": Sym("torch." + result.dtype)}, flat)
    )
    into.append(
        Node("torch.reshape", (Ref(start + len(into) - 1),), {"shape": result.shape}, result)
    )
    return Ref(start + len(into) - 1)
