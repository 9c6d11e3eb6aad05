"""Runs a model whose weights are on the meta device.

An operation on real operands runs for real, so masks and positions still steer the model's code.
One that touches a meta tensor only gets its shapes worked out.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...errors import CaptureError
from ...graph import ops
from ...graph.facts import facts_by_name
from ..meta_device import CPU, META
from ..model import walk
from ..pytorch import private
from ..pytorch.frames import recomputing, user_line
from ..pytorch.functions import Function, Kind, identify
from ..tape.traced_numbers import plain
from . import kernels
from .devices import MOST_REAL_ELEMENTS

__tracebackhide__ = True
_NESTING = (tuple, list, slice)
_is_meta = attrgetter("is_meta")
_form = attrgetter("shape", "dtype", "requires_grad", "is_meta")
_AS_CALLED = object()
_NEVER_CACHED = ops.words("grad backward requires_grad_ setattr")


class NeedsAutograd(BaseException):
    """The model differentiates inside its forward, and cached results have no autograd graph."""


def needs_value(what: str) -> CaptureError:
    source = user_line()
    where = f"{source[0]}:{source[1]}" if source else "the model"
    return CaptureError(
        f"{where} needs {what}, which depends on weights or inputs that are on the meta device and "
        "have no values. Build a smaller configuration with real weights, snapshot only the "
        "submodules that do not need the value, or choose an implementation that does not read it."
    )


class Weightless:
    """Runs calls on a mix of real and meta tensors. Without `autograd`, it caches shapes."""

    def __init__(self, autograd: bool) -> None:
        self._autograd = autograd
        self._shapes: dict[Any, Any] = {}
        self._makers: dict[Hashable, Any] = {}
        #: Real tensors into which a meta one was written, by storage. Held, so no id is reused.
        self._tainted: dict[int | None, torch.Tensor] = {}

    def unknown(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor's values are unknown: it is on meta, or a meta one was written to it."""
        return tensor.is_meta or (
            bool(self._tainted) and private.storage_id(tensor) in self._tainted
        )

    @staticmethod
    def device_answer(name: str) -> Any:
        """Answer `.device`, `.is_cuda` and the like as a CPU tensor, to take the same branches."""
        return CPU if name == "device" else name == "is_cpu"

    def run(
        self, function: Function, func: Any, args: Any, kwargs: dict[str, Any], written: list[Any]
    ) -> Any:
        """Make a call: for real if all its tensors have values, and otherwise on meta."""
        if function.op == "Tensor.to" and kernels.is_plain_cast(args, kwargs) and args[0].is_meta:
            return func(*args)
        values = (*args, *kwargs.values()) if kwargs else args
        given = walk.leaves(values)
        if not (any(map(_is_meta, given)) or any(map(self.unknown, given))):
            return func(*args, **kwargs)
        name = function.name
        if name in ("grad", "backward") and not self._autograd:
            raise NeedsAutograd
        if (
            function.facts.shape_only
            and (real := self._real_factory(name, func, args, kwargs)) is not None
        ):
            return real
        for tensor in written:
            if not tensor.is_meta:
                self._tainted[private.storage_id(tensor)] = tensor
        if written and not self._autograd and name not in _NEVER_CACHED and torch.is_grad_enabled():
            return self._write(function, func, args, kwargs, written, given)
        if self._autograd or name in _NEVER_CACHED or _bypasses_cache(function, given, written):
            autocast = private.any_autocast_enabled()
            result, stand_ins = self._infer(function, func, args, kwargs, given, autocast)
            return _same_objects(result, given, stand_ins)
        return self._infer_once(function, func, args, kwargs, given)

    def _infer_once(
        self, function: Function, func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]
    ) -> Any:
        """Return a call's result on the meta device, cached by the forms of its arguments."""
        autocast = private.any_autocast_enabled() and torch.get_autocast_dtype("cpu")
        values = (*args, *kwargs.values()) if kwargs else args
        key = (func, torch.is_grad_enabled(), autocast, *kwargs, *_forms(values))
        try:
            cached = self._shapes.get(key)
        except TypeError:
            cached, key = None, ()
        if cached is None:
            before = [tensor.shape for tensor in given]
            result, stand_ins = self._infer(function, func, args, kwargs, given, bool(autocast))
            if any(new.shape != shape for new, shape in zip(stand_ins, before)):
                return _same_objects(result, given, stand_ins)
            cached = _spec(result, stand_ins)
            if key:
                self._shapes[key] = cached
        return _rebuild(cached, given)

    def run_again(
        self,
        form: Hashable,
        given: list[Any],
        function: Function,
        func: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """A faster `run` for a repeated call with no writes. `form` keys all but its tensors."""
        if self._autograd or self._tainted or private.any_autocast_enabled():
            return self.run(function, func, args, kwargs, [])
        if len(given) == 1 and not kwargs and ops.is_view(function.op):
            try:
                return func(*args)
            except RuntimeError:
                pass  # `run` raises it again, and explains one that is for want of values.
        parts = [form, torch.is_grad_enabled()]
        for tensor in given:
            if tensor.layout is not torch.strided or tensor.is_nested:
                return self.run(function, func, args, kwargs, [])
            parts += _form(tensor), tensor.stride()
        key = tuple(parts)
        if (make := self._makers.get(key)) is _AS_CALLED:
            return func(*args, **kwargs)
        if make:
            return make()
        result = self.run(function, func, args, kwargs, [])
        self._makers[key] = _maker(function, given, kwargs, result)
        return result

    def _write(
        self, function: Function, func: Any, args: Any, kwargs: Any, written: Any, given: Any
    ) -> Any:
        """Run an in-place call under `no_grad`, since cached results are autograd leaves."""
        with torch.no_grad():
            result = self.run(function, func, args, kwargs, written)
        if any(tensor.requires_grad for tensor in given):
            for tensor in walk.leaves(result) if result is not None else written:
                if tensor.is_leaf and tensor.is_floating_point() and not private.is_view(tensor):
                    tensor.requires_grad_()
        return result

    @staticmethod
    def _real_factory(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a factory such as `x.new_ones(n)` on the CPU. Return None if its result is large."""
        size = 0 if name == "new_tensor" else func(*args, **{**kwargs, "device": META}).numel()
        return func(*args, **{**kwargs, "device": CPU}) if size <= MOST_REAL_ELEMENTS else None

    def _stand_ins(self, name: str, args: Any, given: list[Any]) -> list[Any]:
        """Return the tensors on meta, but for real scalars, indices and lengths."""
        indices = {id(t) for t in walk.leaves(args[1])} if name in ("getitem", "setitem") else set()

        def stand_in(value: torch.Tensor) -> torch.Tensor:
            if value.is_meta:
                return value
            counts = not value.dim() or id(value) in indices or _wants_real(name, value, given)
            return value if counts and not self.unknown(value) else value.to(META)

        return list(map(stand_in, given))

    def _infer(
        self,
        function: Function,
        func: Any,
        args: Any,
        kwargs: Any,
        given: list[Any],
        autocast: bool,
    ) -> tuple[Any, list[Any]]:
        """Run a call on meta. Return its result, and the tensors used in place of `given`."""
        name = function.name
        if name == "setitem" and not self._autograd:
            return None, given
        stand_ins = given
        if name not in ("grad", "backward") and not all(map(_is_meta, given)):
            stand_ins = self._stand_ins(name, args, given)
            by_id = {id(tensor): new for tensor, new in zip(given, stand_ins) if new is not tensor}
            if by_id:
                args, kwargs = walk.map_leaves((args, kwargs), lambda v: by_id.get(id(v), v))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": META}
        try:
            if function.kind is Kind.CAST:
                return kernels.cast(name, func, args, kwargs), stand_ins
            if name in ("_grouped_mm", "grouped_mm"):
                return kernels.grouped_mm(*args, **kwargs), stand_ins
            if autocast and not (ops.is_view(function.op) or ops.in_place(function.op)):
                return kernels.under_autocast(func, args, kwargs), stand_ins
            return func(*args, **kwargs), stand_ins
        except RuntimeError as error:
            text = str(error).lower()
            if isinstance(error, NotImplementedError) or "meta" in text or "data-dep" in text:
                raise needs_value(f"the values that decide what `{name}` returns") from error
            raise


class Recomputation(TorchFunctionMode):
    """Sends the forward that activation checkpointing repeats through `Weightless` too."""

    def __init__(self, weightless: Weightless, base_frame: FrameType | None) -> None:
        super().__init__()
        self._weightless, self._base_frame = weightless, base_frame

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, kwargs = identify(func), kwargs or {}
        if recomputing(self._base_frame):
            # Checkpointing itself compares devices with those that it saw inside operations.
            if function.kind is Kind.DEVICE and args[0].is_meta and user_line(self._base_frame):
                return Weightless.device_answer(function.name)
            if function.kind in (Kind.OPERATION, Kind.CAST, Kind.LITERAL):
                return self._weightless.run(function, func, args, kwargs, [])
        return func(*args, **kwargs)


def _forms(values: Iterable[Any]) -> list[Any]:
    """Return a cache key: all about these arguments that a result's shape can depend on."""
    forms: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in walk.ATOMS:
            forms.append((kind, value))
        elif not isinstance(value, torch.Tensor):
            parts = (value.start, value.stop, value.step) if kind is slice else value
            forms.append((kind, *_forms(parts)) if kind in _NESTING else (kind, plain(value)))
        elif not value.is_meta and not value.dim():
            forms.append((value.dtype, value.item()))
        else:
            strides = value.stride() if value.layout is torch.strided else ()
            forms.append((value.shape, strides, value.dtype, value.requires_grad))
    return forms


def _maker(function: Function, given: list[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """Return a factory for the results of equal calls, _AS_CALLED to run them, or else None."""
    real = [tensor for tensor in given if not tensor.is_meta]
    if len(real) == len(given):
        return _AS_CALLED
    if ops.is_view(function.op):  # Also one that copies: a kernel may then write to it in place.
        return None if real or "device" in kwargs else _AS_CALLED
    # The values of a real number, or of real lengths, may decide a shape.
    if any(not (tensor.dim() and tensor.is_floating_point()) for tensor in real):
        return None
    if not result.is_meta or any(result is tensor for tensor in given):
        return None
    shape, stride, dtype, tracked = _spec(result, given)[1]
    return partial(
        torch.empty_strided, shape, stride, dtype=dtype, device=META, requires_grad=tracked
    )


def _wants_real(name: str, tensor: torch.Tensor, given: list[Any]) -> bool:
    """Whether an operation reads this operand's values to find its result's shape."""
    takes_lengths = facts_by_name(name).takes_lengths
    return takes_lengths and tensor is not given[0] and not tensor.is_floating_point()


def _bypasses_cache(function: Function, given: list[Any], written: list[Any]) -> bool:
    """Whether a call is always run, and never answered from the cache.

    Views are cheap, and the cache would lose changed strides, DTensor placements and real lengths.
    """
    if ops.is_view(function.op) or (written and ops.restrides(function.op)):
        return True
    name = function.name
    real = (not t.is_meta and _wants_real(name, t, given) for t in given)
    if function.facts.takes_lengths and any(real):
        return True
    sharded = not private.PLAIN_TENSORS.issuperset(map(type, given)) and any(
        hasattr(t, "placements") for t in given
    )
    return sharded or name == "from_local"


def _spec(result: Any, given: list[Any]) -> Any:
    """Describe a result, so that `_rebuild` can make a new one like it."""
    if isinstance(result, torch.Tensor):
        position = next((at for at, tensor in enumerate(given) if tensor is result), None)
        if position is not None:
            return ("operand", position)
        return ("tensor", (result.shape, result.stride(), result.dtype, result.requires_grad))
    if isinstance(result, list | tuple):
        return (type(result), [_spec(item, given) for item in result])
    return ("value", result)


def _rebuild(spec: Any, given: list[Any]) -> Any:
    kind, detail = spec
    if kind == "tensor":
        shape, stride, dtype, tracked = detail  # Models ask whether a value requires a gradient.
        return torch.empty_strided(shape, stride, dtype=dtype, device=META, requires_grad=tracked)
    if kind == "operand":
        return given[detail]
    return detail if kind == "value" else kind([_rebuild(item, given) for item in detail])


def _same_objects(result: Any, given: list[Any], stand_ins: list[Any]) -> Any:
    if stand_ins is given:
        return result
    return next((real for real, new in zip(given, stand_ins) if new is result), result)
