"""What the caller of an ignored module does with it, which `ignore=` does not cover."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator

from ...graph.paths import parent_of
from ...graph.values import Operand, Ref
from ..differences import CallChanged, Rewired
from ..match.ignored import Ignored
from ..match.side import Side
from .nodes import NodeDifferences


def differences(nodes: NodeDifferences, ignored: Ignored) -> Iterator[CallChanged]:
    before, after = ignored.ports
    old, new = nodes.matching.old, nodes.matching.new
    # A graph does not know a module's arguments. It shows that values from outside traded places.
    swapped = {
        root
        for one in nodes.found
        if isinstance(one, Rewired) and (root := ignored.around(one.module))
        for a, b in one.operands
        if root in before and a in before[root].entering and b in after[root].entering
    }
    for root, was in before.items():
        now = after.get(root)
        called_less = now is None or 0 < len(now.calls) < len(was.calls)
        if now and not called_less and root not in swapped:
            given = _origins(nodes, ignored, old, was.entering)
            taken = _origins(nodes, ignored, new, now.entering)
            if given is None or taken is None or not (given - taken and taken - given):
                continue  # To read an argument, or not to, is the module's own affair.
        kinds = frozenset({"compute"})
        yield CallChanged(kinds=kinds, module=parent_of(root), callee=root, called_less=called_less)


def _origins(
    nodes: NodeDifferences, ignored: Ignored, side: Side, values: Iterable[Operand]
) -> set[Hashable] | None:
    """Name values alike on both sides. None if one of them is part of another difference."""
    matching = nodes.matching
    found: set[Hashable] = set()
    for ref in (value for value in values if isinstance(value, Ref)):
        pair = matching.pair_of(side, ref.index)
        if root := ignored.root(side, ref.index):
            if not all(root in ports for ports in ignored.ports):
                return None
            found.add(root)
        elif pair is None:
            return None
        else:
            found.add((pair, ref.item))
    return found
