"""What the two sides of a region can differ in that no trial on their values would show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from itertools import islice

from ...canonical.layouts import may_copy
from ...graph import ops
from ...graph.facts import Strides, facts
from ...graph.modes import BACKWARD, CUSTOM_GRAD, OFF, OFF_ANYWHERE, OtherAutocast
from ...graph.node import Node
from ...graph.tags import Flag, PartOf
from ...graph.traversal import reachable
from ...graph.types import tensors_in
from ...graph.values import Operand, Ref, State
from ...verify.answer import Aspect, Different, Reason, Unknown
from ..match.side import Side
from .cuts import Cuts
from .subgraphs import Region, Subgraph
from .targets import Target, Wanted

#: How many nodes downstream are asked whether they read strides.
_REACH = 32


def side_effect(
    target: Target, region: Region, cuts: Cuts, with_joint: bool
) -> Different | Unknown | None:
    """Return the first thing besides values in which the sides of a region differ."""
    old, new = region
    if not target.about_checks and _aliasing(old, target.old) != _aliasing(new, target.new):
        return Different(Aspect.ALIASING)
    if _overwrites_saved(new, cuts) > _overwrites_saved(old, cuts):
        return Different(Aspect.BREAKS_BACKWARD)
    if _draws(old, cuts) != _draws(new, cuts):
        return Different(Aspect.DRAWS)
    if any(map(starts_backward, old.nodes)) != any(map(starts_backward, new.nodes)):
        return Different(Aspect.GRADIENTS)
    if not with_joint and _hides_a_gradient(target, region):
        return Unknown(Reason.CUSTOM_GRADIENT)
    if _memory_formats(old) != _memory_formats(new):
        return Unknown(Reason.MEMORY_LAYOUT)
    if any(map(_writes_out_of_sight, region)):
        return Unknown(Reason.NOT_PURE)
    casts_matter = any(subgraph.side.draft.has_other_dtypes_elsewhere for subgraph in region)
    if not _same_other_autocasts(region) or (
        casts_matter and _float_casts(old) != _float_casts(new)
    ):
        return Unknown(Reason.OTHER_AUTOCAST)
    return None


def starts_backward(node: Node) -> bool:
    """Return whether a node starts the backward pass, with ones that stand for any gradient."""
    is_of_the_loss = node.modes == (BACKWARD,) and not node.module and not node.tagged(PartOf)
    return is_of_the_loss and facts(node.op).starts_backward


def _aliasing(subgraph: Subgraph, wanted: Wanted) -> list[tuple[bool, bool, bool, int]]:
    """Return for each value: whether the caller gets a tensor that it had, whether it gets one
    twice, whether it cannot write to it, and how many would see a write by code out of sight."""
    side, found = subgraph.side, []
    for value in wanted.values:
        storage = side.draft.memory.storage(value)
        is_empty = any(0 in tensor.shape for tensor in tensors_in(side.draft.type_of(value)))
        handed = 0 if is_empty else _times_handed(side, value)
        had, overlaps = storage in side.given, handed > 0 and _overlaps(side, value)
        found.append((handed > 0 and had, handed > 1, overlaps, side.exposed[storage]))
    return found


def _times_handed(side: Side, value: Operand) -> int:
    """Count the results that share a value's memory. The parts of a tuple have their own."""
    storage = side.draft.memory.storage
    bases = side.bases(value) if side.handed[storage(value)] else []
    if len(bases) != 1 or not (isinstance(base := bases[0], Ref) and base.item):
        return side.handed[storage(value)]
    ends = (side.nodes[i] for i in side.effects if side.nodes[i].op in ops.HANDS_OUT)
    results = (o for node in ends for o in node.operands if storage(o) == storage(value))
    return sum(not {base, Ref(base.index)}.isdisjoint(side.bases(o)) for o in results)


def _overlaps(side: Side, value: Operand) -> bool:
    """Return whether some of its elements may be one place in memory, as after `expand`."""
    while isinstance(value, Ref) and (sources := side.shares(value.index)):
        known = facts(side.nodes[value.index].op)
        if known.overlaps or known.regroups:
            return known.overlaps
        value = next((source for source in sources if source != Ref(value.index)), State(""))
    return False


def _overwrites_saved(subgraph: Subgraph, cuts: Cuts) -> int:
    """Count the writes to what autograd may keep, except those that both graphs have."""
    matching, side = cuts.matching, subgraph.side
    old, new = (one.draft.overwrites_saved for one in matching.sides)
    pairs = (
        matching.pair_of(side, i) for i in subgraph.indices if i in side.draft.overwrites_saved
    )
    return sum(j is None or j not in new or matching.to_old[j] not in old for j in pairs)


