"""Compares the measures that both sides have, and tells of those that only one has."""

from __future__ import annotations

from collections.abc import Iterator

from ...graph.measures import Measures
from ..differences import Difference, Part, PartCameOrWent
from ..match.module_map import ModuleMap
from ..match.tensor_map import TensorMap
from ..policy import COST, INIT
from . import compile_diff, cost_diff, init_diff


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
        yield from init_diff.differences(old.init, new.init, tensors.to_new)
    if old.cost is not None and new.cost is not None:
        yield from cost_diff.differences(old.cost, new.cost, modules)
    if old.compile and new.compile:
        yield from compile_diff.differences(old.compile, new.compile, modules)
