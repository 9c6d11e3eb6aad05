"""What `vary=` asks for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields

from ..errors import SettingsError, suggest
from .conditions import SIZE_NAME

_MOST_SIZES = 8


@dataclass(frozen=True)
class Plan:
    sizes: bool = True
    thresholds: bool = True
    train: bool = True
    no_grad: bool = True
    bfloat16: bool = True
    float16: bool = True
    autocast: bool = True
    masks: bool = True
    #: Further sizes to record, each with the name of its axis.
    also: tuple[tuple[str, int], ...] = ()


_SWITCHES = tuple(one.name for one in fields(Plan) if one.name != "also")


def plan_in(value: object, option: str) -> Plan | None:
    """Return what a value of `vary=` asks for, or None if it is off. Errors name the `option`."""
    if isinstance(value, bool):
        return Plan() if value else None
    if not isinstance(value, Mapping):
        raise SettingsError(
            f'{option} takes a boolean, or a mapping such as {{"length": [600]}}, not {value!r}.'
        )
    switches, also = {}, list[tuple[str, int]]()
    for key, given in value.items():
        if key in _SWITCHES:
            if not isinstance(given, bool):
                raise SettingsError(f"{option} takes a boolean for {key!r}, not {given!r}.")
            switches[key] = given
        elif isinstance(key, str) and re.fullmatch(SIZE_NAME, key):
            listed = isinstance(given, list | tuple)
            if not listed or not all(type(n) is int and 0 < n < 2**31 for n in given):
                raise SettingsError(f"{option} takes a list of sizes for {key!r}, not {given!r}.")
            also += [(key, n) for n in given]
        else:
            known = (*_SWITCHES, "batch", "length", "height", "width")
            raise SettingsError(f"{option} has the unknown key {key!r}. {suggest(str(key), known)}")
    if len(also) > _MOST_SIZES:
        raise SettingsError(f"{option} takes at most {_MOST_SIZES} further sizes. Drop some.")
    return Plan(**switches, also=tuple(sorted(set(also))))
