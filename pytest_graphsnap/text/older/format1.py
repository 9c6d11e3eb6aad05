"""What format 1 did not record, and so cannot be compared with a file of that format.

Each function in `_STEPS` takes the newer recording and the older, and returns both without one
kind of fact.
"""

from __future__ import annotations

from dataclasses import replace

from ...canonical.form import canonical_snapshot, in_any_order
from ...graph.modes import HOOK
from ...graph.node import Node
from ...graph.snapshot import Recording, Snapshot
from ...graph.tags import Flag
from ...graph.values import Ref
from .format1_draws import without_missed_draws
from .format1_state import (
    without_checkpoint_details,
    without_new_effects,
    without_other_models,
    without_tables,
)
from .format1_step import up_to_the_loss
from .other_runs import FIRST_CALL, STEP_AS_OPERATIONS

_KEEP_FLAGS = (Flag.GIVEN, Flag.MEMO, Flag.NOTE)


def as_format_1(older: Snapshot, snapshot: Snapshot) -> tuple[Snapshot, Snapshot]:
    """Return the older, and what a release that wrote format 1 would have recorded of the other."""
    if record := snapshot.other_runs.get(STEP_AS_OPERATIONS):
        snapshot = record()
    elif snapshot.main.step:
        older, snapshot = (up_to_the_loss(side, older.main) for side in (older, snapshot))
    new, old = _as_first_recorded(snapshot, older.main), older.main
    for step in _STEPS:
        new, old = step(new, old)
    older = canonical_snapshot(older.with_main(old))
    return older, canonical_snapshot(replace(snapshot, recordings=(new,), format=1))


def _as_first_recorded(snapshot: Snapshot, old: Recording) -> Recording:
    """Format 1 held how a cache was filled, unless an earlier test had filled it."""

    def constants(recording: Recording) -> int:
        return sum(Flag.GLOBAL in node.tags for node in recording.forward.nodes)

    first = snapshot.other_runs.get(FIRST_CALL)
    return first().main if first and constants(old) < constants(snapshot.main) else snapshot.main


def _without_new_keeps(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 1 kept only results, and none in an argument that was returned or a focused module's.

    It decided that before the canonical rules ran, so whatever its file does name stays.
    """
    named = {(node.module, node.args[:1]) for node in old.forward.nodes if node.op == "keep"}
    returned = set(new.forward.nodes[-1].operands)

    def project(node: Node) -> Node:
        if node.op != "keep" or len(node.args) != 2:
            return node
        value = node.args[1]
        unseen = Flag.GIVEN in node.tags and (node.module or value in returned)
        if (type(value) is Ref and not unseen) or (node.module, node.args[:1]) in named:
            return replace(node, tags=tuple(tag for tag in node.tags if tag not in _KEEP_FLAGS))
        return node.calling("unused")  # The canonical form drops it, and what only it read.

    return replace(new, forward=new.forward.mapped(project)), old


def _without_fixed_orders(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 1 sorted operands that commute, even where the result's layout shows their order."""
    return new.with_graphs(in_any_order), old.with_graphs(in_any_order)


def _without_pack_hooks(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    """Format 1 held their operations, but as part of the one that saves the tensor."""

    def project(node: Node) -> Node:
        return replace(node, modes=()) if node.modes == (HOOK,) else node

    return replace(new, joint=new.joint and new.joint.mapped(project)), old


def _without_unmasked_samples(new: Recording, old: Recording) -> tuple[Recording, Recording]:
    if not new.numerics:
        return new, old
    samples = tuple(sample for sample in new.numerics.samples if sample.role != "unmasked")
    return replace(new, numerics=replace(new.numerics, samples=samples)), old


_STEPS = (
    _without_new_keeps,
    _without_pack_hooks,
    _without_unmasked_samples,
    without_new_effects,
    without_checkpoint_details,
    without_other_models,
    without_tables,
    without_missed_draws,
    _without_fixed_orders,
)
