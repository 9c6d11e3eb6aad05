"""All that was judged between two snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..graph.conditions import Condition
from ..graph.snapshot import Snapshot
from ..verify.answer import Answer, Different, Reason, Same, Unknown
from .compare import Comparison
from .judge import Judged, Status


@dataclass(frozen=True, repr=False)
class Verdict:
    """It sums up what `judge` decided of each difference, and decides nothing itself."""

    old: Snapshot
    new: Snapshot
    #: Of the first recordings.
    first: Comparison
    #: With `vary=`: of each other condition under which the recordings are not identical.
    others: Mapping[Condition, Comparison] = field(default_factory=dict)
    #: The differences in which conditions there are.
    of_conditions: tuple[Judged, ...] = ()

    @property
    def comparisons(self) -> dict[Condition | None, Comparison]:
        """All of them, with the first under None."""
        found: dict[Condition | None, Comparison] = {None: self.first}
        found.update(self.others.items())
        return found

    @property
    def failed(self) -> bool:
        in_graphs = any(comparison.failed for comparison in self.comparisons.values())
        return in_graphs or any(one.failed for one in self.of_conditions)

    @property
    def ignored(self) -> int:
        """The number of differences in ignored modules, under the condition that has the most."""
        each = self.comparisons.values()
        return max(sum(one.status is Status.IGNORED for one in c.judged) for c in each)

    def outputs(self) -> tuple[Answer, Condition | None]:
        """Return the worst that happens to the outputs, and the condition under which it does."""

        def rank(one: Comparison) -> tuple[int, bool]:
            return (Different, Unknown, Same).index(type(one.outputs)), not one.failed

        condition, worst = min(self.comparisons.items(), key=lambda pair: rank(pair[1]))
        answer = worst.outputs
        if self.of_conditions and isinstance(answer, Same):
            return Unknown(Reason.OTHER_CONDITIONS), None
        return answer, condition
