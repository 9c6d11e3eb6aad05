"""The modules that the policy ignores, and the values that cross their edges."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from ...graph.paths import lineage
from ...graph.values import Ref
from ..policy import Policy
from .matching import Matching
from .side import Side


@dataclass
class Ports:
    """One ignored module on one side."""

    #: Each value from outside, with the first node that reads it; and each that is read outside.
    entering: dict[Ref, int] = field(default_factory=dict)
    leaving: dict[Ref, None] = field(default_factory=dict)
    #: Which calls of it the file shows. A short module's are written out, and are not shown.
    calls: set[int] = field(default_factory=set)


class Ignored:
    def __init__(self, matching: Matching, policy: Policy) -> None:
        self._matching, self._policy = matching, policy
        self._roots: dict[str, str] = {}

    def around(self, module: str) -> str:
        """Return the outermost ignored module around this one, or "" if there is none."""
        if module not in self._roots:
            self._roots[module] = next(filter(self._policy.ignores, lineage(module)), "")
        return self._roots[module]

    def root(self, side: Side, index: int) -> str:
        return self.around(side.home(index)) if self._policy.ignore else ""

    @cached_property
    def ports(self) -> tuple[dict[str, Ports], dict[str, Ports]]:
        return self._ports(self._matching.old), self._ports(self._matching.new)

    def _ports(self, side: Side) -> dict[str, Ports]:
        found: dict[str, Ports] = defaultdict(Ports)
        for index in side.sequence if self._policy.ignore else ():
            node, root = side.nodes[index], self.root(side, index)
            if root:
                found[root].calls.update(n for path, n in node.calls if side.place(path) == root)
            for ref in (o for o in side.operands[index] if isinstance(o, Ref)):
                if (source := self.root(side, ref.index)) != root:
                    if root:
                        found[root].entering.setdefault(ref, index)
                    if source:
                        found[source].leaving[ref] = None
        return dict(found)
