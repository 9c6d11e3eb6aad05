"""Says what kind of edit a region holds, so that equal edits can share one evaluation."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from ...graph import ops
from ...graph.facts import facts
from ...graph.node import Node
from ...graph.paths import without_indices
from ...graph.syntax import template
from ..detect.arguments import by_key
from ..differences import (
    Added,
    ArgumentChanged,
    Difference,
    NodeDifference,
    Removed,
    Replaced,
)


def changed_arguments(one: ArgumentChanged) -> list[tuple[int | str, Any, Any]]:
    """Return each changed argument's position or keyword, with its old and its new value."""
    old, new = map(by_key, one.nodes)
    return [(key, old.get(key), new.get(key)) for key in one.arguments]


def edit_key(about: list[Difference]) -> Hashable:
    """Return a key that is equal for the same edit of one call, or None for a larger edit.

    Such edits share an answer, so unlike a report's signature this keeps every size.
    """
    if len(about) != 1 or not isinstance(one := about[0], NodeDifference):
        return None
    if isinstance(one, ArgumentChanged):
        return one.node.op, *changed_arguments(one)
    is_whole = isinstance(one, Added | Removed | Replaced) and all(map(_is_pointwise, one.nodes))
    return (type(one), *map(template, one.nodes)) if is_whole else None


def _is_pointwise(node: Node) -> bool:
    """Return whether a node computes a function of each element of one tensor."""
    return ops.is_elementwise(node) and len(node.operands) == 1 and not ops.only_moves(node)


def is_nonlinear(about: list[Difference]) -> bool:
    """Return whether an edit is one that cannot move past a linear layer, as a scale could.

    Those are another epsilon or the like, and another activation.
    """
    nodes = [node for one in about if isinstance(one, NodeDifference) for node in one.nodes]
    if not nodes or any(facts(node.op).scales or ops.only_moves(node) for node in nodes):
        return False
    return edit_key(about) is not None or all(map(_is_pointwise, nodes))


def likeness(one: Difference) -> tuple[str, str, str]:
    """Describe a difference in a way that is the same in every layer."""
    op = one.node.op if isinstance(one, NodeDifference) else ""
    return type(one).__name__, op, without_indices(one.module)
