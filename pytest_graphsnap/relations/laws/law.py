"""The laws, which of them `laws=` asks for, and what a check found. It does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from ...errors import SettingsError, suggest
from ...verify.live.places import Parting


class Law(StrEnum):
    REPEATABLE = auto()
    BATCH = auto()
    PADDING = auto()
    CAUSAL = auto()
    USED = auto()


@dataclass(frozen=True)
class Chosen:
    #: Each law to try, with the globs of the modules that it excuses.
    excused: Mapping[Law, tuple[str, ...]]
    #: Those that were asked for by name, and that therefore have to be tried.
    named: frozenset[Law] = frozenset()


def laws_in(value: object, option: str) -> Chosen | None:
    """Return what a value of `laws=` asks for, or None if it is off. Errors name the `option`."""
    usual: dict[Law, tuple[str, ...]] = {law: () for law in Law if law is not Law.CAUSAL}
    if isinstance(value, bool):
        return Chosen(usual) if value else None
    if isinstance(value, str | list | tuple | set | frozenset):
        laws = [_law(name, option) for name in ([value] if isinstance(value, str) else value)]
        return Chosen(dict.fromkeys(laws, ()), frozenset(laws)) if laws else None
    if not isinstance(value, Mapping):
        raise SettingsError(
            f"{option} takes a boolean, a law, a list of laws, or a mapping such as "
            f'{{"causal": True, "used": ["pooler"]}}, not {value!r}.'
        )
    given = {_law(name, option): setting for name, setting in value.items()}
    usual |= {law: _excused(law, setting, option) for law, setting in given.items()}
    chosen = {law: globs for law, globs in usual.items() if given.get(law) is not False}
    named = frozenset(law for law in chosen if given.get(law) is True or law is Law.CAUSAL)
    return Chosen(chosen, named) if chosen else None


def _excused(law: Law, setting: object, option: str) -> tuple[str, ...]:
    """Return the globs of modules that a law's setting excuses."""
    globs = [] if isinstance(setting, bool) else [setting] if type(setting) is str else setting
    if not isinstance(globs, list | tuple) or not all(type(g) is str and g for g in globs):
        raise SettingsError(
            f"{option} takes a boolean or globs of modules for {law.value!r}, not {setting!r}."
        )
    return tuple(globs)


def _law(name: object, option: str) -> Law:
    names = [law.value for law in Law]
    if name not in names:
        raise SettingsError(f"{option} has the unknown law {name!r}. {suggest(str(name), names)}")
    return Law(str(name))


class Obstacle(Enum):
    NO_BATCH = auto()
    NO_LENGTH = auto()
    NO_MASK = auto()
    #: An input seems to tell of padding, in a form that cannot be varied.
    OTHER_MASK = auto()
    #: No result has the axis that the law is about.
    NO_RESULT = auto()
    NOTHING_TO_CHANGE = auto()
    #: The model raised, or gave no finite number, in every trial.
    NO_TRIAL = auto()
    MAYBE_TIME_FIRST = auto()
    TRAINING_STEP = auto()


class Untried(Exception):
    """A law cannot be tried on this model."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


@dataclass(frozen=True)
class Leak:
    """A change to the inputs at some indices of an axis moved a result that it must not move."""

    inputs: tuple[str, ...]
    #: The rows or positions that were changed, and the one whose result moved, if it has one.
    changed: tuple[int, ...]
    moved: int | None
    result: str
    amount: float
    #: For padding: whether it stood on the left, and whether it made the result NaN by itself.
    left: bool = False
    nan: bool = False
    #: For padding: whether it was cut off, in place of getting other values.
    cut_off: bool = False
    #: For the batch: whether nothing crosses the second axis, as if that were the batch.
    as_if_time_first: bool = False


@dataclass(frozen=True)
class Unsteady:
    """A result that a second call changes, and what the first changes in the model."""

    result: str
    amount: float
    changed: tuple[str, ...]


@dataclass(frozen=True)
class Unused:
    without_gradient: tuple[str, ...]
    zero_gradient: tuple[str, ...]
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Breach:
    law: Law
    witness: Leak | Unsteady | Unused
    place: Parting | None = None


@dataclass
class LawsAnswer:
    breaches: list[Breach] = field(default_factory=list)
    untried: dict[Law, Obstacle] = field(default_factory=dict)
    #: Why the code could not run in float64, if it could not.
    not_wide: str = ""
