"""The type of a node's result, and its text."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, TypeAlias

SHORT = {
    "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64",
    "int8": "i8", "int16": "i16", "int32": "i32", "int64": "i64", "uint8": "u8",
    "complex64": "c64", "complex128": "c128",
}  # fmt: skip
LONG = {short: long for long, short in SHORT.items()}
#: Results that are not tensors. "any" is a result of unknown type.
PLAIN = frozenset({"int", "float", "bool", "complex", "list", "any"})
MAX_PARTS = 1_000_000
MAX_NESTING = 8

_TENSOR = re.compile(r"(\w+)\[([\d?, ]*)\](?:\{([^{}]*)\})?", re.ASCII)
_WORD = re.compile(r"\w+")
_REPEAT = re.compile(r" \* (\d{1,9})", re.ASCII)


@dataclass(frozen=True, slots=True)
class TensorType:
    """A size of None depends on values. `layout` is a DTensor's placements, or "sparse"."""

    dtype: str
    shape: tuple[int | None, ...]
    layout: str = ""

    @property
    def static(self) -> bool:
        return None not in self.shape

    @property
    def floating(self) -> bool:
        return self.dtype.startswith(("float", "bfloat"))

    @property
    def differentiable(self) -> bool:
        return self.floating or self.dtype.startswith("complex")

    @property
    def strided(self) -> bool:
        """Whether it is an ordinary tensor, or a DTensor made of those."""
        return not self.layout.startswith(("sparse", "nested", "jagged", "_mkldnn"))

    @property
    def itemsize(self) -> int:
        """The bytes of one element, going by the bits in its dtype's name."""
        bits = re.search(r"[0-9]{2,3}", self.dtype)
        return int(bits[0]) // 8 if bits else 1

    @property
    def numel(self) -> int:
        """The number of elements, or 0 if a size depends on values."""
        return math.prod(size or 0 for size in self.shape)

    def text(self, long: bool = False) -> str:
        sizes = _sizes_text(self.shape)
        dtype = self.dtype if long else SHORT.get(self.dtype, self.dtype)
        return f"{dtype}[{sizes}]{{{self.layout}}}" if self.layout else f"{dtype}[{sizes}]"


@lru_cache(maxsize=4096)
def _sizes_text(shape: tuple[int | None, ...]) -> str:
    return ", ".join(["?" if size is None else str(size) for size in shape])


#: A tensor, a word from PLAIN, a tuple of types, or None for no result.
Type: TypeAlias = TensorType | str | tuple[Any, ...] | None


def type_text(result: Type, long: bool = False) -> str:
    if isinstance(result, TensorType):
        return result.text(long)
    if not isinstance(result, tuple):
        return result or "None"
    runs = [(type_text(part, long), len(list(run))) for part, run in groupby(result)]
    return "(" + ", ".join(text if n == 1 else f"{text} * {n}" for text, n in runs) + ")"


def part_of(result: Type, item: tuple[int, ...]) -> Type:
    for position in item:
        if not isinstance(result, tuple) or position >= len(result):
            return "any"
        result = result[position]
    return result


def tensors_in(result: Type) -> list[TensorType]:
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [result] if isinstance(result, TensorType) else []


@lru_cache(maxsize=1024)
def parse_type(text: str) -> Type:
    """Invert `type_text`. Raises ValueError on anything else."""
    result, end, _ = _read(text, 0, 0)
    if end != len(text):
        raise ValueError(f"{text!r} is not a type")
    return result


def _read(text: str, at: int, depth: int) -> tuple[Type, int, int]:
    """Return the type that starts at `at`, where it ends, and how many parts it has."""
    if match := _TENSOR.match(text, at):
        sizes = match[2].replace(",", " ").split()
        shape = tuple(None if size == "?" else int(size) for size in sizes)
        if any(size and size >= 2**63 for size in shape) or len(shape) > 64:
            raise ValueError("a shape is larger than any tensor can be")
        return TensorType(LONG.get(match[1], match[1]), shape, match[3] or ""), match.end(), 1
    if (match := _WORD.match(text, at)) and (match[0] in PLAIN or match[0] == "None"):
        return (None if match[0] == "None" else match[0]), match.end(), 1
    if not text.startswith("(", at) or depth >= MAX_NESTING:
        raise ValueError(f"{text!r} is not a type")
    parts: list[Type] = []
    at, total = at + 1, 1
    while not text.startswith(")", at):
        part, at, size = _read(text, at, depth + 1)
        repeat = _REPEAT.match(text, at)
        count, at = (int(repeat[1]), repeat.end()) if repeat else (1, at)
        total += size * count
        if total > MAX_PARTS:
            raise ValueError(f"a result has more than {MAX_PARTS:,} parts")
        parts += [part] * count
        if text.startswith(", ", at):
            at += 2
    return tuple(parts), at + 1, total
