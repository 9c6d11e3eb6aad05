"""A tensor's values: written out, or as a digest."""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, cast

import torch

from ...graph.digest import DRAWN, Digest, same_constant
from ...graph.model import Entry
from ...graph.values import Make, Value, number
from . import private
from .value_patterns import is_regular, looks_drawn

#: A constant of up to this many elements is stored by value.
SMALL = 256
_PROJECTIONS = 6
_WIDTH = 4096


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    tensor = private.local_part(tensor).detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    return (tensor if tensor.layout is torch.strided else tensor.to_dense()).resolve_conj()


def shortest(value: float, dtype: torch.dtype) -> float:
    """Return the float with the fewest digits that is the same number in `dtype`."""
    if dtype in (torch.float64, torch.complex128) or not math.isfinite(value):
        return value
    for digits in range(6, 10):
        short = float(f"{value:.{digits}g}")
        if abs(short) <= 3.4028235e38 and struct.pack("f", short) == struct.pack("f", value):
            return short
    return value


def elements(tensor: torch.Tensor) -> Value:
    """Return a tensor's values as the nested lists that `torch.tensor` takes."""

    def convert(item: Any) -> Value:
        if isinstance(item, list):
            return Make("list", tuple(map(convert, item)))
        if isinstance(item, complex):
            return Make("complex", (convert(item.real), convert(item.imag)))
        return number(shortest(item, tensor.dtype)) if isinstance(item, float) else item

    return convert(_dense(tensor).tolist())


def constant_digest(tensor: torch.Tensor) -> Digest | None:
    """Return the values of a small tensor, or a sketch or a checksum; None for a meta tensor."""
    if private.local_part(tensor).is_meta:
        return None
    flat = flattened(tensor)
    if flat.numel() <= SMALL:
        return Digest("values", _texts(flat))
    return _constant_sketch(flat) if flat.is_floating_point() else checksum(flat)


def is_filled(tensor: torch.Tensor) -> bool:
    """Return whether every element of a tensor has the same bits. A meta tensor has none."""
    if private.local_part(tensor).is_meta:
        return False
    if len(flat := flattened(tensor)) < 2:
        return True
    bits = flat.resolve_neg().contiguous().view(torch.uint8)
    step = tensor.itemsize if tensor.is_complex() else flat.itemsize
    return torch.equal(bits[step:], bits[:-step])


def buffer_digest(tensor: torch.Tensor) -> Digest | None:
    """Return what is compared of a persistent buffer; None if it has no plain values.

    It may have been loaded from data, so it is spelled out only if a simple rule gives it.
    """
    local = private.local_part(tensor)
    plain = local.layout is torch.strided and not (local.is_nested or local.is_quantized)
    if local.is_meta or not plain or private.packed_parts(local) or not local.numel():
        return None
    flat = flattened(local)
    flat = flat.float() if flat.is_floating_point() and flat.itemsize == 1 else flat
    if looks_drawn(local):
        return DRAWN
    if flat.numel() <= SMALL and is_regular(flat, local.shape):
        return constant_digest(local)
    if (flat == flat[0]).all():
        return Digest("filled", _texts(flat[:1]))
    return _constant_sketch(flat) if flat.is_floating_point() else checksum(flat)


def values_of(entry: Entry) -> torch.Tensor | None:
    """Return the values that a row of the state table stands for, if its digest tells them.

    A large tensor is recognised if it is a triangle or a range. The caller bounds the size.
    """
    digest, kind = entry.digest, entry.type
    if not (digest and kind and kind.static and kind.numel) or kind.layout:
        return None
    dtype, shape = getattr(torch, kind.dtype, None), cast(tuple[int, ...], kind.shape)
    if not isinstance(dtype, torch.dtype) or dtype.is_complex or dtype.itemsize > 8:
        return None
    if digest.form in ("values", "filled"):
        if len(digest.numbers) != (kind.numel if digest.form == "values" else 1):
            return None
        numbers = [float(n) if dtype.is_floating_point else int(n) for n in digest.numbers]
        return torch.tensor(numbers, dtype=dtype, device="cpu").expand(kind.numel).reshape(shape)
    tables = _common_tables(shape, dtype) if digest.checksum else ()
    return next((table for table in tables if _has_digest(table, digest, kind.dtype)), None)


