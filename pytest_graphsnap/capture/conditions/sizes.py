"""Chooses the sizes to record a call at: samples for formulas, 1, and both sides of thresholds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.conditions import Condition, Sizes, Unrecorded, Varied, When
from ...graph.plan import Plan
from ...graph.snapshot import Snapshot
from ...graph.syntax import template
from ...text.general_code import GeneralCode
from . import settings
from .axes import Axes, Group, far_from, find_axes
from .inputs import Axis, Inputs
from .thresholds import Shape, SizeWatcher, len_as_a_size
from .trials import Outcome, Setting, Taken, Trials
from .turns import Turns

__tracebackhide__ = True
#: A longer input than this is recorded without weights.
_LONGEST_REAL = 600
_MOST_THRESHOLDS = 8
#: How many thresholds are found one behind the other.
_DEEPEST = 3
_WITHOUT_WEIGHTS = Unrecorded("it does not run without weights, and is too large to run with them")


class OtherSizes:
    def __init__(
        self, inputs: Inputs, trials: Trials, modules: Sequence[nn.Module], own: Taken
    ) -> None:
        self._inputs, self._trials, self._modules, self._own = inputs, trials, modules, own
        self._axes, self._shapes, self._thresholds = Axes(), list[Shape](), list[Condition]()
        self.first = own
        #: Those of the first recording.
        self.sizes: dict[str, int] = {}
        self.outcomes: dict[Condition, Outcome] = {}
        self.unvaried: list[str] = []

    def first_inputs(self) -> list[torch.Tensor]:
        return self._inputs.resized(self._axes.spread(self.sizes))

    def vary(self, plan: Plan, other_mode: When | None) -> None:
        axes = self._axes = find_axes(self._inputs, self._trials.accepts)
        free = self._find_formulas([group for group in axes.groups if group.ladder])
        pinned = [group for group in axes.groups if group not in free]
        self.sizes = {g.name: g.ladder[0] if g in free else g.own for g in axes.groups}
        ones = [(name, 1) for name, size in self.sizes.items() if size > 1]
        ones = [one for one in ones if isinstance(self._add(Condition(When.AT, (one,))), Taken)]
        points = [ones] if ones else []
        if pinned:
            steps = (1, 3, 2, 1)[: len(pinned)][::-1]
            points.append([(g.name, g.own + step) for g, step in zip(pinned, steps)])
            points.append([(g.name, far_from(g.own)) for g in pinned])
        others = [Condition(When.AT, tuple(point)) for point in points]
        others += [Condition(When.EXACTLY, (size,)) for size in plan.also if size[0] in self.sizes]
        if plan.thresholds and axes.groups:
            self._thresholds = self._find_thresholds(other_mode)
        for condition in (*others, *self._thresholds):
            self._add(condition)
        if free:
            sizes = tuple((group.name, group.own) for group in free)
            self.outcomes[Condition(When.OWN, sizes)] = self._own
        self._say(axes.refused, "the model takes no other size")
        self._say(axes.untried, "there are too many axes to try")
        for group in pinned:
            self.unvaried.append(
                f"{group.name}: no formula gives the graph at every size, so it is pinned at the "
                f"test's {group.own:,} and a few others"
            )

    def in_other_mode(self, mode: When, at_first: Outcome) -> Mapping[Condition, Outcome]:
        """Record each threshold in this mode, and keep those where the mode does something else."""
        found: dict[Condition, Outcome] = {}
        for condition in self._thresholds:
            if isinstance(plain := self.outcomes[condition], Taken) and isinstance(at_first, Taken):
                both = self._at(condition.resolved(self.sizes), mode)
                usual = _changes(self.first, at_first)
                if not isinstance(both, Taken) or _changes(plain, both) != usual:
                    found[replace(condition, mode=mode)] = both
        return found

    def _add(self, condition: Condition) -> Outcome:
        if condition not in self.outcomes:
            self.outcomes[condition] = self._at(condition.resolved(self.sizes))
        return self.outcomes[condition]

    def _say(self, axes: Sequence[Axis], reason: str) -> None:
        names = [f"{self._inputs.tensors[at].name}.shape[{dim}]" for at, dim in axes]
        if names:
            more = f" and {len(names) - 4:,} more" * (len(names) > 4)
            self.unvaried.append(f"{', '.join(names[:4])}{more}: {reason}")

    def _find_formulas(self, groups: list[Group]) -> list[Group]:
        """Return the most groups that formulas hold for, and keep the runs that show it."""
        subsets = dict.fromkeys(map(tuple, (groups, groups[:1], groups[1:])))
        for free in filter(None, subsets):
            points = [
                {g.name: n for g, n in zip(free, ns)} for ns in zip(*(g.ladder for g in free))
            ]
            if not isinstance(first := self._at(points[0]), Taken):
                continue
            samples = {Condition(When.SAMPLED, tuple(p.items())): self._at(p) for p in points[1:]}
            taken = {c: o.under(c) for c, o in samples.items() if isinstance(o, Taken)}
            general = GeneralCode(
                Snapshot((first.snapshot.main, *taken.values()), varied=Varied(points[0]))
            )
            if general.formulas or general.code:
                self.first = first
                self.outcomes |= samples
                self._shapes = general.formulas.shapes if general.formulas else []
                return list(free)
        return []

    def _find_thresholds(self, other_mode: When | None) -> list[Condition]:
        found, beyond = set[Condition](), set[Condition]()
        for mode in dict.fromkeys((None, other_mode)):
            turns, returned = self._watched(self.sizes, mode)
            if not (returned or mode):
                self.unvaried.append("thresholds: the call raises when its sizes are watched")
            new = turns.thresholds - found
            found |= new | turns.chunks
            for _ in range(_DEEPEST - 1):
                passed = _in_order(new)[:_MOST_THRESHOLDS]
                new = {later for one in passed for later in self._behind(one, mode)} - found
                found |= new
            beyond |= {one for one in new if self._behind(one, mode) - found}
        ordered = _in_order(found)
        if skipped := len(ordered[_MOST_THRESHOLDS:]):
            self.unvaried.append(f"thresholds: {skipped:,} more were found than are recorded")
        self.unvaried += [f"thresholds: more lie {one}" for one in _in_order(beyond)]
        return ordered[:_MOST_THRESHOLDS]

    def _behind(self, threshold: Condition, mode: When | None) -> set[Condition]:
        """Return the thresholds of the same axis that are looked at only past this one."""
        if threshold.when is not When.ABOVE:
            return set()
        turns, _ = self._watched(threshold.resolved(self.sizes), mode)
        name, bound = threshold.sizes[0]
        later = (one for one in turns.thresholds if one.when is not When.BELOW)
        return {one for one in later if one.sizes[0][0] == name and one.sizes[0][1] > bound}

    def _watched(self, sizes: Sizes, mode: When | None) -> tuple[Turns, bool]:
        watcher = SizeWatcher(sizes, self._shapes)
        returned = self._trials.returns(*self._set_up(sizes, mode), [watcher])
        if watcher.saw_len:  # Some code, such as TorchScript's compiler, takes no other `len`.
            self._trials.returns(*self._set_up(sizes, mode), [watcher, len_as_a_size()])
        return watcher.turns, returned

    def _is_large(self, sizes: Sizes) -> bool:
        own = {group.name: group.own for group in self._axes.groups}
        return any(size > max(_LONGEST_REAL, 2 * own[name] + 3) for name, size in sizes.items())

    def _set_up(self, sizes: Sizes, mode: When | None) -> tuple[list[torch.Tensor], Setting]:
        large = self._is_large(sizes)
        setting = [settings.in_mode(self._modules, mode is When.TRAIN)] if mode else []
        setting += [settings.without_weights(self._modules)] if large else []
        return self._inputs.resized(self._axes.spread(sizes), floats=not large), setting

    def _at(self, sizes: Sizes, mode: When | None = None) -> Outcome:
        errors: list[Exception] = []

        def through(call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                errors.append(error)
                raise

        if not self._is_large(sizes):
            return self._trials.recorded(self._trials.plain, *self._set_up(sizes, mode))
        request = replace(self._trials.plain, through=through)
        outcome = self._trials.recorded(request, *self._set_up(sizes, mode))
        ours = not errors or any("meta" in str(error).lower() for error in errors)
        lost = isinstance(outcome, Unrecorded) or (ours and not isinstance(outcome, Taken))
        return _WITHOUT_WEIGHTS if lost else outcome


def _in_order(conditions: set[Condition]) -> list[Condition]:
    return sorted(conditions, key=lambda condition: (condition.sizes, condition.when))


def _changes(before: Taken, after: Taken) -> tuple[Counter[object], Counter[object]]:
    """Return the calls that went and those that came, whatever the sizes of their results."""

    def calls(taken: Taken) -> Counter[object]:
        nodes = taken.snapshot.graph.nodes
        return Counter((node.module, node.modes, template(node)) for node in nodes)

    return calls(before) - calls(after), calls(after) - calls(before)
