"""What two cones can differ in that no trial on their values would show."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from ...canonical.layouts import may_copy
from ...graph import ops
from ...graph.facts import Strides, facts
from ...graph.modes import BACKWARD, CUSTOM_GRAD, OtherAutocast
from ...graph.node import Node
from ...graph.tags import Flag, PartOf
from ...graph.types import tensors_in
from ...graph.values import Operand, Ref, State
from ...verify.answer import Aspect, Different, Reason, Unknown
from ..detect.node_diff import counted_modes
from ..match.ignored import Ignored
from ..match.matching import Matching
from ..match.side import Side
from .cuts import Cuts
from .subgraphs import Claim, Cone, Demand

_REACH = 32


def hazard(
    claim: Claim, cones: tuple[Cone, Cone], cuts: Cuts, with_joint: bool
) -> Different | Unknown | None:
    old, new = cones
    if not claim.about_checks and _sharing(old, claim.old) != _sharing(new, claim.new):
        return Different(Aspect.ALIASING)
    if _overwrites(new, cuts.matching) > _overwrites(old, cuts.matching):
        return Different(Aspect.BREAKS_BACKWARD)
    if _draws(old, cuts.ignored) != _draws(new, cuts.ignored):
        return Different(Aspect.DRAWS)
    if any(map(is_of_the_loss, _nodes(old))) != any(map(is_of_the_loss, _nodes(new))):
        return Different(Aspect.GRADIENTS)
    if not with_joint and _hides_a_gradient(claim, cones):
        return Unknown(Reason.CUSTOM_GRADIENT)
    if _layouts(old) != _layouts(new):
        return Unknown(Reason.MEMORY_LAYOUT)
    if any(map(_writes_out_of_sight, cones)):
        return Unknown(Reason.NOT_PURE)
    if _other_autocasts(old) != _other_autocasts(new):
        return Unknown(Reason.OTHER_AUTOCAST)
    if any(cone.side.draft.has_other_dtypes_elsewhere for cone in cones):
        return Unknown(Reason.OTHER_AUTOCAST) if _float_casts(old) != _float_casts(new) else None
    return None


def _other_autocasts(cone: Cone) -> set[Hashable]:
    """Return the autocasts for other devices that the computing nodes run in.

    If they do not all run in the same, return also how often each operation runs in which.
    """
    calls = Counter(
        (node.op, tuple(mode for mode in node.modes if type(mode) is OtherAutocast))
        for node in _nodes(cone)
        if node.operands and not ops.is_view(node.op) and _is_float(node)
    )
    autocasts: set[Hashable] = {modes for _, modes in calls}
    return autocasts - {()} if len(autocasts) < 2 else set(calls.items())


def _float_casts(cone: Cone) -> Counter[Hashable]:
    """Count the calls that name a float dtype, by that dtype and by what they are applied to."""
    casts: Counter[Hashable] = Counter()
    for node in _nodes(cone):
        if "dtype" in node.kwargs and node.operands and _is_float(node):
            source = node.operands[0]
            at = source.index if isinstance(source, Ref) else -1
            casts[node.dtype, cone.side.nodes[at].op if at in cone.nodes else ""] += 1
    return casts


def _is_float(node: Node) -> bool:
    return any(tensor.floating for tensor in tensors_in(node.type))


def _nodes(cone: Cone) -> list[Node]:
    return [cone.side.nodes[index] for index in cone.nodes]


def is_of_the_loss(node: Node) -> bool:
    """Whether it starts the backward pass, with ones that stand for any gradient."""
    return (
        node.modes == (BACKWARD,)
        and not node.module
        and not node.tagged(PartOf)
        and (ops.base_name(node.op) in ("ones_like", "expand"))
    )


def _values(demand: Demand) -> list[Operand]:
    return [*(value for value, _ in demand.reads), *map(Ref, demand.results)]


def _sharing(cone: Cone, demand: Demand) -> list[tuple[bool, bool, bool, int]]:
    """For each value: whether the caller gets a tensor that it had, whether it gets it twice,
    whether it can write to it, and how many would see it if code out of sight wrote to it."""
    side, storage = cone.side, cone.side.draft.memory.storage
    return [
        (
            bool(side.handed[s]) and s in side.given,
            side.handed[s] > 1,
            bool(side.handed[s]) and _overlaps(side, value),
            side.exposed[s],
        )
        for value in _values(demand)
        for s in [storage(value)]
    ]


def _overlaps(side: Side, value: Operand) -> bool:
    """Whether some of its elements may be one place in memory, as after `expand`."""
    while isinstance(value, Ref) and (sources := side.shares(value.index)):
        node = side.nodes[value.index]
        if facts(node.op).overlaps or facts(node.op).regroups:
            return facts(node.op).overlaps
        value = next((source for source in sources if source != Ref(value.index)), State(""))
    return False


def _overwrites(cone: Cone, matching: Matching) -> int:
    """Count its writes to what autograd may keep, except those that both sides have."""
    old, new = (side.draft.overwrites_saved for side in matching.sides)
    pairs = (
        matching.pair_of(cone.side, i) for i in cone.nodes if i in cone.side.draft.overwrites_saved
    )
    return sum(j is None or j not in new or matching.to_old[j] not in old for j in pairs)


def _draws(cone: Cone, ignored: Ignored) -> list[int]:
    """Return the places of its draws among all of the run's, since each shifts the next."""
    if not any(map(ops.draws, _nodes(cone))):
        return []
    counted = [index for index in cone.side.ordered if not ignored.root(cone.side, index)]
    return [at for at, index in enumerate(counted) if index in cone.nodes]


