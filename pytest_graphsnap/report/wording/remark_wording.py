"""The closing remarks of a report: what only follows from its changes, counted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from ...diff import differences as d
from ...diff.compare import Comparison
from ...diff.evidence import Follows
from ...diff.match.matching import Matching
from ...graph import ops
from ...graph.modes import BACKWARD
from ...graph.regions import cuts
from ...graph.snapshot import Recording
from ...graph.traversal import producers
from .words import count, listed

#: Two graphs of more nodes than this are called unrelated if a smaller share of them is matched.
_SMALL, _RELATED = 50, 0.25
_MOST_CUTS = 3
#: The pass, the collective, and the size of its group.
_Traffic = tuple[str, str, int]


def closing_remarks(comparison: Comparison, resized: int) -> Iterator[str]:
    """`resized` is the number of sizes that follow from other inputs."""
    if matching := comparison.matching:
        old, new = len(matching.old.sequence), len(matching.new.sequence)
        if min(old, new) > _SMALL and len(matching.to_new) < _RELATED * min(old, new):
            yield (
                f"summary: the graphs have little in common; only {len(matching.to_new):,} of "
                f"{old:,} old and {new:,} new nodes pair up"
            )
        followed = resized + sum(one.evidence is Follows.SIZES for one in comparison.judged)
        if followed and any(one.failed and one.is_real for one in comparison.judged):
            verb = "follows" if followed == 1 else "follow"
            yield f"{count(followed, 'shape or dtype change')} {verb} from the above"
        # Other literals alone leave the flow as it was, and cuts are slow to find.
        literals = all(isinstance(one.difference, d.ArgumentChanged) for one in comparison.judged)
        if comparison.real_in_forward() and not (literals and matching.in_step):
            yield from _lost_cuts(matching)
    yield from _collectives(comparison.old.main, comparison.new.main)


def _lost_cuts(matching: Matching) -> Iterator[str]:
    old, new = (side.draft.graph for side in matching.sides)
    remaining = {crossing for _, crossing in cuts(new)}
    # A cut that has only moved past a node put in behind it is still there.
    for index in sorted(remaining - matching.to_old.keys()):
        remaining.update(producers(new.nodes[index]))
    # What the model now returns is the end of the chain, and no cut.
    remaining.update(producers(new.nodes[-1]))
    kept = (matching.to_new.get(crossing) for _, crossing in cuts(old))
    if lost := [matching.new.nodes[j].name for j in kept if j is not None and j not in remaining]:
        places = listed(lost, _MOST_CUTS)
        yield f"the model can no longer be cut into stages after {places}: several tensors cross"


def _traffic(recording: Recording) -> dict[_Traffic, tuple[int, int]]:
    """Return the calls and the bytes of each kind of collective."""
    calls, sizes = Counter[_Traffic](), Counter[_Traffic]()
    later = [n for n in recording.joint.nodes if BACKWARD in n.modes] if recording.joint else []
    for phase, nodes in (("forward", recording.forward.nodes), ("backward", later)):
        for one in (one for node in nodes if node.tags for one in ops.collectives(node)):
            calls[phase, one.name, one.group] += 1
            sizes[phase, one.name, one.group] += one.size or 0
    return {key: (calls[key], sizes[key]) for key in calls}


def _collectives(old: Recording, new: Recording) -> Iterator[str]:
    before, after = _traffic(old), _traffic(new)
    if before == after:
        return
    for phase, name, group in before | after:
        sides = (totals.get((phase, name, group), (0, 0)) for totals in (before, after))
        was, now = (f"{count(calls, 'call')}, {count(size, 'byte')}" for calls, size in sides)
        yield f"collectives, {phase} {name} in a group of {group}: {was} -> {now}"
