"""Pairs the recordings of two `vary=` snapshots, so that each pair is at one set of sizes."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from ..graph.conditions import Condition, Sizes, Varied, When
from ..graph.snapshot import Recording, Snapshot
from ..text.general_code import GeneralCode
from ..text.older.format2_conditions import axes_unknown_to, conditions_unknown_to
from .differences import Result


class _Side:
    def __init__(self, snapshot: Snapshot, other: Snapshot) -> None:
        self.snapshot, varied = snapshot, snapshot.varied or Varied()
        self.sizes = varied.sizes
        self.axes = self.sizes.keys() - axes_unknown_to(other, snapshot)
        every: dict[Condition, Result] = {**snapshot.by_condition, **varied.graphless}
        unknown = conditions_unknown_to(other, snapshot)
        self.conditions = {c: found for c, found in every.items() if c not in unknown}
        self._by_sizes = {
            frozenset(c.resolved(self.sizes).items()): found
            for c, found in every.items()
            if c.only_sizes
        }
        self._by_sizes[frozenset(self.sizes.items())] = snapshot.main

    @cached_property
    def _general(self) -> GeneralCode:
        return GeneralCode(self.snapshot)

    def _own(self, sizes: Sizes) -> dict[str, int]:
        return {name: sizes.get(name, size) for name, size in self.sizes.items()}

    def recorded_at(self, sizes: Sizes) -> Result:
        return self._by_sizes.get(frozenset(self._own(sizes).items()))

    def at(self, sizes: Sizes) -> Result:
        """Return the plain call at these sizes: as it was recorded, or else by the formulas."""
        return self.recorded_at(sizes) or self._general.at(self._own(sizes))

    def moved(self, condition: Condition, sizes: Sizes) -> Result:
        """Return one of its conditions at these sizes, or None if no formulas lead there."""
        found, before = self.conditions[condition], condition.resolved(self.sizes)
        if before == self._own(sizes) or not isinstance(found, Recording):
            return found
        formulas = self._general.formulas
        return formulas.resized(found, before, self._own(sizes)) if formulas else None


class ConditionPairs:
    """What two snapshots have under each condition.

    Their first sizes differ if an axis has formulas on only one side, or stays at the test's size
    and the test changed. One side is then brought to the other's sizes by its formulas.
    """

    def __init__(self, old: Snapshot, new: Snapshot) -> None:
        self._old, self._new = before, after = _Side(old, new), _Side(new, old)
        self._resized = any(after.sizes.get(name, n) != n for name, n in before.sizes.items())
        self.first = old.main, new.main
        #: Whether the model now refuses other sizes on an axis.
        self.lost_an_axis = not before.axes <= after.axes
        #: Whether both have the same axes, and every pair is at one set of sizes.
        self.aligned = before.axes == after.axes
        if self._resized:
            self._align_first()
        self.others: dict[Condition, tuple[Result, Result]] = {}
        for condition in after.conditions | before.conditions | self._first_of_old():
            if pair := self._pair(condition):
                self.others[condition] = _under(condition, pair[0]), _under(condition, pair[1])

    def _align_first(self) -> None:
        old, new = self.first
        if isinstance(moved := self._old.at(self._new.sizes), Recording):
            self.first = replace(old, forward=moved.forward, joint=moved.joint), new
        elif isinstance(moved := self._new.at(self._old.sizes), Recording):
            self.first = old, replace(new, forward=moved.forward, joint=moved.joint)
        else:
            self.aligned = False

    def _first_of_old(self) -> dict[Condition, Result]:
        """Return the old first sizes as a condition, if the new side was recorded there too."""
        if self._resized and self._new.recorded_at(self._old.sizes):
            return {Condition(When.AT, tuple(self._old.sizes.items())): None}
        return {}

    def _pair(self, condition: Condition) -> tuple[Result, Result] | None:
        """Return None if the condition is not to be compared."""
        old, new = self._old, self._new
        in_old, in_new = condition in old.conditions, condition in new.conditions
        if in_old and in_new:
            return self._at_one_size(condition)
        if condition.when is When.OTHER_BRANCH:
            # The side without it has no such branch, so its first recording holds for either way.
            was, now = old.conditions.get(condition), new.conditions.get(condition)
            return None if self._resized else (was or self.first[0], now or self.first[1])
        if condition.when is When.OWN and in_old and _has_own(new):
            return None  # The test has other sizes now.
        holder, other = (new, old) if in_new else (old, new)
        sizes = condition.resolved(holder.sizes)
        own = holder.conditions.get(condition) or holder.at(sizes)
        theirs = self._stand_in(other, condition, sizes)
        if theirs is None and self._resized and self._only_sampled(condition, in_new):
            return None
        return (theirs, own) if in_new else (own, theirs)

    def _at_one_size(self, condition: Condition) -> tuple[Result, Result]:
        was, now = self._old.conditions[condition], self._new.conditions[condition]
        if moved := self._old.moved(condition, condition.resolved(self._new.sizes)):
            return moved, now
        if moved := self._new.moved(condition, condition.resolved(self._old.sizes)):
            return was, moved
        self.aligned = False
        return was, now

    def _stand_in(self, side: _Side, condition: Condition, sizes: Sizes) -> Result:
        """Return what a side does under a condition that it does not list."""
        if not condition.only_sizes:
            return None
        at_one = any(size == 1 for _, size in condition.sizes)
        if condition.optional or (self._resized and not at_one):
            return side.at(sizes)
        return side.recorded_at(sizes)

    def _only_sampled(self, condition: Condition, in_new: bool) -> bool:
        """Whether it is a size that one side was merely tried at, and that the other need not have.

        The old samples are needed: an axis may have lost its formulas by what it now does there.
        """
        needed = self.aligned and condition.when is When.SAMPLED and not in_new
        return condition.when in (When.SAMPLED, When.AT, When.OWN) and not needed


def _has_own(side: _Side) -> bool:
    return any(condition.when is When.OWN for condition in side.conditions)


def _under(condition: Condition, found: Result) -> Result:
    return found.under(condition) if isinstance(found, Recording) else found
