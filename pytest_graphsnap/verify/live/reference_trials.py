"""The trials in which live code is compared with a reference, as a port and a sharding are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torch import Generator, Tensor

from ...errors import CaptureError
from .closeness import Closeness, comparable
from .disagreement import Compared, Key, Values
from .random_values import has_structure, redrawn
from .subject import Subject
from .widening import wide_dtype

__tracebackhide__ = True
#: What scales the weights and the inputs. Small ones show an epsilon, and large ones a clamp.
_GAINS = {Values.SMALL: (0.05, 0.01), Values.LARGE: (3.0, 8.0)}


def weight_gain(values: Values) -> float:
    return _GAINS[values][0] if values in _GAINS else 1.0


class ReferenceTrials:
    """Says which trials to run, on which inputs and how closely, and notes what they compared.

    `tolerance` has the keys "rtol" and "atol", or is None if the other side has to be exact.
    """

    def __init__(self, reference: Subject, tolerance: Mapping[str, float] | None) -> None:
        self._reference, self._tolerance = reference, tolerance
        self.lossy = tolerance is not None
        #: Why the first trial could not run in float64. Setting it has that trial repeated.
        self.not_wide = ""
        self._seen: set[Compared] = set()

    @property
    def wide(self) -> bool:
        """Whether the next trial runs in float64."""
        return not (self.lossy or self.not_wide)

    def __iter__(self) -> Iterator[Values]:
        yield Values.RANDOM
        if self.not_wide:
            yield Values.RANDOM
        if not self.lossy:
            yield from _GAINS

    def inputs(
        self, values: Values, base: Sequence[Tensor], wide: bool, generator: Generator, learn: bool
    ) -> list[Tensor]:
        """Return a trial's inputs, like `base`. With `learn`, floats but masks get gradients."""
        found = []
        for at, (given, tensor) in enumerate(zip(self._reference.inputs.tensors, base)):
            learns = given.tensor.requires_grad
            tensor = tensor.detach().to(wide_dtype(tensor.dtype) if wide else tensor.dtype)
            rows, floats = self._reference.rows.get(at, 0), tensor.is_floating_point()
            learns |= learn and floats and not has_structure(given, tensor)
            if values in _GAINS and (rows or floats) and not has_structure(given, tensor):
                tensor = redrawn(tensor, generator, rows, _GAINS[values][1])
            found.append(tensor.requires_grad_(learns))
        return found

    def closeness(self, wide: bool, rounded: bool) -> Closeness:
        """Return the tolerance for a run: in float64 if `wide`, but for some steps if `rounded`."""
        if (limits := self._tolerance) is not None and not wide:
            return Closeness(limits.get("rtol", 0.0), True, limits.get("atol", 0.0))
        return Closeness.of(self._reference.dtypes, wide, rounded)

    def note_pass(self, expected: Mapping[Key, Tensor]) -> bool:
        """Note the reference's tensors in a trial that passed. Return whether any has a number."""
        seen = {what for (what, _), t in expected.items() if comparable(t).isfinite().any()}
        self._seen |= seen
        return bool(seen)

    def require_results(self, remedy: str) -> None:
        if not self._seen:
            raise CaptureError(
                f"nothing was compared: {self._reference.label} returns no finite number, and "
                f"leaves no gradient or weight. {remedy}"
            )

    def require_gradients(self, learners: str) -> None:
        """Raise if no gradient was compared. `learners` names what could have had one."""
        if Compared.GRADIENT not in self._seen:
            label = self._reference.label
            raise CaptureError(
                f"`backward=True` found no gradient to compare: no result of {label} depends on "
                f"{learners}. Drop it, or unfreeze {label}."
            )
