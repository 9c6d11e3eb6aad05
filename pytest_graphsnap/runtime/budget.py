"""How much evaluation may do. It is counted in work, not seconds, so every machine agrees."""

from __future__ import annotations

import time

from ..verify.answer import Reason, Refused

#: Work is the elements that are read and written, plus a sixteenth of the FLOPs, plus this much
#: for each operation. One core does about 3e8 of it in a second.
OVERHEAD = 5_000
FOR_A_COMPARISON = 6 * 10**9
FOR_A_REGION = 3 * 10**9
#: The elements that one run of one side may hold. In float64 with gradients that is about 200 MB.
ELEMENTS = 12 * 2**20
#: Only a file that was made to be slow gets here.
SECONDS = 120


class Budget:
    """The work that is left for one comparison, and for the region that is being evaluated."""

    def __init__(self) -> None:
        self.left = FOR_A_COMPARISON
        self._for_this = FOR_A_REGION
        self._deadline = time.process_time() + SECONDS

    @property
    def exhausted(self) -> bool:
        return self.left < 0 or time.process_time() > self._deadline

    def next_region(self) -> None:
        self._for_this = FOR_A_REGION

    def allows_repeating(self, times: int) -> bool:
        """Return whether the region's work so far could be done so many times."""
        return (FOR_A_REGION - self._for_this) * times <= FOR_A_REGION

    def spend(self, work: int) -> None:
        """Call before the work is done."""
        if work > self._for_this:
            raise Refused(Reason.TOO_LARGE)
        self._for_this -= work
        self.left -= work
        if self.exhausted:
            raise Refused(Reason.OUT_OF_BUDGET)
