"""What passes between an ignored module and its caller, which `ignore=` does not cover."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

from ...graph.measures import Called, Measures
from ...graph.modes import NO_GRAD
from ...graph.paths import parent_of
from ...graph.types import TensorType, Type
from ...graph.values import Operand, Ref
from ..differences import CallChanged, Crossing, NodeDifference, Rewired
from ..match.ignored import Ports
from ..match.side import Side
from ..policy import NOTED
from . import node_kinds
from .node_diff import NodeDifferences, same_type


def differences(nodes: NodeDifferences, old: Measures, new: Measures) -> Iterator[CallChanged]:
    before, after = nodes.ignored.ports
    inside: dict[str, list[NodeDifference]] = defaultdict(list)
    for one in nodes.found if before else ():
        if not (one.inherited or one.kinds.issubset(NOTED)):
            inside[nodes.ignored.around(one.module)].append(one)
    stored = {nodes.matching.old.place(path): one for path, one in (old.calls or {}).items()}
    for root, was in before.items():
        now = after.get(root)
        if now is None or (was.calls and now.calls and len(was.calls) != len(now.calls)):
            yield _changed(root, Crossing.CALLS)
        elif _other_tensors(nodes, root, inside[root]):
            yield _changed(root, Crossing.ARGUMENTS)
        elif inside[root]:  # A call that changes nothing in the module is no change.
            yield from _retyped(nodes, root, was, now)
            yield from _called(nodes, root, stored, new.calls or {})


def _changed(root: str, what: Crossing, its: Iterable[str] = ("compute",)) -> CallChanged:
    return CallChanged(kinds=frozenset(its), module=parent_of(root), callee=root, what=what)


def _called(
    nodes: NodeDifferences, root: str, old: Mapping[str, Called], new: Mapping[str, Called]
) -> Iterator[CallChanged]:
    if root not in old or root not in new:
        # Whose `no_grad` it is was not recorded, and either way it reaches the rest of the model.
        sides = zip(nodes.matching.sides, nodes.ignored.ports)
        if {_stops_gradients(side, ports[root]) for side, ports in sides} == {True, False}:
            yield _changed(root, Crossing.GRADIENTS, ["gradient"])
        return
    a, b = old[root], new[root]
    if a.times != b.times:
        yield _changed(root, Crossing.CALLS)
    elif a.arguments != b.arguments:
        yield _changed(root, Crossing.ARGUMENTS)
    elif a.taken - b.taken and b.taken - a.taken:  # The module may add a result, or drop one.
        yield _changed(root, Crossing.RESULT)
    if a.no_grad != b.no_grad:
        yield _changed(root, Crossing.GRADIENTS, ["gradient"])


def _stops_gradients(side: Side, ports: Ports) -> bool | None:
    """Whether all its results are computed under `no_grad`. None if none could have a gradient."""
    types = ((ref, side.draft.type_of(ref)) for ref in ports.leaving)
    floats = [ref for ref, its in types if isinstance(its, TensorType) and its.differentiable]
    return all(NO_GRAD in side.nodes[ref.index].modes for ref in floats) if floats else None


def _retyped(nodes: NodeDifferences, root: str, was: Ports, now: Ports) -> Iterator[CallChanged]:
    """Find a result of another type, unless that went along with an argument's."""

    def traded(before: Iterable[Ref], after: Iterable[Ref]) -> tuple[Type, Type] | None:
        sides = zip(nodes.matching.sides, (before, after))
        old, new = (dict.fromkeys(map(side.draft.type_of, refs)) for side, refs in sides)
        lost, gained = (
            [a for a in mine if not any(same_type(a, b) for b in theirs)]
            for mine, theirs in ((old, new), (new, old))
        )
        return (lost[0], gained[0]) if lost and gained else None

    if (types := traded(was.leaving, now.leaving)) and not traded(was.entering, now.entering):
        yield _changed(root, Crossing.TYPE, node_kinds.of_types(*types))


def _other_tensors(nodes: NodeDifferences, root: str, inside: list[NodeDifference]) -> bool:
    """Return whether the module's arguments traded places, or another tensor replaced one."""
    was, now = (ports[root].entering for ports in nodes.ignored.ports)
    rewired = (pair for one in inside if isinstance(one, Rewired) for pair in one.operands)
    if any(a in was and b in now for a, b in rewired):
        return True
    given = _origins(nodes, nodes.matching.old, was)
    taken = _origins(nodes, nodes.matching.new, now)
    # Whether the module reads an argument at all is ignored with the rest of it.
    return given is not None and taken is not None and bool(given - taken and taken - given)


def _origins(nodes: NodeDifferences, side: Side, values: Iterable[Operand]) -> set[Hashable] | None:
    """Name values alike on both sides. None if one of them is part of another difference."""
    matching = nodes.matching
    found: set[Hashable] = set()
    for ref in (value for value in values if isinstance(value, Ref)):
        pair = matching.pair_of(side, ref.index)
        if root := nodes.ignored.root(side, ref.index):
            if not all(root in ports for ports in nodes.ignored.ports):
                return None
            found.add(root)
        elif pair is None:
            return None
        else:
            found.add((pair, ref.item))
    return found
