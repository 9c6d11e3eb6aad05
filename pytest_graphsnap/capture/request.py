"""What a capture is asked to do."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import SettingsError
from ..graph.snapshot import Numerics
from .model.checkpoint import Shipped
from .training.loss import Loss


@dataclass(frozen=True)
class Wanted:
    """The measures that are asked for."""

    init: bool = False
    cost: bool = False
    compile: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, bool):
                raise SettingsError(f"{name}= takes True or False, not {value!r}.")


@dataclass(frozen=True)
class Request:
    model: Any
    inputs: Any = ()
    kwargs: Mapping[str, Any] | None = None
    warmup: int = 0
    backward: Loss = False
    #: The tolerances to store, if fingerprints are wanted.
    numerics: Numerics | None = None
    exact: bool = False
    #: Is handed the call of the model, inside the session, and makes it.
    through: Callable[[Callable[[], Any]], Any] = field(default=operator.call, kw_only=True)
    split_bias: bool = False
    focus: tuple[str, ...] = ()
    checkpoint: Shipped | None = None
    wanted: Wanted = field(default=Wanted(), kw_only=True)
    #: Whether to record the call as a training step. None is to find out.
    step: bool | None = None

    @staticmethod
    def checked(
        model: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None,
        warmup: Any,
        backward: Any,
        numerics: Any,
        split_bias: Any,
        focus: tuple[str, ...],
        checkpoint: Any = None,
    ) -> Request:
        if not isinstance(warmup, int) or warmup < 0:
            raise SettingsError(f"warmup= takes a number of runs, 0 or more, not {warmup!r}.")
        if not (isinstance(backward, bool) or callable(backward)):
            raise SettingsError(
                f"backward= takes True, or a function from the output to a loss, not {backward!r}."
            )
        if not isinstance(split_bias, bool):
            raise SettingsError(f"split_bias= takes True or False, not {split_bias!r}.")
        if not (checkpoint is None or callable(checkpoint)):
            raise SettingsError(
                "checkpoint= takes a function from the model to the state that is shipped, such as "
                f"`lambda model: model.state_dict()`, not a {type(checkpoint).__name__}."
            )
        wanted, exact = _tolerances(numerics), numerics == "exact"
        return Request(
            model, inputs, kwargs, warmup, backward, wanted, exact, split_bias, focus, checkpoint
        )


def _tolerances(numerics: Any) -> Numerics | None:
    if numerics is False or numerics is None:
        return None
    if numerics is True or numerics == "exact":
        return Numerics(())
    given = numerics if isinstance(numerics, Mapping) else {"rtol": numerics}
    if isinstance(numerics, tuple | list) and len(numerics) == 2:
        given = dict(zip(("rtol", "atol"), numerics))
    numbers = all(type(v) in (int, float) and math.isfinite(v) and v >= 0 for v in given.values())
    if not numbers or not given.keys() <= {"rtol", "atol"}:
        raise SettingsError(
            'numerics= takes True, "exact", or tolerances such as {"rtol": 1e-3, "atol": 1e-6}, '
            f"not {numerics!r}."
        )
    return Numerics((), **{key: float(value) for key, value in given.items()})
