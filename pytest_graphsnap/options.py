"""The options of the public functions and the fixture, each defined once.

To add one, write a line in the class of the functions that take it. That gives its type, its
default in their signatures, its check, and its key in `[tool.graphsnap]`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any, TypeAlias, TypedDict, TypeVar, get_type_hints

from .diff.policy import kinds_in, names_in
from .errors import SettingsError
from .graph.plan import plan_in
from .relations.laws.law import laws_in

Names: TypeAlias = str | Iterable[str] | None
Tolerances: TypeAlias = bool | str | float | tuple[float, float] | Mapping[str, float]
Vary: TypeAlias = bool | Mapping[str, bool | Iterable[int]]
Laws: TypeAlias = bool | str | Iterable[str] | Mapping[str, bool | str | Iterable[str]]
Converter: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]
#: Options by name, as their `parse` functions return them.
Parsed: TypeAlias = Mapping[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    default: Any
    #: Takes a value and the name to call it by in an error. Returns the form that the code uses.
    parse: Callable[[Any, str], Any]
    #: Whether `[tool.graphsnap]` may give the fixture another default.
    is_setting: bool = False


def flag_in(value: Any, label: str) -> bool:
    if not isinstance(value, bool):
        choices = "True or False" if label.endswith("=") else "true or false"
        raise SettingsError(f"{label} takes {choices}, not {value!r}.")
    return value


def _as_given(value: Any, label: str) -> Any:
    return value


def _runs(value: Any, label: str) -> int:
    if not isinstance(value, int) or value < 0:
        raise SettingsError(f"{label} takes a number of runs, 0 or more, not {value!r}.")
    return value


def _loss(value: Any, label: str) -> Any:
    if not (isinstance(value, bool) or callable(value)):
        raise SettingsError(
            f"{label} takes True, or a function from the output to a loss, not {value!r}."
        )
    return value


def _function(purpose: str, value: Any, label: str) -> Any:
    if not (value is None or callable(value)):
        raise SettingsError(f"{label} takes a function {purpose}, not a {type(value).__name__}.")
    return value


_converter = partial(_function, "from one `state_dict` to another")
_shipped_state = partial(
    _function,
    "from the model to the state that is shipped, such as `lambda model: model.state_dict()`",
)


def _tolerances(value: Any, label: str) -> dict[str, float] | str | None:
    """Return None for no fingerprints, "exact", or the tolerances that are given."""
    if value is False or value is None:
        return None
    if value is True:
        return {}
    if value == "exact":
        return "exact"
    given = value if isinstance(value, Mapping) else {"rtol": value}
    if isinstance(value, tuple | list) and len(value) == 2:
        given = dict(zip(("rtol", "atol"), value))
    numbers = all(type(v) in (int, float) and math.isfinite(v) and v >= 0 for v in given.values())
    if not numbers or not given.keys() <= {"rtol", "atol"}:
        raise SettingsError(
            f'{label} takes True, "exact", or tolerances such as {{"rtol": 1e-3, "atol": 1e-6}}, '
            f"not {value!r}."
        )
    return {key: float(number) for key, number in given.items()}


def _lossy(value: Any, label: str) -> dict[str, float] | None:
    """Return None for an exact comparison, or the tolerances that are given."""
    if value is None:
        return None
    with suppress(SettingsError):
        if isinstance(found := _tolerances(value, label), dict) and found:
            return found
    raise SettingsError(
        f'{label} takes a share of the largest element, such as 0.02, or {{"rtol": 0.02, '
        f'"atol": 1e-3}}, not {value!r}.'
    )


def _file_name(value: Any, label: str) -> Any:
    if value is not None and (not isinstance(value, str) or not value):
        raise SettingsError(f"{label} takes a string that is not empty, not {value!r}.")
    return value


class CaptureOptions(TypedDict, total=False):
    """What to record. None, for an option that is also a setting, means its default."""

    #: Keyword arguments for the model, beside positional inputs.
    kwargs: Annotated[Mapping[str, Any] | None, Option(None, _as_given)]
    #: How many times to run the model first.
    warmup: Annotated[int, Option(0, _runs)]
    #: Globs of the only submodules to store.
    focus: Annotated[Names, Option(None, names_in, is_setting=True)]
    #: Also pin the backward pass. A function gives the loss of an output.
    backward: Annotated[bool | Callable[[Any], Any], Option(False, _loss)]
    #: Also pin fingerprints of outputs and gradients, within these tolerances.
    numerics: Annotated[Tolerances, Option(False, _tolerances)]
    #: Write biases as additions of their own.
    split_bias: Annotated[bool, Option(False, flag_in)]
    #: Run the model again at other sizes, in the other mode and in lower precision.
    vary: Annotated[Vary | None, Option(False, plan_in, is_setting=True)]
    #: A function from the model to the state that is shipped, if that is not its `state_dict()`.
    checkpoint: Annotated[Callable[[Any], Mapping[str, Any]] | None, Option(None, _shipped_state)]
    #: Also pin initial values, cost, and graph breaks.
    init: Annotated[bool | None, Option(False, flag_in, is_setting=True)]
    cost: Annotated[bool | None, Option(False, flag_in, is_setting=True)]
    compile: Annotated[bool | None, Option(False, flag_in, is_setting=True)]


class CompareOptions(CaptureOptions, total=False):
    """What to record, and which changes pass."""

    #: Kinds of change that pass with a note.
    allow: Annotated[Names, Option(None, kinds_in, is_setting=True)]
    #: Globs of the modules in which changes pass.
    ignore: Annotated[Names, Option(None, names_in, is_setting=True)]


class FixtureOptions(CompareOptions, total=False):
    #: Names the snapshot's file.
    name: Annotated[str | None, Option(None, _file_name)]
    #: Laws that the model has to keep, as for `assert_laws`. They are not stored.
    laws: Annotated[Laws | None, Option(False, laws_in, is_setting=True)]
    #: Turns the stored model's `state_dict` into this one's, after a change of its layout.
    migrate: Annotated[Converter | None, Option(None, _converter)]


class LawOptions(TypedDict, total=False):
    #: Keyword arguments for the model, beside positional inputs.
    kwargs: Annotated[Mapping[str, Any] | None, Option(None, _as_given)]
    #: True is all that apply but `causal`. A mapping turns some on or off, or excuses modules.
    laws: Annotated[Laws, Option(True, laws_in)]


class EquivalenceOptions(TypedDict, total=False):
    #: Keyword arguments for both sides, beside positional inputs.
    kwargs: Annotated[Mapping[str, Any] | None, Option(None, _as_given)]
    #: Turns the reference's `state_dict` into the other's.
    weights: Annotated[Converter | None, Option(None, _converter)]
    #: Also compare gradients.
    backward: Annotated[bool, Option(False, flag_in)]
    #: Also compare at other sizes, with other masks and in the other mode.
    vary: Annotated[Vary, Option(False, plan_in)]
    #: For a lossy port: how far results may differ, as a share of their largest element.
    tolerance: Annotated[float | Mapping[str, float] | None, Option(None, _lossy)]


class ParallelOptions(TypedDict, total=False):
    #: Keyword arguments for the model and for each rank's call, beside positional inputs.
    kwargs: Annotated[Mapping[str, Any] | None, Option(None, _as_given)]
    #: Also compare gradients.
    backward: Annotated[bool, Option(False, flag_in)]
    #: For ranks that round on purpose: how far results may differ, as a share of the largest.
    tolerance: Annotated[float | Mapping[str, float] | None, Option(None, _lossy)]


@cache
def options_of(kind: type) -> dict[str, Option]:
    """Return the options that one of the classes above declares."""
    hints = get_type_hints(kind, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items()}


def parsed(kind: type, given: Mapping[str, Any], settings: Parsed | None = None) -> Parsed:
    """Check and parse the given options, and fill in the rest from `settings` or the defaults."""
    known = options_of(kind)
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    found = {name: option.parse(option.default, name) for name, option in known.items()}
    found.update(settings or {})
    for name, value in given.items():
        if value is not None or not known[name].is_setting:
            found[name] = known[name].parse(value, f"{name}=")
    return found


def takes(kind: type, reads_settings: bool = False) -> Callable[[Function], Function]:
    """Return a decorator that lists a function's `**options` one by one in its signature."""

    def declare(function: Any) -> Any:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()
        for name, option in options_of(kind).items():
            default = None if reads_settings and option.is_setting else option.default
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
            )
        function.__signature__ = signature.replace(parameters=parameters)
        return function

    return declare
