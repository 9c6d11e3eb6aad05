"""The dispatch mode under which live code runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...capture.model import walk
from ...capture.pytorch import private
from ...capture.restore.guard import Guard

#: Is told of each operator after it has run, with the tensors that it read and those that it gave.
Observer: TypeAlias = Callable[[Any, Sequence[Tensor], Sequence[Tensor]], None]
WIDE = (torch.float64, torch.complex128)
HALVES = {torch.bfloat16, torch.float16}
_REINTERPRET = torch.ops.aten.view.dtype
_LIFT = torch.ops.aten.lift_fresh.default


class NotWidenable(Exception):
    """The code depends on the width of its floats."""


class Widening(private.DispatchMode):
    """Turns casts to the `widened` dtypes into casts to float64, and tells a guard of writes.

    A cast to any other dtype loses precision on purpose, and is left as it is.
    """

    def __init__(
        self, widened: Collection[torch.dtype], guard: Guard, observer: Observer | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._widened, self._guard, self._observer = widened, guard, observer
        #: The storages that were written to.
        self.written: set[int | None] = set()
        #: The first operator that drew random numbers.
        self.drew = ""
        #: Whether some values may have been computed in float32 all the same, as in a kernel.
        self.rounded = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, private.Operator) or private.faking():
            return func(*args, **kwargs)
        if any(kind not in private.PLAIN_TENSORS for kind in types):
            self._announce(private.written_by(func, args, kwargs))
            return NotImplemented  # A subclass, such as DTensor, calls us with its plain parts.
        info = _info(func)
        written = private.written_by(func, args, kwargs) if info.writes else []
        self._announce(written)
        operands, kernel = walk.leaves((*args, *kwargs.values()) if kwargs else args), func
        if self._widened:
            args, kwargs = self._widen(func, args, kwargs, operands, written)
            kernel, self.rounded = info.in_float64, self.rounded or info.foreign
        result = kernel(*args, **kwargs)
        if info.may_draw and not self.drew and _draws(func, args, kwargs):
            self.drew = func.overloadpacket.__name__
        if self._observer:
            self._observer(func, operands, written or walk.leaves(result))
        return result

    def _announce(self, written: list[Tensor]) -> None:
        for tensor in written:
            self._guard.before_write(tensor, True)
            self.written.add(private.storage_id(tensor))

    def _widen(
        self, func: Any, args: Any, kwargs: Any, operands: list[Tensor], written: list[Tensor]
    ) -> tuple[Any, Any]:
        dtypes = {tensor.dtype for tensor in operands}
        if func is _REINTERPRET and torch.float64 in dtypes:
            raise NotWidenable("it reads the bits of a float")
        mixed = not dtypes.isdisjoint(WIDE) and any(map(is_narrow, dtypes))
        if func is _LIFT:  # `torch.tensor` makes its data unseen. NumPy's memory is not resizable.
            mixed = args[0].dtype in self._widened and args[0].untyped_storage().resizable()
        if not (mixed or torch.dtype in map(type, (*args, *kwargs.values()))):
            return args, kwargs

        def change(item: Any) -> Any:
            if type(item) is torch.dtype:
                return wide_dtype(item) if item in self._widened else item
            if not (mixed and isinstance(item, Tensor) and is_narrow(item.dtype)):
                return item
            is_written = any(item is tensor for tensor in written)
            if item.dtype in self._widened and (is_written or was_rounded(item)):
                self.rounded = True
            return item if is_written else item.to(wide_dtype(item.dtype))

        return walk.map_leaves((args, kwargs), change)  # type: ignore[no-any-return]


class _OperatorInfo(NamedTuple):
    writes: bool
    may_draw: bool
    foreign: bool
    in_float64: Callable[..., Any]


@lru_cache(maxsize=4096)
def _info(func: Any) -> _OperatorInfo:
    return _OperatorInfo(
        private.schema_of(func).is_mutable,
        torch.Tag.nondeterministic_seeded in func.tags,
        not private.is_torchs_own(func),
        _grouped_mm if func.overloadpacket.__name__ == "_grouped_mm" else func,
    )


def is_narrow(dtype: torch.dtype) -> bool:
    """Return whether float64 can stand in for a dtype. Floats of one byte are storage formats."""
    return (
        (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1 and dtype not in WIDE
    )


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    if not is_narrow(dtype):
        return dtype
    return torch.complex128 if dtype.is_complex else torch.float64


def was_rounded(tensor: Tensor) -> bool:
    """Return whether a tensor has values such as 0.1, and not only such as 0.5, 3 and a mask's."""
    if tensor.is_complex():
        return True
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    exact = (tensor == tensor.bfloat16()) | (tensor == tensor.round())
    return not bool(exact.all())


def _grouped_mm(a: Tensor, b: Tensor, offs: Tensor | None = None, *rest: Any) -> Tensor:
    """Stand in for the kernel of transformers' experts and its backward, which take no float64."""
    if offs is None or a.dim() != 2 or any(item is not None for item in rest):
        raise NotWidenable("this form of grouped_mm takes no float64")
    spans = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    if b.dim() == 2:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    parts = [a[span] @ weight for span, weight in zip(spans, b)]
    return torch.cat([*parts, a.new_zeros(len(a) - spans[-1].stop, b.shape[-1])])


def _draws(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    names = [argument.name for argument in private.schema_of(func).arguments]
    given = dict(zip(names, args)) | kwargs
    # Attention and recurrent kernels have the tag whether or not their dropout is on.
    return all(given.get(name) for name in ("dropout_p", "dropout", "train") if name in names)
