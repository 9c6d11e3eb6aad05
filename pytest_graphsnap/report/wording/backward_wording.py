"""Words for what differs in the backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...diff import differences as d
from ...diff.evidence import Respelled
from ...diff.group_by import group_by
from ...diff.judge import Judged
from ...diff.match.module_map import layers_around
from ...graph.modes import CUSTOM_BACKWARD, HOOK, RECOMPUTE
from ...graph.paths import common_parent
from .finding import Finding, Order, remark
from .words import count

#: By the mode that says who ran an operation, if not torch's own autograd.
_TITLES: dict[object, str] = {
    CUSTOM_BACKWARD: "in a custom backward",
    HOOK: "in a gradient hook",
    RECOMPUTE: "in a recomputation",
}
_RESPELLED = (
    "the same forward operations now run as other ATen operations; if the code is unchanged, check "
    "which torch and which device wrote the snapshot"
)
ONLY_BACKWARD = (
    "The forward graph is the same. Look at the loss; if that is unchanged too, check which torch "
    "and which device wrote the snapshot."
)


def _role(one: Judged) -> object:
    assert isinstance(one.difference, d.NodeDifference)
    return next((mode for mode in one.difference.node.modes if mode in _TITLES), None)


def is_users_own(one: Judged) -> bool:
    """Return whether a difference of the joint graphs is not in what autograd derives itself."""
    return _role(one) is not None or "sharding" in one.kinds


def is_checkpointing(one: Judged) -> bool:
    return _role(one) == RECOMPUTE and isinstance(one.difference, d.Added | d.Removed)


def in_backward(finding: Finding) -> Finding:
    """Retitle the finding on an operation of the joint graph."""
    one = finding.told[0]
    if isinstance(one.evidence, Respelled):
        return replace(remark(one, _RESPELLED, Order.RECOMPUTATION), theme=_RESPELLED)
    title = _TITLES.get(_role(one), "in the backward pass")
    return replace(finding, order=Order.BACKWARD + finding.order / 2, title=title)


def checkpointing_findings(judged: list[Judged]) -> Iterator[Finding]:
    """Yield one finding for each layer whose recomputation came or went."""

    def key(one: Judged) -> tuple[bool, bool, str]:
        layers = iter(layers_around(one.difference.module))
        return isinstance(one.difference, d.Added), one.failed, next(layers, "")

    for (added, _, _), group in group_by(judged, key).items():
        work = f"{count(len(group), 'operation')} {'now' if added else 'no longer'} recomputed"
        line = ("+" if added else "-", f"activation checkpointing: {work} in the backward pass")
        home, order = common_parent(one.difference.module for one in group), Order.RECOMPUTATION
        yield Finding(tuple(group), home, (line,), order, title="recomputation", theme=line[0])
