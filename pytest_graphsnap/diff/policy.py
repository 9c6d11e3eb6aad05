"""Kinds of change, and which of them fail."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import SettingsError, suggest
from ..graph.paths import covers

COST, INIT = "cost", "init"
FAILING = (
    "compute",
    "shape",
    "dtype",
    "state",
    "interface",
    "gradient",
    "sharding",
    "numerics",
    COST,
    INIT,
)
#: Pass with a note, unless the policy is strict.
NOTED = ("layout", "inert")
KINDS = FAILING + NOTED
#: Not a kind, but something that `--fail-on` can name: any change after which checkpoints fail.
CHECKPOINT = "checkpoint"


def names_in(value: str | Iterable[str] | None, option: str) -> tuple[str, ...]:
    """Return the strings of an option that takes one or several."""
    if value is None or isinstance(value, str):
        value = [] if value is None else [value]
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, dict) else [None]
    if not all(isinstance(item, str) and item for item in items):
        raise SettingsError(f"{option} takes a string or a list of strings, not {value!r}.")
    return tuple(map(str, items))


def kinds_in(value: str | Iterable[str] | None, option: str, *extra: str) -> frozenset[str]:
    kinds = [kind.strip() for item in names_in(value, option) for kind in item.split(",")]
    for kind in kinds:
        if kind not in (*KINDS, *extra):
            hint = suggest(kind, (*KINDS, *extra))
            raise SettingsError(f"{option} has the unknown kind {kind!r}. {hint}")
    return frozenset(kinds)


@dataclass(frozen=True)
class Policy:
    allow: frozenset[str] = frozenset()
    ignore: tuple[str, ...] = ()
    strict: bool = False
    #: If set, exactly these kinds fail, whatever `allow` and `strict` say.
    fail_on: frozenset[str] | None = None
    #: Whether a rewrite may pass by being evaluated.
    evaluate: bool = True

    def fails(self, kind: str, breaks_checkpoints: bool = False) -> bool:
        if self.fail_on is not None:
            return kind in self.fail_on or (breaks_checkpoints and CHECKPOINT in self.fail_on)
        return kind not in self.allow and (self.strict or kind not in NOTED)

    def ignores(self, module: str) -> bool:
        return bool(self.ignore) and covers(module, self.ignore)