def _common_tables(shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[torch.Tensor]:
    if len(shape) > 1:
        ones = torch.ones(shape, dtype=torch.bool, device="cpu")
        for mask in (ones.tril(), ones.triu(1), ones.tril(-1), ones.triu()):
            yield mask.to(dtype)
            for fill in (-math.inf, torch.finfo(dtype).min) if dtype.is_floating_point else ():
                yield torch.zeros_like(mask, dtype=dtype).masked_fill(mask, fill)
    if shape:
        yield torch.arange(shape[-1], device="cpu").to(dtype).expand(shape)


def _has_digest(table: torch.Tensor, digest: Digest, dtype: str) -> bool:
    own = constant_digest(table)
    return own is not None and same_constant(own, digest, dtype)


def _texts(flat: torch.Tensor) -> tuple[str, ...]:
    floating = flat.is_floating_point()
    return tuple(repr(shortest(v, flat.dtype) if floating else int(v)) for v in flat.tolist())


def _constant_sketch(flat: torch.Tensor) -> Digest:
    # Uncompressed, a mask's -3e38 would drown every other element.
    digest = sketch(flat, compress=True)
    flat = flat.float() if flat.element_size() == 1 else flat  # Few operations take float8.
    low, high = flat.aminmax()
    if ((lowest := flat == low) | (flat == high)).all():
        return replace(digest, checksum=_hash(lowest)[:12])
    if low > 0 and not digest.nonfinite:
        logs = sketch(flat.double().log()).numbers[1:]
        return replace(digest, logs=tuple(f"{float(number):.4f}" for number in logs))
    return digest


def flattened(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's real numbers in one row, on the CPU, since MPS has no float64."""
    dense = _dense(tensor).cpu()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1)


def checksum(tensor: torch.Tensor) -> Digest:
    flat = flattened(tensor)
    nonfinite = int((~flat.double().isfinite()).sum()) if flat.is_floating_point() else 0
    return Digest("exact", checksum=_hash(flat), nonfinite=nonfinite)


def _hash(flat: torch.Tensor) -> str:
    buffer = bytearray(flat.numel() * flat.element_size())
    if buffer:
        torch.frombuffer(buffer, dtype=flat.dtype).copy_(flat)
    return hashlib.sha256(buffer).hexdigest()[:20]


def sketch(tensor: torch.Tensor, compress: bool = False) -> Digest:
    """Return a tensor's RMS and its projections on fixed directions. `compress` applies asinh."""
    flat = flattened(tensor)
    sums = torch.zeros(_PROJECTIONS, dtype=torch.float64, device="cpu")
    squares, nonfinite, places = 0.0, 0, hashlib.sha256()
    for index, block in enumerate(flat.split(256 * _WIDTH)):
        block = block.double()
        finite = block.isfinite()
        if not finite.all():
            nonfinite += int((~finite).sum())
            code = block.isnan() * 3 + block.isposinf() * 2 + block.isneginf()
            places.update(f"{index}:{_hash(code.to(torch.uint8))}".encode())
            block = block.nan_to_num(0.0, 0.0, 0.0)
        block = block.asinh() if compress else block.clamp(-1e150, 1e150)
        squares += float(block.dot(block))
        rows = torch.nn.functional.pad(block, (0, -len(block) % _WIDTH)).view(-1, _WIDTH)
        sums += ((rows @ _weights(-1, _WIDTH)) * _weights(index, 256)[: len(rows)]).sum(0)
    root = math.sqrt(max(flat.numel(), 1))
    digits = 16 if flat.dtype is torch.float64 else 9
    numbers = [math.sqrt(squares) / root, *(sums / root).tolist()]
    texts = tuple(repr(float(f"{value:.{digits}g}")) for value in numbers)
    return Digest("sketch", texts, places.hexdigest()[:12] if nonfinite else "", nonfinite)


@lru_cache(maxsize=8)
def _weights(seed: int, count: int) -> torch.Tensor:
    """Return the directions to project on: `count` rows, each number of size 0.5 to 1.5.

    None is near zero, so no element is overlooked. SHAKE-128 gives the same ones in every release.
    """
    stream = hashlib.shake_128(f"graphsnap {seed}".encode()).digest(count * _PROJECTIONS)
    values = [(0.5 + (byte >> 1) / 127) * (1 if byte & 1 else -1) for byte in stream]
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float64, device="cpu").view(count, _PROJECTIONS)
