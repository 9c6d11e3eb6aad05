"""The runs that format 1 stored where today's format stores another. A live snapshot keeps them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...graph.snapshot import Snapshot

#: Of a call that filled a cache and was repeated: the run that filled it.
FIRST_CALL = "first call"
#: Of a training step: the same call, with the optimizer's operations in place of events.
STEP_AS_OPERATIONS = "step as operations"


def with_other_run(snapshot: Snapshot, name: str, record: Callable[[], Snapshot]) -> Snapshot:
    return replace(snapshot, other_runs={**snapshot.other_runs, name: record})


def in_other_runs(snapshot: Snapshot, change: Callable[[Snapshot], Snapshot]) -> Snapshot:
    """Return the snapshot, with `change` applied to each other run once that is asked for."""

    def changed(record: Callable[[], Snapshot]) -> Snapshot:
        return change(record())

    runs = {name: partial(changed, record) for name, record in snapshot.other_runs.items()}
    return replace(snapshot, other_runs=runs)
