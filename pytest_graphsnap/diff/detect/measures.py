"""Compares the measures that both sides have, and tells of those that only one has."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph.measures import Measures
from ..differences import Difference, Part, PartCameOrWent
from ..match.modules import ModuleMap
from ..match.tensors import TensorMap
from ..policy import COST, INIT
from . import breaks, starts, usage


def differences(
    old: Measures, new: Measures, modules: ModuleMap, tensors: TensorMap
) -> Iterator[Difference]:
    for part, kind, before, after in (
        (Part.INIT, INIT, old.init, new.init),
        (Part.COST, COST, old.cost, new.cost),
        (Part.COMPILE, COST, old.compile, new.compile),
    ):
        if (before is None) != (after is None):
            yield PartCameOrWent(kinds=frozenset({kind}), part=part, added=before is None)
    if old.init and new.init:
        yield from starts.differences(old.init, new.init, tensors.to_new)
    if old.cost is not None and new.cost is not None:
        yield from usage.differences(old.cost, new.cost, modules)
    if old.compile and new.compile:
        yield from breaks.differences(old.compile, new.compile, modules)
