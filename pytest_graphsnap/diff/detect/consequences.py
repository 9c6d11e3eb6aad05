"""Finds what an allowed or ignored change leads to: other output types, writes, other bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...graph.ops import reads_bits
from ...graph.types import tensors_in
from ...graph.values import Ref
from ..differences import Difference, InputChanged, InputWritten, OutputRetyped, Retyped
from ..match.side import Side
from ..policy import Policy
from . import node_kinds
from .interface_diff import Outputs
from .node_diff import NodeDifferences, same_type


def differences(
    nodes: NodeDifferences, outputs: Outputs, causes: Sequence[Difference], policy: Policy
) -> Iterator[Difference]:
    """Yield those that fail. `--fail-on` gates on causes alone."""
    if policy.fail_on is not None:
        return
    if policy.fails("compute"):
        yield from _other_bits(nodes)
    if not policy.fails("interface"):
        return
    matching = nodes.matching
    old, new = matching.sides
    was_written, is_written = _written_inputs(old), _written_inputs(new)
    for j in (j for j in new.inputs if j in matching.to_old):
        now = j in is_written
        if now != (matching.to_old[j] in was_written):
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


def _written_inputs(side: Side) -> set[int]:
    """Return the inputs that are written to. `Memory` cannot say: it gives them one storage."""
    memory = side.draft.memory
    shared = {memory.storage(Ref(index)) for index in side.inputs} if memory.writes else set()
    targets = {o for its in memory.writes.values() for o in its if memory.storage(o) in shared}
    return {base.index for base in side.bases(*targets) if isinstance(base, Ref)}


def _other_bits(nodes: NodeDifferences) -> Iterator[Retyped]:
    """Yield each `view(dtype)` that reads another dtype's bits, or reads them as another dtype."""
    old, new = nodes.matching.sides
    for j, i in nodes.matching.to_old.items():
        if reads_bits(new.nodes[j]) and reads_bits(old.nodes[i]):
            before, after = (
                [t.dtype for t in tensors_in((side.draft.type_of(node.args[0]), node.type))]
                for side, node in ((old, old.nodes[i]), (new, new.nodes[j]))
            )
            if before != after:
                yield nodes.make(Retyped, ["compute"], i, j)
