"""Finds the first value of two runs that differs by more than rounding explains.

Runs are compared by value, and not line by line. A value is *explained* if the other run has an
equal one in about the same step, however it was computed. Only values with a `Role` must be. If one
is not, its *origins* are the unexplained ancestors whose own operands are all explained. Rounding
is the cause only if it can explain every origin: as a rule, the same operation on nearly the same
operands.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from ...graph.run_trace import (
    BACKWARD,
    FOLLOWED_STEPS,
    OUTSIDE,
    UPDATE,
    Fingerprint,
    Role,
    RunTrace,
    Traced,
)
from ...graph.traversal import reachable
from ...verify.drift import EXACT, JUMP, Drift, gap
from .source_edits import SourceEdits

#: A gradient that is truly 0 holds only rounding, so none counts as smaller than this share of
#: a typical one.
_LEAST_GRADIENT = 0.1
_THRESHOLDS = ("clamp", "hardtanh", "threshold")
_EXTREMES = ("minimum", "maximum")
_PICKS = ("argmax", "argmin", "max", "min", "topk")
#: The key of all the changed lines, among which code may have moved.
_EDITED = "edited"


@dataclass(frozen=True)
class Trail:
    """How a difference travels in one run."""

    origins: Sequence[Traced] = ()
    #: The values from the origins to the one that matters, in order.
    values: Sequence[Traced] = ()


@dataclass(frozen=True)
class Parting:
    """A value that differs in the two runs, with its way there in each."""

    step: int
    old: Trail
    new: Trail
    #: How far apart the value that matters is, as a share of its size.
    gap: float
    #: Whether it is a number of the code that differs, while the values hardly do.
    is_a_number: bool = False
    #: Whether it is a choice between two values that were equal.
    is_a_tie: bool = False


class RunValues:
    """One run's values, by step."""

    def __init__(self, run: RunTrace, is_new: bool) -> None:
        self.run, self.is_new = run, is_new
        self.steps: dict[int, list[Traced]] = defaultdict(list)
        self._sized: dict[tuple[int, int], list[Traced]] = defaultdict(list)
        for _, value in sorted(run.values.items()):
            self.steps[value.step].append(value)
            self._sized[value.step, value.fingerprint.size].append(value)
        self.exact = {(value.step, value.fingerprint) for value in run.values.values()}

    def like(self, value: Traced) -> Iterator[Traced]:
        """Yield the values of that size in that step and, since code may move, its neighbours."""
        for step in (value.step, value.step - 1, value.step + 1):
            yield from self._sized.get((step, value.fingerprint.size), ())

    def operands(self, value: Traced) -> list[Traced]:
        return [self.run.values[index] for index in value.operands if index in self.run.values]

    def having(self, step: int, *roles: Role) -> list[Traced]:
        return [value for value in self.steps.get(step, ()) if value.role in roles]

    def coarsest_epsilon(self) -> float:
        return max((value.epsilon for value in self.run.values.values()), default=0.0)


