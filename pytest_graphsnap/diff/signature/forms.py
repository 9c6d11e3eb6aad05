"""The signature, and the pieces that several kinds of difference build theirs from."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from ...graph.paths import last_part, without_indices
from ...graph.types import Type, tensors_in
from ...graph.values import Ref, Value
from ..differences import Trait


@dataclass(frozen=True, slots=True)
class Signature:
    """Equal for the same edit, wherever it is and at whichever sizes."""

    #: The class of the difference, and the operation if a call was edited: ("Added", "torch.mul").
    action: tuple[str, str]
    #: The rest of the edit, without its numbers. It is only ever compared, and never read.
    form: Hashable
    #: The numbers in the edited call that are not sizes, such as the 2 of `x * 2`.
    numbers: tuple[float, ...] = ()
    #: The sizes in that call, and the numbers that are computed from sizes. They are not compared.
    sizes: tuple[float, ...] = field(default=(), compare=False)


def unordered(forms: Iterable[Hashable]) -> Hashable:
    """Return a set of forms as a value that prints the same in every process."""
    return tuple(sorted(set(map(ascii, forms))))


def module_name(path: str) -> str:
    """Return "attn" for "layers.3.attn", and "*" for "layers.3"."""
    return last_part(without_indices(path))


def shape_change(was: Sequence[Value], now: Sequence[Value]) -> Hashable:
    """Return each axis that differs, with its factor: 8 to 16 is the same edit as 32 to 64."""
    if len(was) != len(now):
        return len(was), len(now)
    return tuple(
        (at - len(was), Fraction(b, a) if type(a) is type(b) is int and min(a, b) > 0 else (a, b))
        for at, (a, b) in enumerate(zip(was, now))
        if a != b and not (type(a) is type(b) is Ref)
    )


def type_change(was: Type, now: Type, only: Trait | None = None) -> Hashable:
    """Return how the dtypes, shapes and placements of two types differ, or `only` one of those."""
    before, after = tensors_in(was), tensors_in(now)
    if len(before) != len(after) or not before:
        return len(before), len(after), None if before or after else (was, now)
    return unordered(
        (
            only in (None, Trait.DTYPE) and a.dtype != b.dtype and (a.dtype, b.dtype),
            only in (None, Trait.SHAPE) and shape_change(a.shape, b.shape),
            only in (None, Trait.PLACEMENT) and a.layout != b.layout and (a.layout, b.layout),
        )
        for a, b in zip(before, after)
    )
