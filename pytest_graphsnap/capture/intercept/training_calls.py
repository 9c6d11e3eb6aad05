"""Intercepts what a training step calls: backward, optimizers, schedulers, scalers and clipping.

Only the backward pass is recorded as operations. The rest runs unrecorded, under
`Status.aside`, and is noted as events.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...graph.gaps import BUILT_UNHEARD
from ...graph.step import Action, Names
from ...graph.tags import Flag
from ...graph.values import Ref, Sym
from ..model import walk
from ..pytorch import mixed_precision, private
from ..pytorch.patch_table import Target, patched, patched_methods
from ..pytorch.tensor_types import tensor_type
from ..tape.traced_numbers import Traced, plain
from ..training.group_settings import repeats, setting, setting_of
from ..training.step_log import StepLog, innermost
from .context import Context

__tracebackhide__ = True
_SCALING = ("growth_factor", "backoff_factor", "growth_interval")
_Handler = Callable[..., Any]


class TrainingCalls:
    """Each handler is given the real function, and then that function's arguments."""

    def __init__(self, context: Context, log: StepLog) -> None:
        self._context, self._log = context, log
        self._status, self._tape = context.status, context.tape
        self._weightless = context.weightless is not None
        #: The optimizers whose gradients are unscaled, and those that a scaler is stepping.
        self._unscaled: set[Any] = set()
        self._scaled: set[Any] = set()
        #: The norms of gradients, by node: of which parameters, and of what type.
        self._norms: dict[Any, tuple[Names, float]] = {}

    @contextmanager
    def patches(self) -> Iterator[None]:
        handlers: dict[Target, _Handler] = {
            Target.OPTIMIZER_INIT: self._build,
            Target.OPTIMIZER_ZERO_GRAD: self._zero_grad,
            Target.MODULE_ZERO_GRAD: self._zero_grad,
            Target.SCHEDULER_STEP: self._schedule,
            Target.SCHEDULER_FIRST_STEP: self._first_schedule,
            Target.SCALER_SCALE: self._scale,
            Target.SCALER_UNSCALE: self._unscale,
            Target.SCALER_STEP: self._scaled_step,
            Target.SCALER_UPDATE: self._update_scale,
            Target.CLIP_NORM: self._clip_norm,
            Target.CLIP_VALUE: self._clip_value,
            Target.TOTAL_NORM: self._total_norm,
            Target.CLIP_WITH_NORM: self._clip_with_norm,
            Target.LOADER_ITER: self._unrecorded,
        }
        wrappers = {target: partial(self._handled, handler=h) for target, h in handlers.items()}
        steps: set[Any] = set()

        def handled_once(step: Any) -> Any:
            """Wrap a `step` unless it is wrapped already. Several optimizers may share one."""
            if step not in steps:
                steps.add(step := self._handled(step, self._step))
            return step

        def stepping(optimizer: Optimizer, *_: Any) -> None:
            stack.enter_context(patched({Target.OPTIMIZER_STEP: handled_once}, type(optimizer)))

        with ExitStack() as stack:
            stack.enter_context(patched({**wrappers, Target.SAMPLER_ITER: self._shuffling}))
            stack.enter_context(self._hooked(stepping))
            yield

    def _hooked(self, stepping: Callable[..., None]) -> AbstractContextManager[object]:
        return register_optimizer_step_pre_hook(stepping)

    def _handled(self, real: Any, handler: _Handler) -> Any:
        """Wrap a function so that `handler` runs in its place while the session is recording."""
        status = self._status

        @wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not status.is_recording() or (args and _is_disabled_scaler(args[0])):
                return real(*args, **kwargs)
            return handler(real, *args, **kwargs)

        return call

    @contextmanager
    def _drawing_aside(self) -> Iterator[None]:
        """Do not record the code inside, and let it draw random numbers without causing a gap."""
        with self._status.aside():
            self._tape.generators.before_draw()
            yield
            self._tape.generators.after_draw()

    def _unrecorded(self, real: Any, *args: Any) -> Any:
        with self._drawing_aside():
            return real(*args)

    def _shuffling(self, real: Any) -> Any:
        """Wrap a sampler's `__iter__` so that no `next` is recorded. The first draws the seed."""
        advance = self._handled(next, self._unrecorded)
        return lambda sampler: iter(partial(advance, real(sampler), None), None)

    def _about_to_change(self, value: Any) -> None:
        for listener in self._tape.listeners:
            listener.before_training(value)
        for _, tensor in walk.tensors(value):
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                self._tape.before_write(tensor)

    # Optimizers and schedulers.

    def _build(self, real: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        real(optimizer, *args, **kwargs)
        self._log.built.append(optimizer)

    def _first_schedule(self, real: Any, scheduler: Any) -> None:
        self._unrecorded(real, scheduler)
        self._log.built.append(scheduler)

    def _zero_grad(self, real: Any, owner: Any, set_to_none: bool = True) -> None:
        with self._status.aside():
            is_module = isinstance(owner, nn.Module)
            names = self._log.names(owner.parameters()) if is_module else self._log.names_in(owner)
            self._log.add(Action.ZERO, names, **{} if set_to_none else {"set_to_none": False})
            real(owner, set_to_none)

    def _step(self, real: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        closure: Any = kwargs.get("closure", args[0] if args else None)
        with ExitStack() as aside:
            calls = 0

            def step_aside() -> None:
                aside.enter_context(self._drawing_aside())
                if self._weightless:
                    aside.enter_context(_without_gradients(optimizer))

            def recorded() -> Any:
                """Run the closure, and record only its first call. A line search makes more."""
                nonlocal calls
                if (calls := calls + 1) > 1:
                    return closure()
                aside.close()
                try:
                    return closure()
                finally:
                    step_aside()

            step_aside()
            if self._status.in_backward and (joint := self._context.joint):  # From a hook.
                joint.used_early(p for group in optimizer.param_groups for p in group["params"])
            self._log.before_update(optimizer, callable(closure))
            self._about_to_change(optimizer)
            for value in (*args, *kwargs.values()):
                self._keep_if_computed("what the optimizer is given", value)
            given = self._plain_arguments(real, (optimizer, *args), kwargs)
            if callable(closure) and "closure" in kwargs:
                kwargs["closure"] = recorded
            elif callable(closure):
                args = (recorded, *args[1:])
            result = real(optimizer, *args, **kwargs)
            self._stepped(optimizer, **given)
            return result

    def _stepped(self, optimizer: Any, /, **given: Any) -> None:
        scaled = {"skips_overflows": True} if optimizer in self._scaled else {}
        self._log.after_update(optimizer, **given | scaled)
        self._scaled.discard(optimizer)

    def _schedule(self, real: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        with self._status.aside():
            for metric in (*args, *kwargs.values()):
                self._keep_if_computed("what the scheduler follows", metric)
            self._about_to_change(scheduler)
            self._log.before_scheduling(scheduler)
            follows = isinstance(scheduler, ReduceLROnPlateau)  # Its metric depends on values.
            given = {} if follows else self._plain_arguments(real, (scheduler, *args), kwargs)
            args, kwargs = walk.map_leaves((args, kwargs), plain)
            result = real(scheduler, *args, **kwargs)
            self._log.after_scheduling(scheduler, **given)
            return result

    def _plain_arguments(self, real: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the numbers, flags and strings that are neither computed nor the default."""
        signature = inspect.signature(real)
        defaults = {name: one.default for name, one in signature.parameters.items()}
        given = dict(zip(defaults, args)) | kwargs
        return {
            name: setting_of(args[0], value)
            for name, value in given.items()
            if type(value) in (bool, int, float, str)
            and id(value) not in self._tape.floats
            and value != defaults.get(name)
        }

    def _keep_if_computed(self, what: str, value: Any) -> bool:
        """Add a "keep" named `what` if the run computed this value, and return whether it did."""
        computed = isinstance(value, torch.Tensor | Traced) or id(value) in self._tape.floats
        if computed:
            self._tape.add("keep", (what, self._tape.encode(value)), {})
        return computed

    # Loss scaling.

    def _scale(self, real: Any, scaler: Any, outputs: Any) -> Any:
        """Scale a loss. The graphs get the initial scale, since the current one is state."""
        if settings := mixed_precision.lost_settings(scaler):
            return self._scale_as_written(real, scaler, outputs, settings["init_scale"])
        with self._status.aside():
            self._about_to_change(scaler)
            device = next((t.device for t in walk.leaves(outputs) if not t.is_meta), "cpu")
            real(scaler, torch.zeros((), device=device))  # A first call makes the scale.
            scale, first = private.loss_scale(scaler)
            for tape in filter(None, (self._tape, self._context.joint)):
                tape.bind(scale, tape.outside.literal(torch.tensor(first)))
        return real(scaler, outputs)

    def _scale_as_written(self, real: Any, scaler: Any, outputs: Any, first: float) -> Any:
        """Record what a scaler that torch has turned off would do. The real factor is 1."""

        def scaled(loss: Any) -> Any:
            if not isinstance(loss, torch.Tensor):
                return loss
            with self._status.aside():
                one = torch.ones((), dtype=loss.dtype, device="cpu")
                call = ("torch.tensor", (float(first),), {"dtype": Sym(str(one.dtype))})
                for tape in filter(None, (self._tape, self._context.joint)):
                    tape.bind(one, tape.add(*call, tensor_type(one), (Flag.CUDA_SCALE,)))
            return loss * one

        if mixed_precision.was_built_unheard(scaler):
            self._tape.add("escape", (BUILT_UNHEARD,), {})
        return walk.map_leaves(real(scaler, outputs), scaled)

    def _unscale(self, real: Any, scaler: Any, optimizer: Any) -> None:
        with self._status.aside():
            self._unscaled.add(innermost(optimizer))
            self._log.add(Action.UNSCALE, self._log.names_in(optimizer))
            if not self._weightless:
                real(scaler, optimizer)

    def _scaled_step(self, real: Any, scaler: Any, optimizer: Any, *args: Any, **named: Any) -> Any:
        """Note the step also where an overflow skips it, since that depends on values."""
        inner, step = innermost(optimizer), optimizer.step

        @wraps(step)
        def recorded(*args: Any, **named: Any) -> Any:
            aside.close()
            try:
                return step(*args, **named)
            finally:
                aside.enter_context(self._status.aside())

        with ExitStack() as aside:
            aside.enter_context(self._status.aside())
            if inner not in self._unscaled:
                self._log.add(Action.UNSCALE, self._log.names_in(inner))
            self._log.before_update(inner, False)
            self._about_to_change(inner)
            self._scaled.add(inner)
            with patched_methods([(optimizer, "step", lambda _: recorded)]):
                run = recorded if self._weightless else partial(real, scaler, optimizer)
                result = run(*args, **named)
            if inner in self._scaled:
                self._stepped(inner)
            return result

    def _update_scale(self, real: Any, scaler: Any, new_scale: Any = None) -> None:
        with self._status.aside():
            self._about_to_change(scaler)
            lost = mixed_precision.lost_settings(scaler)
            settings = {k: lost[k] if lost else getattr(scaler, "get_" + k)() for k in _SCALING}
            given = {} if new_scale is None else {"new_scale": new_scale}
            self._log.add(Action.UPDATE_SCALE, **settings, **given)
            self._unscaled.clear()
            if not self._weightless:
                real(scaler, new_scale)

    # Clipping.

    def _clip_arguments(self, real: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], Names]:
        """Return a call's arguments by name, and the paths of its parameters with a gradient."""
        named = _named(real, args, kwargs, "parameters")
        return named, self._log.names(each for each in named["parameters"] if each.grad is not None)

    def _clip_norm(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        with self._status.aside():
            named, names = self._clip_arguments(real, args, kwargs)
            norm = real(**walk.map_leaves(named, plain))
            self._bind_norm(norm, names, float(named["norm_type"]))
            self._note_clipping(names, named, float(named["norm_type"]))
            return norm

    def _total_norm(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        named = _named(real, args, kwargs, "tensors")
        given = named["tensors"]
        with self._status.aside():
            held = (value for value, _ in self._tape.holdings.held.values())
            owners = {id(p.grad): p for p in held if isinstance(p, nn.Parameter)}
            if all(id(tensor) in owners for tensor in given):
                norm, names = real(**named), self._log.names(owners[id(t)] for t in given)
                self._bind_norm(norm, names, float(named["norm_type"]))
                return norm
        return real(**named)

    def _clip_with_norm(self, real: Any, *args: Any, **kwargs: Any) -> None:
        with self._status.aside():
            named, names = self._clip_arguments(real, args, kwargs)
            norm = self._tape.known(named["total_norm"])
            of, norm_type = self._norms.get(norm, (None, None))
            if not (of == names and isinstance(norm, Ref) and self._log.is_current(norm)):
                self._keep_if_computed("the norm that is clipped", named["total_norm"])
            real(**walk.map_leaves(named, plain))
            self._note_clipping(names, named, norm_type)

    def _bind_norm(self, norm: torch.Tensor, names: Names, norm_type: float) -> None:
        """Bind a norm to a "gradient_norm" node, which holds its type and the gradients' number."""
        facts = (setting(norm_type), len(names))
        for tape in filter(None, (self._context.joint, self._tape)):
            tensor = norm if tape is self._tape else private.local_part(norm)
            ref: Ref = tape.add("gradient_norm", facts, {}, tensor_type(tensor))
            tape.bind(tensor, ref)
        self._norms[ref] = (names, norm_type)
        self._log.measured(ref, names)

    def _note_clipping(self, names: Names, named: dict[str, Any], norm_type: float | None) -> None:
        settings = {"norm_type": norm_type, **repeats(named["parameters"])}
        limit = named["max_norm"]
        limit = "computed" if self._keep_if_computed("max_norm", limit) else float(limit)
        if names and limit != math.inf:  # An infinite limit only measures the norm.
            self._log.add(Action.CLIP_NORM, names, max_norm=limit, **settings)

    def _clip_value(self, real: Any, *args: Any, **kwargs: Any) -> None:
        with self._status.aside():
            named, names = self._clip_arguments(real, args, kwargs)
            limit = named["clip_value"]
            limit = "computed" if self._keep_if_computed("clip_value", limit) else float(limit)
            real(**walk.map_leaves(named, plain))
            if names:
                self._log.add(Action.CLIP_VALUE, names, clip_value=limit)


def _named(function: Any, args: Any, kwargs: dict[str, Any], listed: str) -> dict[str, Any]:
    """Return a call's arguments by name. The tensor or the iterable in `listed` becomes a list."""
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments[listed]
    return {**bound.arguments, listed: [given] if isinstance(given, torch.Tensor) else list(given)}


def _is_disabled_scaler(owner: Any) -> bool:
    """Return whether this is a scaler that the code itself has turned off."""
    off = isinstance(owner, GradScaler) and not owner.is_enabled()
    return off and not mixed_precision.lost_settings(owner)


@contextmanager
def _without_gradients(optimizer: Optimizer) -> Iterator[None]:
    """Leave an optimizer nothing to do, where the weights have no values to update."""
    gradients = [(p, p.grad) for group in optimizer.param_groups for p in group["params"]]
    for parameter, _ in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
