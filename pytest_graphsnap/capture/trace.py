"""Adds snapshots to the log that TORCH_TRACE turns on and tlparse reads."""

from __future__ import annotations

from ..graph.model import Graph
from ..graph.names import identifier
from ..text.write import flat_code
from . import private


def emit_artifacts(name: str, graph: Graph, report: str | None) -> None:
    texts = {"code": graph.code, "joint": graph.joint and "\n".join(flat_code(graph.joint))}
    for part, text in (texts | {"diff": report}).items():
        if text:  # tlparse makes a file of each name, and folders of any "/" in it.
            private.trace_artifact(f"graphsnap_{identifier(name[-60:])}_{part}", text)
