"""Module calls for nodes that know only their module, as those of fx and autograd do."""

from __future__ import annotations

from itertools import takewhile

from ...graph.modes import BACKWARD
from ...graph.node import Calls, Node
from ...graph.paths import lineage


class CallGrouper:
    """Treats each unbroken run of nodes in one module as one call of it."""

    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        self._open: Calls = ()
        self._count = 0
        self._backward = False

    def calls(self, node: Node) -> Calls:
        backward = BACKWARD in node.modes
        paths = [path for path in lineage(node.module) if path in self._modules]
        pairs = zip(self._open if backward == self._backward else (), paths)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0][0] == pair[1], pairs))
        self._count += 1
        self._open = (*self._open[:kept], *((path, self._count) for path in paths[kept:]))
        self._backward = backward
        return self._open
