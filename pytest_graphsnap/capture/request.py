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
class Request:
    model: Any
    inputs: Any = ()
    kwargs: Mapping[str, Any] | None = None
    warmup: int = 0
    backward: Loss = False
    #: The tolerances to store, if fingerprints are wanted.
    numerics: Numerics | None = None
    exact: bool = False
    #: Wraps the model's call, inside the session. It gets a function that makes the call.
    through: Callable[[Callable[[], Any]], Any] = field(default=operator.call, kw_only=True)
    split_bias: bool = False
    focus: tuple[str, ...] = ()
    checkpoint: Shipped | None = None
    #: Whether to record the call as a training step. With None, capture finds out.
    step: bool | None = None
    init: bool = False
    cost: bool = False
    compile: bool = False

    @property
    def differentiates(self) -> bool:
        return bool(self.backward or self.step)

    @staticmethod
    def of(model: Any, inputs: Any, options: Mapping[str, Any]) -> Request:
        """Return the request for options that `options.parsed` has checked."""
        tolerances, exact = options["numerics"], options["numerics"] == "exact"
        numerics = None if tolerances is None else Numerics((), **({} if exact else tolerances))
        same_name = {f.name: options[f.name] for f in fields(Request) if f.name in options}
        return replace(Request(model, inputs, **same_name), numerics=numerics, exact=exact)
