"""Finds what an allowed or ignored change does to the caller: output types, writes to inputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...graph.values import Ref
from ..differences import Difference, InputChanged, InputWritten, OutputRetyped
from ..policy import Policy
from . import node_kinds
from .interface_diff import Outputs
from .node_diff import NodeDifferences, same_type


def differences(
    nodes: NodeDifferences, outputs: Outputs, causes: Sequence[Difference], policy: Policy
) -> Iterator[Difference]:
    """Yield those that fail. `--fail-on` gates on causes alone."""
    if policy.fail_on is not None or not policy.fails("interface"):
        return
    matching = nodes.matching
    old, new = matching.sides
    for j in (j for j in new.inputs if j in matching.to_old):
        now = new.draft.memory.mutated(Ref(j))
        if now != old.draft.memory.mutated(Ref(matching.to_old[j])):
            yield InputWritten(kinds=frozenset({"interface"}), input=new.nodes[j], added=now)
    # A rank's share of an output goes along with the placements.
    if any(isinstance(one, InputChanged) or "sharding" in one.kinds for one in causes):
        return
    for path, (a, b) in outputs.pairs.items():
        before, after = old.draft.type_of(a), new.draft.type_of(b)
        if not same_type(before, after):
            its = frozenset(node_kinds.of_types(before, after))
            if any(map(policy.fails, its)):
                yield OutputRetyped(kinds=its, path=path, before=before, after=after)
