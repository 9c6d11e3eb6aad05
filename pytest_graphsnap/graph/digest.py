"""What a snapshot keeps of a tensor's values, and when two of those count as equal."""

from __future__ import annotations

import math
from dataclasses import dataclass

#: Relative tolerance for tensors that the code defines: a few units in the last place, which is
#: what another machine's `pow` or `cos` may differ by.
CONSTANT_RTOL = {"float64": 1e-13, "float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3}
#: The same for a large one's sketch, as a share of its root mean square.
SKETCH_RTOL = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-4, "bfloat16": 1e-3}
#: Relative tolerance for activations and gradients, where rounding adds up over many operations.
NUMERICS_RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
#: Absolute tolerance for `logs`. It is wide, since a small difference has few reliable digits.
_LOG_ATOL = 5e-3
_REAL = {"complex64": "float32", "complex128": "float64"}


@dataclass(frozen=True, slots=True)
class Digest:
    """A summary of a tensor's values, in one of six forms.

    - "values": `numbers` are the elements.
    - "sketch": `numbers` are the root mean square and some fixed random projections on the same
      scale. A projection moves in proportion to any change, a permutation included, so it can be
      compared with a tolerance. `checksum` covers where the NaNs and infinities are, if any,
      or the pattern of a mask. `logs` are projections of a positive constant's logarithm, in which
      its smallest elements count as much as its largest.
    - "exact": `checksum` covers the bytes.
    - "filled": `numbers` holds the one number that fills a large buffer.
    - "drawn": the values were drawn or learned, so they are state, as a weight's are.
    - "scratch": its values do not matter, since it is data or is overwritten before it is read.

    The numbers are kept as text, so that NaN equals itself and a file reads back as written.
    """

    form: str
    numbers: tuple[str, ...] = ()
    checksum: str = ""
    nonfinite: int = 0
    logs: tuple[str, ...] = ()

    def text(self) -> str:
        parts = [self.form]
        if self.form in ("values", "sketch", "filled"):
            parts.append("[" + ", ".join(self.numbers) + "]")
        if self.logs:
            parts.append("logs [" + ", ".join(self.logs) + "]")
        if self.checksum:
            parts.append("#" + self.checksum)
        if self.nonfinite:
            parts.append(f"nonfinite={self.nonfinite}")
        return " ".join(parts)

    @property
    def is_filled(self) -> bool:
        """Whether every element is the same number."""
        return self.form in ("values", "filled") and len(set(self.numbers)) == 1

    @property
    def scale(self) -> float:
        return float(self.numbers[0]) if self.form == "sketch" else 0.0

    def distance(self, other: Digest) -> float:
        """The largest difference between two sketches."""
        pairs = zip(self.numbers, other.numbers)
        return max((abs(float(a) - float(b)) for a, b in pairs), default=0.0)

    def relative_distance(self, other: Digest) -> float:
        return self.distance(other) / (max(self.scale, other.scale) or 1)

    def close(self, other: Digest, rtol: float, atol: float = 0.0) -> bool:
        if self == other:
            return True
        mine, theirs = ((d.form, d.checksum, len(d.numbers)) for d in (self, other))
        if mine != theirs or not (rtol or atol):
            return False
        if any(not abs(float(a) - float(b)) <= _LOG_ATOL for a, b in zip(self.logs, other.logs)):
            return False
        if self.form == "sketch":
            return self.distance(other) <= atol + rtol * max(self.scale, other.scale)
        return all(
            a == b or math.isclose(float(a), float(b), rel_tol=rtol, abs_tol=atol)
            for a, b in zip(self.numbers, other.numbers)
        )


DRAWN = Digest("drawn")


def same_constant(a: Digest, b: Digest, dtype: str) -> bool:
    """Return whether two digests count as equal. Drawn state also matches a filled tensor."""
    if DRAWN in (a, b):
        return a == b or a.is_filled or b.is_filled
    return a.close(b, tolerance(SKETCH_RTOL if a.form == "sketch" else CONSTANT_RTOL, dtype))


def tolerance(table: dict[str, float], dtype: str) -> float:
    """Return a dtype's tolerance. Integers, booleans and 8-bit floats are compared exactly."""
    return table.get(_REAL.get(dtype, dtype), 0.0)
