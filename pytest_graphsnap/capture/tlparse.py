"""Adds snapshots to the log that TORCH_TRACE turns on and tlparse reads."""

from __future__ import annotations

from ..graph.names import identifier
from ..graph.snapshot import Snapshot
from ..text.write import flat_code, write
from .pytorch import private


def emit_artifacts(name: str, snapshot: Snapshot, report: str | None) -> None:
    joint = snapshot.main.joint
    texts = {"code": write(snapshot), "joint": joint and "\n".join(flat_code(joint))}
    for part, text in (texts | {"diff": report}).items():
        if text:  # tlparse makes a file of each name, and folders of any "/" in it.
            private.trace_artifact(f"graphsnap_{identifier(name[-60:])}_{part}", text)
