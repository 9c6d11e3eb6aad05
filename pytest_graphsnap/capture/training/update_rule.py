"""Finds what an optimizer does, by running a copy of it on small seeded tensors.

Operations would tell `foreach` from a loop, and show only the branches of a first step.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ...graph.step import GRADIENT_SIZES, Rule
from ..model import walk
from ..pytorch import private
from .group_settings import KERNELS, plain_attributes
from .optimizer_copies import steppable_copy

#: The real rate may be 0, and is compared as a setting. This one is nobody's default.
_RATE = 0.0107
#: So many steps from the start, and then a few as if so many had gone by.
_EARLY, _LATE, _GONE_BY = 10, 2, 100_000
_SIZES = (6, 4, 3, 2)


class _Precision(private.DispatchMode):
    """Finds the coarsest floats that are computed. A count of steps is float32, and no matter."""

    coarsest = torch.float64

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        floats = [t.dtype for t in walk.leaves(result) if t.is_floating_point() and t.numel() > 1]
        self.coarsest = max(self.coarsest, *floats, torch.float64, key=lambda d: torch.finfo(d).eps)
        return result


def marks(parameter: torch.Tensor) -> dict[str, Any]:
    """Return the plain attributes by which an optimizer may tell a parameter from others."""
    return {name: value for name, value in vars(parameter).items() if type(value) in walk.ATOMS}


def update_rules(
    optimizer: Optimizer, group: Mapping[str, Any], like: torch.Tensor, with_closure: bool
) -> list[Rule]:
    """Return the rules for parameters like this one, or none if the optimizer cannot be copied.

    An optimizer may treat half precision in a way of its own, which then is a second rule.
    """
    found = []
    precisions: list[tuple[torch.dtype, ...]] = [(torch.float64, torch.float32)]
    if like.itemsize == 2:
        precisions.append((like.dtype,))
    for dtypes in precisions:
        # The first form in which the copy runs gives the rule.
        for sparse, dtype, prepared in itertools.product((False, True), dtypes, (False, True)):
            with (
                contextlib.suppress(Exception),
                warnings.catch_warnings(action="ignore"),
                torch.random.fork_rng(devices=[]),
            ):
                torch.default_generator.manual_seed(0)
                copy = partial(
                    _CopyWithStandIns, optimizer, group, like, dtype, sparse, prepared, with_closure
                )
                counts = any(type(value) is int for value in plain_attributes(optimizer).values())
                found.append(copy().rule(copy().counters() if counts else []))
                break
    return found


class _CopyWithStandIns:
    """A copy of an optimizer, with one stand-in for each size of gradient."""

    def __init__(
        self,
        optimizer: Optimizer,
        group: Mapping[str, Any],
        like: torch.Tensor,
        dtype: torch.dtype,
        sparse: bool,
        prepared: bool,
        with_closure: bool,
    ) -> None:
        self._like, self._sparse, self._with_closure = like, sparse, with_closure
        shape = (*_SIZES, *[2] * like.dim())[: like.dim()]
        count = (_EARLY + _LATE + 2) * len(GRADIENT_SIZES) * math.prod(shape)
        # Unlike a generator's numbers, these are the same in every release of torch.
        noise = torch.arange(1, count + 1, dtype=torch.float64, device="cpu").square().sin()
        starts, self._directions, *self._noise = noise.view(-1, len(GRADIENT_SIZES), *shape)
        sizes = GRADIENT_SIZES.values()
        self._starts = [(start * min(size, 1.0)).to(dtype) for start, size in zip(starts, sizes)]
        self._weights = [nn.Parameter(start.clone()) for start in self._starts]
        for weight in self._weights:
            vars(weight).update(marks(like))
        self._step = 0
        self._optimizer = self._copy_of(optimizer, group, prepared)

    def _copy_of(self, optimizer: Optimizer, group: Mapping[str, Any], prepared: bool) -> Any:
        """With `prepared`, keep the state's form: a constructor may have made it."""
        own = steppable_copy({key: value for key, value in group.items() if key != "params"}, {})
        own |= {key: False for key in KERNELS if key in own} | {"params": self._weights}
        own |= {"step": 0} if "step" in own else {}
        own |= {"lr": _RATE} if own.get("lr") is not None else {}
        own |= {"param_names": ["weight"] * len(self._weights)} if "param_names" in own else {}
        state: dict[Any, Any] = defaultdict(dict)
        for weight in self._weights if prepared else ():
            kept = optimizer.state.get(self._like, {}).items()
            state[weight] = {key: self._reset(key, value, weight) for key, value in kept}
        swaps: dict[int, Any] = {id(optimizer.state): state, id(optimizer.param_groups): [own]}
        swaps[id(group["params"])] = self._weights
        for inner in vars(optimizer).values():  # A wrapper shares its groups with what it wraps.
            if isinstance(inner, Optimizer):
                swaps.setdefault(id(inner.state), defaultdict(dict))
                swaps.setdefault(id(inner.param_groups), [own])
        return steppable_copy(optimizer, swaps)

    def _reset(self, key: str, value: Any, weight: torch.Tensor) -> Any:
        if not isinstance(value, torch.Tensor):
            return 0 if key == "step" else value
        if value.shape == self._like.shape:
            return torch.zeros_like(weight)
        return torch.zeros(value.shape, dtype=value.dtype, device="cpu")

    @torch.no_grad()
    def _closure(self) -> torch.Tensor:
        """Set the gradients of a shallow bowl, whose slope is another at each step."""
        loss = torch.zeros((), dtype=torch.float64, device="cpu")
        rows = zip(self._weights, self._starts, self._noise[self._step], GRADIENT_SIZES.values())
        for weight, start, noise, size in rows:
            moved = weight - start
            gradient = (noise * size + moved * min(size, 1.0)).to(weight.dtype)
            weight.grad = gradient.to_sparse() if self._sparse else gradient
            loss += (moved * gradient).sum()
        return loss

    def _advance(self, around: AbstractContextManager[object] | None = None) -> None:
        self._closure()
        with around or contextlib.nullcontext():
            if self._with_closure:
                self._optimizer.step(self._closure)
            else:
                self._optimizer.step()

    def counters(self) -> list[str]:
        """Return the optimizer's attributes that count steps."""
        before = plain_attributes(self._optimizer)
        self._advance()
        after = plain_attributes(self._optimizer).items()
        return [name for name, now in after if type(now) is int and before.get(name) == now - 1]

    def rule(self, counters: list[str]) -> Rule:
        """Step the copy, and return how far its weights have moved and what state it keeps."""
        optimizer, precision = self._optimizer, _Precision()  # type: ignore[no-untyped-call]
        for self._step in range(_EARLY + _LATE):
            for counter in (*optimizer.state.values(), *optimizer.param_groups):
                if self._step == _EARLY and "step" in counter:
                    counter["step"] += _GONE_BY
            gone_by = self._step + _GONE_BY if self._step >= _EARLY else self._step
            vars(optimizer).update(dict.fromkeys(counters, gone_by))
            self._advance(precision if self._step == 1 else None)
        moves = []
        for weight, start, direction in zip(self._weights, self._starts, self._directions):
            moved = (weight.detach().double() - start).nan_to_num(1.0, 1e30, -1e30)
            both = moved.square().mean().sqrt(), (moved * direction).mean()
            moves.append((float(f"{both[0]:.7g}"), float(f"{both[1]:.7g}")))
        state = sorted(key for key in optimizer.state.get(self._weights[0], ()) if type(key) is str)
        return Rule((), str(precision.coarsest).removeprefix("torch."), tuple(state), tuple(moves))
