"""Tells a table that comes from NumPy from the end of a round trip through it.

No mode follows an array. So where an input or a weight has left torch before, the call is run again
with other values leaving, and what comes back the same each time is a constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ...graph import ops
from ...graph.node import Node
from ...graph.tags import Flag
from ...graph.values import Operand, Ref
from .dependence import depending
from .node_list import NodeList

PROBES = 3


class NumpyTables:
    def __init__(self, tape: NodeList) -> None:
        self._tape = tape
        #: In a run that only probes: which of the ways to alter what leaves torch.
        self.probe: int | None = None
        #: Each value that left, and whether a probe can alter it.
        self._left: list[tuple[Operand, bool]] = []
        #: By the index of its gap: what came back, as a constant, and how much had left by then.
        self._returned: dict[int, tuple[Node, int]] = {}

    def leaving(self, source: Operand, result: Any) -> Any:
        """Note that a value leaves torch. Return `result`, which a probing run alters."""
        array = type(result).__name__ == "ndarray"
        self._left.append((source, array))
        return _altered(result, self.probe) if array and self.probe is not None else result

    def came_back(self, gap: Ref, constant: Node) -> None:
        """Note the constant that replaces a gap if its values prove not to vary."""
        self._returned[gap.index] = (replace(constant, tags=(Flag.TABLE,)), len(self._left))

    def seen(self) -> list[Node]:
        return [constant for constant, _ in self._returned.values()]

    def settle_evident(self) -> bool:
        """Make constants of the gaps before which only constants left. Return whether to probe."""
        if not self._returned:
            return False
        depends = depending(
            self._tape,
            ("param", "buffer"),
            lambda at, node: ops.draws(node) or (node.op == "gap" and at not in self._returned),
        )
        varying = [depends(source) for source, _ in self._left]
        first = varying.index(True) if any(varying) else len(varying)
        for index, (constant, left) in self._returned.items():
            if left <= first:
                self._tape.nodes[index] = constant
        alterable = all(array for varies, (_, array) in zip(varying, self._left) if varies)
        return alterable and any(left > first for _, left in self._returned.values())

    def steady(self, probes: Sequence[list[Node]]) -> list[int]:
        """Return the gaps whose value was the same in each probe."""
        return [
            index
            for at, (index, (constant, _)) in enumerate(self._returned.items())
            if self._tape.nodes[index] is not constant
            and all(seen[at : at + 1] == [constant] for seen in probes)
        ]

    def settle(self, gaps: list[int]) -> None:
        for index in gaps:
            self._tape.nodes[index] = self._returned[index][0]


def _altered(array: Any, probe: int) -> Any:
    """Reverse the order of the values, make them huge, or make them small."""
    if array.dtype.kind == "b":
        changed = (~array, array & False, array | True)[probe]
    elif array.dtype.kind in "iu":
        changed = (array ^ 1, array * 0, array // 2 + 1)[probe]
    else:
        seeded = torch.Generator().manual_seed(probe)
        noise = torch.rand(array.shape, generator=seeded, device="cpu").numpy()
        changed = (-1 - array, (noise - 0.5) * 2e4, noise / 100)[probe]
    copy = array.copy()
    copy[...] = changed
    return copy
