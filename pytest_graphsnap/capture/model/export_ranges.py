"""The sizes that an exported program accepts, as nodes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ...graph.node import Node
from ...graph.tags import Flag

_SYMBOL = re.compile(r"\b[su]\d+\b")


def accepted_sizes(module: Any) -> Iterator[Node]:
    """Yield a node for each dynamic axis. Sizes are named in order, as torch's names vary."""
    if not isinstance(module, fx.GraphModule):
        return
    constraints = dict(getattr(module, "range_constraints", ()))
    ranges = {str(size): bounds for size, bounds in constraints.items()}
    names: dict[str, str] = {}
    for position, node in enumerate(module.graph.find_nodes(op="placeholder") if ranges else ()):
        value = node.meta.get("val")
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else [value]):
            if isinstance(size, torch.SymInt) and _SYMBOL.search(text := str(size)):
                name = _SYMBOL.sub(lambda s: names.setdefault(s[0], f"size_{len(names)}"), text)
                fields: dict[str, Any] = {"input": position, "axis": axis, "size": name}
                if bounds := ranges.get(text):
                    fields |= {"least": _bound(bounds.lower), "most": _bound(bounds.upper)}
                yield Node("accepts", (), fields, tags=(Flag.EFFECT,))


def _bound(value: Any) -> int | None:
    return int(value) if str(value).isdigit() else None
