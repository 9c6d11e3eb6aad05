"""How much evaluation may do. It is counted in work, not seconds, so every machine agrees."""

from __future__ import annotations

import time

from ..verify.answer import Reason, Unknown

#: Work is the elements that are read and written, plus a sixteenth of the FLOPs, plus this much
#: for each operation. One core does about 3e8 of it in a second.
OVERHEAD = 5_000
FOR_A_COMPARISON = 4 * 10**9
FOR_A_QUESTION = 2 * 10**9
#: The elements that one run of one side may hold. In float64 with gradients that is about 200 MB.
ELEMENTS = 12 * 2**20
#: Only a file that was made to be slow gets here.
SECONDS = 120


class Refused(Exception):
    def __init__(self, reason: Reason, subject: str = "") -> None:
        self.answer = Unknown(reason, subject)


class Budget:
    def __init__(self) -> None:
        self._left = FOR_A_COMPARISON
        self._for_this = FOR_A_QUESTION
        self._deadline = time.process_time() + SECONDS

    @property
    def exhausted(self) -> bool:
        return self._left < 0 or time.process_time() > self._deadline

    def covers(self, work: int) -> bool:
        return work <= self._left

    def next_question(self) -> None:
        self._for_this = FOR_A_QUESTION

    def foresee(self, times: float) -> None:
        """Refuse now if so many times the question's work so far would be too much."""
        if (FOR_A_QUESTION - self._for_this) * times > FOR_A_QUESTION:
            raise Refused(Reason.TOO_LARGE)

    def spend(self, work: int) -> None:
        """Call before the work is done."""
        if work > self._for_this:
            raise Refused(Reason.TOO_LARGE)
        self._for_this -= work
        self._left -= work
        if self.exhausted:
            raise Refused(Reason.OUT_OF_BUDGET)
