"""A regression gate for PyTorch model architectures.

The names in `__all__` are the public API; everything else is private. Importing this package
imports neither torch nor anything else slow, since pytest does so in every run.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

# Import the subpackages `capture` and `diff` first, or they would later shadow those functions.
importlib.import_module(".capture", __name__)
importlib.import_module(".diff", __name__)
# This module has to see each GradScaler and autocast being built, even before any capture.
importlib.import_module(".capture.pytorch.mixed_precision", __name__)

from .api import (  # noqa: E402
    assert_equivalent,
    assert_laws,
    assert_parallel,
    assert_same_graph,
    capture,
    diff,
    fake_world,
    load,
    weightless,
)
from .errors import CaptureError, GraphsnapError, SettingsError, SnapshotError  # noqa: E402

if TYPE_CHECKING:
    from .facade import Diff, Graph
    from .graph.model import Gap
    from .graph.node import Node
    from .graph.regions import Region
    from .plugin.fixture import GraphSnapshot
    from .report.schema import Change

__all__ = [
    "CaptureError",
    "Change",
    "Diff",
    "Gap",
    "Graph",
    "GraphSnapshot",
    "GraphsnapError",
    "Node",
    "Region",
    "SettingsError",
    "SnapshotError",
    "assert_equivalent",
    "assert_laws",
    "assert_parallel",
    "assert_same_graph",
    "capture",
    "diff",
    "fake_world",
    "load",
    "weightless",
]

_HOMES = {
    "Change": ".report.schema",
    "Diff": ".facade",
    "Gap": ".graph.model",
    "Graph": ".facade",
    "GraphSnapshot": ".plugin.fixture",
    "Node": ".graph.node",
    "Region": ".graph.regions",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