def _draws(subgraph: Subgraph, cuts: Cuts) -> list[int]:
    """Return the places of its draws among all of the run's, since each shifts the next."""
    if not any(map(ops.draws, subgraph.nodes)):
        return []
    counted = [i for i in subgraph.side.ordered if not cuts.ignored.root(subgraph.side, i)]
    return [at for at, index in enumerate(counted) if index in subgraph.indices]


def has_custom_gradient(region: Region) -> bool:
    return any(CUSTOM_GRAD in ops.counted_modes(node) for one in region for node in one.nodes)


def _hides_a_gradient(target: Target, region: Region) -> bool:
    """A forward graph shows no custom gradient, so only a rewrite wholly inside one can pass."""
    if not has_custom_gradient(region):
        return False
    for subgraph, wanted in zip(region, target.sides):
        nodes = subgraph.nodes or [subgraph.side.nodes[reader] for _, reader in wanted.reads]
        if not all(CUSTOM_GRAD in node.modes for node in nodes):
            return True
    return False


def _memory_formats(subgraph: Subgraph) -> set[object]:
    named = (node.kwargs.get("memory_format") for node in subgraph.nodes)
    return {one for one in named if one and getattr(one, "text", "") != "torch.contiguous_format"}


def strides_are_read(subgraph: Subgraph, wanted: Wanted) -> bool:
    """Return whether something downstream, such as `as_strided`, reads a value's strides."""
    side = subgraph.side

    def users(index: int) -> list[int]:
        return [] if ops.is_contiguous(side.nodes[index]) else list(side.draft.users(index))

    first = [reader for _, reader in wanted.reads]
    first += [user for index in wanted.results for user in side.draft.users(index)]
    for index in islice(reachable(first, users), len(first) + _REACH):
        node = side.nodes[index]
        if ops.strides_read(node) is Strides.VALUES and not ops.foreign(node.op):
            return True
        if may_copy(node.op) and side.draft.memory.mutated(Ref(index)):
            return True
    return False


def _writes_out_of_sight(subgraph: Subgraph) -> bool:
    side, memory = subgraph.side, subgraph.side.draft.memory
    targets = {memory.storage(o) for i in subgraph.indices for o in memory.writes.get(i, ())}
    return bool(targets) and any(
        (side.nodes[index].op == "gap" or Flag.GLOBAL in side.nodes[index].tags)
        and memory.storage(Ref(index)) in targets
        for index in (*subgraph.indices, *subgraph.sources)
    )


def _same_other_autocasts(region: Region) -> bool:
    """An autocast that is turned off on any device may stand for one that names its device."""
    modes = {mode for subgraph in region for node in subgraph.nodes for mode in node.modes}
    named = {m for m in modes - {OFF_ANYWHERE} if type(m) is OtherAutocast and m.dtype == OFF}
    old, new = region
    return any(
        _other_autocasts(old, meant) == _other_autocasts(new, meant) for meant in (set(), named)
    )


def _other_autocasts(subgraph: Subgraph, off_anywhere: set[OtherAutocast]) -> set[Hashable]:
    """Return the autocasts for other devices that the computing nodes run in.

    If they do not all run in the same, return also how often each operation runs in which.
    """

    def of(node: Node) -> frozenset[OtherAutocast]:
        found = frozenset(mode for mode in node.modes if type(mode) is OtherAutocast)
        return found - {OFF_ANYWHERE} | off_anywhere if OFF_ANYWHERE in found else found

    calls = Counter(
        (node.op, of(node))
        for node in subgraph.nodes
        if node.operands and _is_float(node)
        if not (ops.is_view(node.op) or facts(node.op).ignores_autocast)
    )
    autocasts: set[Hashable] = {modes for _, modes in calls}
    return autocasts - {frozenset()} if len(autocasts) < 2 else set(calls.items())


def _float_casts(subgraph: Subgraph) -> Counter[Hashable]:
    """Count the calls that name a float dtype, by that dtype and by what they are applied to."""
    casts: Counter[Hashable] = Counter()
    for node in subgraph.nodes:
        if "dtype" in node.kwargs and node.operands and _is_float(node):
            source = node.operands[0]
            at = source.index if isinstance(source, Ref) else -1
            casts[node.dtype, subgraph.side.nodes[at].op if at in subgraph.indices else ""] += 1
    return casts


def _is_float(node: Node) -> bool:
    return any(tensor.floating for tensor in tensors_in(node.type))
