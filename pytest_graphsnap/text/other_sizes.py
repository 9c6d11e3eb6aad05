"""Works out, from a snapshot's formulas, the recordings that its file has no need to hold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..errors import SnapshotError
from ..graph.conditions import Condition, When
from ..graph.snapshot import Recording, Snapshot
from .parse import parse
from .write import write


def by_formulas(snapshot: Snapshot, conditions: Sequence[Condition]) -> list[Recording]:
    """Return none if the formulas give no graph there."""
    if not conditions or not snapshot.varied:
        return []
    main, *others = snapshot.recordings
    samples = [r for r in others if r.condition and r.condition.when is When.SAMPLED]
    bare = replace(
        snapshot,
        recordings=(Recording(main.forward, main.joint, step=main.step), *samples),
        varied=replace(snapshot.varied, graphless={}),
    )
    try:
        read = parse(write(bare), trusted=True, also=conditions)
    except SnapshotError:
        return []
    return [recording for recording in read.recordings if recording.condition in conditions]
