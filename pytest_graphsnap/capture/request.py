"""What a capture is asked to do."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ..graph.snapshot import Numerics
from .model.checkpoint import Shipped
from .training.loss import Loss


@dataclass(frozen=True)
class Wanted:
    """The measures that are asked for."""

    init: bool = False
    cost: bool = False
    compile: bool = False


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
    def of(model: Any, inputs: Any, options: Mapping[str, Any]) -> Request:
        """Return the request for options that `options.parsed` has checked."""
        tolerances, exact = options["numerics"], options["numerics"] == "exact"
        numerics = None if tolerances is None else Numerics((), **({} if exact else tolerances))
        same_name = {f.name: options[f.name] for f in fields(Request) if f.name in options}
        wanted = Wanted(**{f.name: options[f.name] for f in fields(Wanted)})
        request = Request(model, inputs, **same_name)
        return replace(request, numerics=numerics, exact=exact, wanted=wanted)
