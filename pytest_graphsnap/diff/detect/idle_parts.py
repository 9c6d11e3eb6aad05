"""Compares what the inert rules took out of each side."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..differences import InertPartChanged
from ..match.matching import Matching
from ..match.module_map import GONE, ModuleMap


def differences(matching: Matching, modules: ModuleMap) -> Iterator[InertPartChanged]:
    tally = matching.new.draft.taken_out.copy()
    for part, times in matching.old.draft.taken_out.items():
        tally[replace(part, module=modules(part.module))] -= times
    for part, times in tally.items():
        if times:
            module = part.module.lstrip(GONE)
            kinds = frozenset({"inert"})
            yield InertPartChanged(kinds=kinds, module=module, part=part, added=times > 0)
