"""Pictures of what each condition of one snapshot does otherwise than the first recording."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...diff.compare import compare
from ...diff.policy import Policy
from ...diff.verdict import Verdict
from ...graph.conditions import Raises, When
from ...graph.paths import covers
from ...graph.snapshot import Snapshot
from ..account import describe
from .diff_scene import diff_scene
from .scene import Scene


def condition_scenes(snapshot: Snapshot, focus: Sequence[str]) -> Iterator[tuple[str, Scene | str]]:
    """Yield each condition's name with its picture, or with why there is none."""
    first = replace(snapshot, recordings=(snapshot.main,), varied=None)
    for recording in snapshot.recordings[1:]:
        if recording.condition is None or recording.condition.when is When.SAMPLED:
            continue
        other = replace(first, recordings=(recording,))
        found = compare(first, other, Policy(evaluate=False))
        differing = [one for one in found.real_in_forward() if not one.sizes_only]
        differing = [one for one in differing if not focus or covers(one.module, focus)]
        if differing:
            changes = describe(Verdict(found.old, found.new, found)).changes
            yield str(recording.condition), diff_scene(differing, changes)
        else:
            yield str(recording.condition), "the same operations"
    for condition, why in snapshot.varied.graphless.items() if snapshot.varied else ():
        yield str(condition), f"raises {why.error}" if isinstance(why, Raises) else "not recorded"