class ValueComparison:
    def __init__(self, old: RunTrace, new: RunTrace, edits: SourceEdits) -> None:
        self.old, self.new, self._edits = RunValues(old, False), RunValues(new, True), edits
        self._drift = Drift(min(self.old.coarsest_epsilon(), self.new.coarsest_epsilon()))
        self._followed = min(old.followed, new.followed, FOLLOWED_STEPS)
        #: Whether rounding has changed a whole number, such as an action, and so what follows.
        self._flipped = False
        #: The step from which rounding has moved the runs too far apart to compare, if any.
        self.horizon: int | None = None

    def first_parting(self) -> Parting | None:
        for step in sorted(self.old.steps.keys() & self.new.steps.keys()):
            checks = (self._outputs, self._gradients, self._results, self._weights, self._numbers)
            found = [parting for check in checks if (parting := next(check(step), None))]
            found = found or [*self._choices(step), *self._ties(step)]
            if found:
                return min(found, key=_earliness)
            if self._drift.is_too_large:
                self.horizon = step
                break
        return None

    def are_apart(self, a: Fingerprint, b: Fingerprint) -> bool:
        """Return whether rounding cannot explain the gap of two values of unknown ancestry."""
        if self.horizon is not None or self._flipped:
            return False
        return gap(a, b) > (JUMP if self._drift.largest else self._drift.tolerance)

    # What is compared in each step.

    def _outputs(self, step: int) -> Iterator[Parting]:
        """Yield the models' outputs that differ at one place. Note the others' gaps as drift."""
        olds, news = (side.having(step, Role.OUTPUT) for side in (self.old, self.new))
        for value in news:
            others = (each for each in self.old.like(value) if each.role is Role.OUTPUT)
            if (apart := self._gap_to(value, others)) <= self._drift.tolerance:
                self._note_drift(apart)
        for parting in self._by_place(olds, news):
            if self._is_real(parting):
                yield parting
            else:
                self._note_drift(parting.gap)

    def _results(self, step: int) -> Iterator[Parting]:
        """Yield the results that differ at one place, and state that an edit no longer updates.

        Any other result that only one run has is logging.
        """
        olds, news = (side.having(step, Role.RESULT, Role.STATE) for side in (self.old, self.new))
        for parting in filter(self._is_real, self._by_place(olds, news)):
            if not self._logs_a_reordered_weight(parting):
                yield parting
        if step < min(self._followed, self.new.run.steps):  # Both runs traced all of this step.
            # Only floats that are not all zero, such as a moving average.
            state = (v for v in olds if v.role is Role.STATE and v.epsilon and v.fingerprint.norm)
            edited = (value for value in state if self._edits.on(value.stack, False))
            gone = (value for value in edited if not self._is_explained(value, self.new))
            yield from filter(self._is_real, (self._parting(value, None) for value in gone))

    def _logs_a_reordered_weight(self, parting: Parting) -> bool:
        """Return whether a logged value differs only because `parameters()` has another order.

        `next(model.parameters()).norm()` does.
        """
        was, now = ([v.name for v in s.having(0, Role.WEIGHT)] for s in (self.old, self.new))
        trails = (parting.old, False), (parting.new, True)
        is_reordered = was != now and sorted(was) == sorted(now)
        return is_reordered and all(
            all(each.carried for each in trail.origins)
            and not any(self._edits.on(each.stack, is_new) for each in trail.values)
            and trail.values[-1].role is Role.RESULT
            for trail, is_new in trails
        )

    def _choices(self, step: int) -> Iterator[Parting]:
        """Find changed lines that pick other indices, as `argmin` for `argmax` does.

        The accuracy that the program computes from them may be equal by chance.
        """
        picks = [
            [
                value
                for value in side.steps[step]
                if value.op in _PICKS and not (value.epsilon or value.in_model)
                if self._edits.on(value.stack[:1], side.is_new)
                if not self._is_explained(value, other)
            ]
            for side, other in ((self.old, self.new), (self.new, self.old))
        ]
        yield from filter(self._is_real, map(self._parting, *picks))

    def _ties(self, step: int) -> Iterator[Parting]:
        """Find a changed line that adds or drops a minimum or a maximum of two equal values.

        It changes nothing yet, but would once they differ, as when PPO's clipping sets in.
        """
        for side, other in (self.new, self.old), (self.old, self.new):
            theirs = {value.op for value in other.steps[step]}
            for value in side.steps[step] if step < self._followed else ():
                is_own = value.op in _EXTREMES and value.op not in theirs
                is_edited = is_own and self._edits.on(value.stack[:1], side.is_new)
                if is_edited and all(self._agree(value, each) for each in side.operands(value)):
                    trails = Trail([value], [value]), Trail()
                    old, new = trails[::-1] if side.is_new else trails
                    yield Parting(step, old, new, 0.0, is_a_tie=True)

    def _gradients(self, step: int) -> Iterator[Parting]:
        """Yield gradients with no close match in the other run. Note the largest gap as drift.

        One that rounding could explain still counts if its gap is a sudden jump in an early step.
        """
        olds, news = (side.having(step, Role.GRADIENT) for side in (self.old, self.new))
        if not all(side.having(step, Role.WEIGHT) for side in (self.old, self.new)):
            return  # One of the runs did not log this step.
        squares = sum(each.fingerprint.norm**2 for each in olds)
        typical = math.sqrt(squares / (sum(each.fingerprint.size for each in olds) or 1))
        gaps = []
        for values, other in (news, self.old), (olds, self.new):
            for value in values:
                least = _LEAST_GRADIENT * typical * math.sqrt(value.fingerprint.size)
                rivals = (each for each in other.like(value) if each.role is Role.GRADIENT)
                gaps.append(apart := self._gap_to(value, rivals, least))
                if apart <= self._drift.tolerance:
                    continue
                old, new = (_named(value.name, each) for each in (olds, news))
                parting = self._parting(*((old, value) if values is news else (value, new)))
                jumped = apart > JUMP and step < FOLLOWED_STEPS and not self._flipped
                # It is sudden only if all gaps so far were far smaller.
                if self._is_real(parting) or (jumped and self._drift.largest < JUMP**2):
                    yield parting
        self._note_drift(max(gaps, default=0.0))

    def _weights(self, step: int) -> Iterator[Parting]:
        """Yield weights with no close match in the old run, as long as nothing has drifted.

        After that they do not count, since Adam turns a gradient's rounding into a whole step.
        """
        olds, news = (side.having(step, Role.WEIGHT) for side in (self.old, self.new))
        gaps = [self._gap_to(value, self.old.like(value)) for value in news] if olds else []
        for value, apart in zip(news, gaps):
            if apart > self._drift.tolerance and not self._drift.has_begun:
                yield self._parting(_named(value.name, olds), value)
        self._drift.has_begun |= max(gaps, default=0.0) > EXACT

    def _numbers(self, step: int) -> Iterator[Parting]:
        """Yield calls outside the model whose Python scalars differ, where no value shows it yet.

        Either their results agree, as for a clamp that is never reached, or they update a tensor
        of an earlier step, as an average's decay of 0.999 or 0.9999 does.
        """
        olds = self._own_numbers(step, self.old, self.new)
        news = self._own_numbers(step, self.new, self.old)
        for new in news:
            for old in (each for each in olds if self._reads_the_same(each, new)):
                if new.carried or self._agree(old, new):
                    yield Parting(
                        step, Trail([old], [old]), Trail([new], [new]), 0.0, is_a_number=True
                    )
        for old in (each for each in olds if self._is_an_idle_threshold(each, self.old)):
            yield Parting(step, Trail([old], [old]), Trail(), 0.0, is_a_number=True)
        for new in (each for each in news if self._is_an_idle_threshold(each, self.new)):
            yield Parting(step, Trail(), Trail([new], [new]), 0.0, is_a_number=True)

    def _is_an_idle_threshold(self, value: Traced, side: RunValues) -> bool:
        edited = value.op.startswith(_THRESHOLDS) and self._edits.on(value.stack, side.is_new)
        return bool(edited) and any(self._agree(value, each) for each in side.operands(value))

    def _own_numbers(self, step: int, side: RunValues, other: RunValues) -> list[Traced]:
        """Return the calls outside models whose scalars no such call of the other run has."""
        theirs = defaultdict(set)
        for value in (v for at in (step - 1, step, step + 1) for v in other.steps.get(at, ())):
            theirs[value.op.rstrip("_")].add(value.numbers)
        if step >= self._followed and not any(v.numbers for v in other.steps.get(step, ())):
            return []  # The other run did not trace this step.
        return [
            value
            for value in side.steps[step]
            if value.numbers and not value.in_model
            if value.numbers not in (known := theirs[value.op.rstrip("_")])
            if not any(self._same_numbers(value.numbers, each) for each in known)
        ]

    # Pairing.

    def _by_place(self, olds: list[Traced], news: list[Traced]) -> Iterator[Parting]:
        """Group values by *place*: their call stack, with all edited lines as one place.

        In each, pair the old and the new values that have no equal. Among the edited lines, an old
        value's equal may be any new value, and a new one's must be among `olds`.
        """
        places: dict[Hashable, tuple[list[Traced], list[Traced]]] = defaultdict(lambda: ([], []))
        for values, side in (olds, self.old), (news, self.new):
            for value in values:
                places[self._place(value, side)][side.is_new].append(value)
        lost: Iterable[Traced]
        for place, (was, now) in places.items():
            if place == _EDITED:  # What was logged before may now be only a step on the way.
                lost = (each for each in was if not self._is_explained(each, self.new))
                gained = self._unmatched(now, olds)
            else:
                lost = (each for each in was if not self._is_in_both(each, self.old, self.new))
                gained = (each for each in now if not self._is_in_both(each, self.new, self.old))
            if was and now:
                yield from (self._parting(old, new) for old, new in zip(lost, gained))

    def _is_in_both(self, value: Traced, side: RunValues, other: RunValues) -> bool:
        """Return whether the other run has an equal value at the same place, used or not."""
        place = self._place(value, side)
        in_step = (each for each in other.like(value) if each.step == value.step)
        return any(self._agree(value, v) and self._place(v, other) == place for v in in_step)

    def _place(self, value: Traced, side: RunValues) -> Hashable:
        if self._edits.on(value.stack, side.is_new):
            return _EDITED
        return tuple(self._edits.renumbered(line, side.is_new) for line in value.stack)

    def _unmatched(self, values: list[Traced], rivals: list[Traced]) -> Iterator[Traced]:
        exact = {each.fingerprint for each in rivals}
        for value in (each for each in values if each.fingerprint not in exact):
            if not any(self._agree(value, each) for each in rivals):
                yield value

    def _agree(self, a: Traced, b: Traced) -> bool:
        tolerance = self._drift.tolerance if a.epsilon or b.epsilon else EXACT
        return gap(a.fingerprint, b.fingerprint) <= tolerance

    def _gap_to(self, value: Traced, rivals: Iterable[Traced], least_norm: float = 0.0) -> float:
        gaps = (gap(value.fingerprint, each.fingerprint, least_norm) for each in rivals)
        return min(gaps, default=math.inf)

    def _is_explained(self, value: Traced, other: RunValues) -> bool:
        exact = (value.step, value.fingerprint) in other.exact
        return exact or any(self._agree(value, each) for each in other.like(value))

    def _same_numbers(self, a: Sequence[float], b: Sequence[float]) -> bool:
        """Return whether scalars are equal. One that was computed, and not typed, may drift."""
        close = self._drift.tolerance if self._drift.has_begun else 1e-7
        return len(a) == len(b) and all(
            math.isclose(x, y, rel_tol=1e-7 if _is_typed(x) and _is_typed(y) else close)
            or (math.isnan(x) and math.isnan(y))
            for x, y in zip(a, b)
        )

    def _reads_the_same(self, old: Traced, new: Traced) -> bool:
        """Return whether two values come from one operation on operands that agree."""
        if (old.op, old.options) != (new.op, new.options):
            return False
        was, now = self.old.operands(old), self.new.operands(new)
        return len(was) == len(now) and all(map(self._agree, was, now))

    # Origins.

    def _parting(self, old: Traced | None, new: Traced | None) -> Parting:
        apart = gap(old.fingerprint, new.fingerprint) if old and new else math.inf
        step = next(each.step for each in (new, old) if each)
        trails = self._trail_to(old, self.old, self.new), self._trail_to(new, self.new, self.old)
        return Parting(step, *trails, apart)

    def _trail_to(self, end: Traced | None, side: RunValues, other: RunValues) -> Trail:
        """Return the unexplained values that `end` is computed from, and their origins."""

        @cache
        def differing(index: int) -> list[int]:
            operands = side.operands(side.run.values[index])
            return [each.index for each in operands if not self._is_explained(each, other)]

        found = sorted(reachable([end.index] if end else [], differing))
        values = [side.run.values[index] for index in found]
        return Trail([each for each in values if not differing(each.index)], values)

    def _is_real(self, parting: Parting) -> bool:
        """Return whether some origin is not rounding.

        If all are, and one is an integer, note that a discrete choice has flipped.
        """
        trails = (parting.old, self.old, self.new), (parting.new, self.new, self.old)
        origins = [(each, side, other) for trail, side, other in trails for each in trail.origins]
        if not all(self._is_rounding(*each) for each in origins):
            return True
        self._flipped |= any(not each.epsilon for each, _, _ in origins)
        return False

    def _is_rounding(self, origin: Traced, side: RunValues, other: RunValues) -> bool:
        """Return whether a difference that begins here can be rounding which has been amplified."""
        operands = side.operands(origin)
        inexact = any(self._gap_to(each, other.like(each)) > EXACT for each in operands)
        if origin.op in (BACKWARD, UPDATE):  # Their operations are not followed one by one.
            return inexact or self._drift.has_begun
        # A tensor from outside torch may have been made of tensors, through NumPy. So it can hold
        # rounding, but only once the runs have begun to drift.
        if origin.op in (OUTSIDE, "lift_fresh"):
            is_late = self._flipped or origin.step >= FOLLOWED_STEPS
            is_near = self._gap_to(origin, other.like(origin)) <= JUMP
            return self._drift.has_begun and (is_late or is_near)
        # Any other needs the same operation in the other run, on nearly the same operands.
        # If those were exactly equal, only a scalar that has drifted could be the cause.
        if not inexact and not (self._drift.has_begun and origin.numbers):
            return False
        for rival in other.steps.get(origin.step, ()):
            pair = (rival, origin) if side.is_new else (origin, rival)
            if self._reads_the_same(*pair) and self._same_numbers(origin.numbers, rival.numbers):
                return True
        return False

    def _note_drift(self, apart: float) -> None:
        if apart > EXACT:
            self._drift.has_begun, self._drift.largest = True, max(self._drift.largest, apart)


def _named(name: str, values: Iterable[Traced]) -> Traced | None:
    return next((each for each in values if each.name == name), None)


def _is_typed(number: float) -> bool:
    """Return whether a number is short enough to have been written out in the source."""
    return float(f"{number:.6g}") == number


def _earliness(parting: Parting) -> tuple[bool, float]:
    ends = parting.new.values[-1:] or parting.old.values[-1:]
    return parting.is_a_number, ends[0].index