def has_custom_gradient(cones: tuple[Cone, Cone]) -> bool:
    return any(CUSTOM_GRAD in counted_modes(node) for cone in cones for node in _nodes(cone))


def _hides_a_gradient(claim: Claim, cones: tuple[Cone, Cone]) -> bool:
    """A forward graph shows no custom gradient, so only a rewrite wholly inside one can pass."""
    if not has_custom_gradient(cones):
        return False
    for cone, demand in zip(cones, (claim.old, claim.new)):
        nodes = _nodes(cone) or [cone.side.nodes[reader] for _, reader in demand.reads]
        if not all(CUSTOM_GRAD in node.modes for node in nodes):
            return True
    return False


def _layouts(cone: Cone) -> set[object]:
    forms = (node.kwargs.get("memory_format") for node in _nodes(cone))
    return {
        form for form in forms if form and getattr(form, "text", "") != "torch.contiguous_format"
    }


def strides_are_read(cone: Cone, demand: Demand) -> bool:
    """Whether something downstream, such as `as_strided`, sees how a result lies in memory."""
    side = cone.side
    pending = [*(reader for _, reader in demand.reads)]
    pending += [user for index in demand.results for user in side.draft.users(index)]
    for index in pending:
        node = side.nodes[index]
        if ops.strides_read(node) is Strides.VALUES and not ops.foreign(node.op):
            return True
        if may_copy(node.op) and side.draft.memory.mutated(Ref(index)):
            return True
        if len(pending) < _REACH and not ops.is_contiguous(node):
            pending += side.draft.users(index)
    return False


def _writes_out_of_sight(cone: Cone) -> bool:
    side, memory = cone.side, cone.side.draft.memory
    targets = {memory.storage(o) for index in cone.nodes for o in memory.writes.get(index, ())}
    sources = (*cone.nodes, *(value.index for value, _ in cone.keys if isinstance(value, Ref)))
    return bool(targets) and any(
        (side.nodes[index].op == "gap" or Flag.GLOBAL in side.nodes[index].tags)
        and memory.storage(Ref(index)) in targets
        for index in sources
    )


def idle_dropouts(cones: tuple[Cone, Cone]) -> tuple[list[int], list[int]]:
    """Return each side's dropouts that are off, which fused attention on the other would hide."""
    fused = [sum("scaled_dot_product" in node.op for node in _nodes(cone)) for cone in cones]
    old, new = (
        [index for index in cone.nodes if _drops_attention(cone.side, index)]
        if mine < theirs
        else []
        for cone, mine, theirs in zip(cones, fused, fused[::-1])
    )
    return old, new


def _drops_attention(side: Side, index: int) -> bool:
    node = side.nodes[index]
    if not facts(node.op).dropout or ops.draws(node):
        return False
    while node.operands and isinstance(source := node.operands[0], Ref):
        node = side.nodes[source.index]
        if not ops.is_view(node.op):
            break
    return node.op == "torch.softmax"
