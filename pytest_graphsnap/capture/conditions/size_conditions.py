"""Chooses the sizes to record a call at: samples for formulas, 1, and both sides of thresholds.

An axis is *sampled* if formulas hold between its fixed sample sizes. The test's own size then does
not matter. Any other stays at the test's size, and is recorded at a few sizes near that.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.conditions import Condition, Raises, Sizes, Unrecorded, Varied, When
from ...graph.plan import Plan
from ...graph.snapshot import Snapshot
from ...graph.syntax import template
from ...text.general_code import GeneralCode
from . import model_modes
from .free_axes import Axes, Group, far_from, find_axes, shorter_than
from .other_inputs import Axis, Inputs
from .reruns import Contexts, Recorded, Rerun, Reruns
from .thresholds import Shape, SizeWatcher, ThresholdSearch
from .watched_int import Crossings

__tracebackhide__ = True
#: A longer input than this is recorded without weights.
_LONGEST_REAL = 600
#: What is added to the sizes of the last axis that is not sampled, the one before it, and so on.
_NUDGES = (1, 3, 2, 1)
_MOST_NAMED = 4
#: How torch's errors name the device of a tensor without values.
_META = re.compile(r"(?<![a-z])meta(?![a-z])", re.IGNORECASE)
_WITHOUT_WEIGHTS = Unrecorded("it does not run without weights, and is too large to run with them")


class SizeConditions:
    def __init__(
        self, inputs: Inputs, reruns: Reruns, modules: Sequence[nn.Module], own: Recorded
    ) -> None:
        self._inputs, self._reruns, self._modules, self._own = inputs, reruns, modules, own
        self._axes, self._shapes, self._thresholds = Axes(), list[Shape](), list[Condition]()
        self._done: dict[frozenset[tuple[Axis, int]], Rerun] = {}
        #: The first recording, and its sizes.
        self.first, self.sizes = own, dict[str, int]()
        self.reruns: dict[Condition, Rerun] = {}
        self.unvaried: list[str] = []

    def first_inputs(self) -> list[torch.Tensor]:
        return self._inputs.resized(self._axes.spread(self.sizes))

    def vary(self, plan: Plan, other_mode: When | None) -> None:
        """Find the free axes, and record the call at each size that is worth keeping.

        This sets `first` and its `sizes`. The other runs go into `reruns`, by their names in the
        file, and what could not be varied into `unvaried`.
        """
        axes = self._axes = find_axes(self._inputs, self._accepts)
        sampled = self._sample([group for group in axes.groups if group.samples])
        self.sizes = {g.name: g.samples[0] if g in sampled else g.own for g in axes.groups}
        rest = [group for group in axes.groups if group not in sampled]
        self._add_ones()
        for point in _near_the_tests(rest):
            self._add(Condition(When.AT, tuple(point)))
        self._list_unvaried(axes.refused, "the model takes no other size")
        self._list_unvaried(axes.untried, "there are too many axes to try")
        self._make_up_for_formulas(rest)
        for size in plan.also:
            if size[0] in self.sizes:
                self._add(Condition(When.EXACTLY, (size,)))
        if plan.thresholds and (watched := {g.name for g in axes.groups if not g.capped}):
            search = ThresholdSearch(
                self._watch, {n: self.sizes[n] for n in self.sizes if n in watched}
            )
            self._thresholds = search.run(other_mode)
            self.unvaried += search.unvaried
        for condition in self._thresholds:
            self._add(condition)
        if sampled:
            self.reruns[Condition(When.OWN, tuple((g.name, g.own) for g in sampled))] = self._own

    def in_other_mode(self, mode: When, at_first: Rerun) -> dict[Condition, Rerun]:
        """Record each threshold in this mode, and keep those where the mode does something else."""
        found: dict[Condition, Rerun] = {}
        for condition in self._thresholds:
            plain = self.reruns[condition]
            if isinstance(plain, Recorded) and isinstance(at_first, Recorded):
                both = self._at(condition.resolved(self.sizes), mode)
                usual = _changes(self.first, at_first)
                if not isinstance(both, Recorded) or _changes(plain, both) != usual:
                    found[replace(condition, mode=mode)] = both
        return found

    def _sample(self, groups: list[Group]) -> Sequence[Group]:
        """Return the groups that formulas hold for, and keep the runs that show it.

        It tries all of them, then only the first, which is usually the batch, and then the rest.
        """
        for chosen in filter(None, dict.fromkeys(map(tuple, (groups, groups[:1], groups[1:])))):
            sizes, *others = _sample_points(chosen)
            if not isinstance(first := self._at(sizes), Recorded):
                continue
            samples = {Condition(When.SAMPLED, tuple(p.items())): self._at(p) for p in others}
            general = _general_code(first, sizes, samples)
            if general.formulas or general.code:
                self.first, self.reruns = first, samples
                self._shapes = general.formulas.shapes if general.formulas else []
                return chosen
        return ()

    def _add_ones(self) -> None:
        """Record each axis at size 1, and then together all that run so."""
        ones = []
        for group in (group for group in self._axes.groups if self.sizes[group.name] > 1):
            rerun = self._add(Condition(When.AT, ((group.name, 1),)))
            if isinstance(rerun, Recorded) and not group.capped:
                ones.append((group.name, 1))
        if ones:
            self._add(Condition(When.AT, tuple(ones)))

    def _make_up_for_formulas(self, groups: Sequence[Group]) -> None:
        """Of these unsampled axes, name those without formulas, and record their sample sizes too.

        An unsampled axis may still have formulas, fitted to the sizes near the test's. The samples
        let a snapshot without any be compared with one that had them. Those of an image are too
        small to be worth their lines.
        """
        general = _general_code(self.first, self.sizes, self.reruns) if groups else None
        pinned = [group for group in groups if general and group.name not in general.names]
        self.unvaried += [
            f"{group.name}: no formula gives the graph at every size, so it is pinned at the "
            f"test's {group.own:,} and a few others"
            for group in pinned
        ]
        if any(g.samples and not g.name.startswith(("height", "width")) for g in pinned):
            for point in _sample_points([group for group in self._axes.groups if group.samples]):
                self._add(Condition(When.AT, tuple(point.items())))

    def _list_unvaried(self, axes: Sequence[Axis], reason: str) -> None:
        names = [f"{self._inputs.tensors[at].name}.shape[{dim}]" for at, dim in axes]
        if names:
            more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
            self.unvaried.append(f"{', '.join(names[:_MOST_NAMED])}{more}: {reason}")

    def _add(self, condition: Condition) -> Rerun:
        if condition not in self.reruns:
            self.reruns[condition] = self._at(condition.resolved(self.sizes))
        return self.reruns[condition]

    # Single runs.

    def _accepts(self, sizes: Mapping[Axis, int]) -> bool:
        return isinstance(self._recorded(sizes), Recorded)

    def _recorded(self, sizes: Mapping[Axis, int]) -> Rerun:
        """Record the call once for each shape of the inputs. A size that was tried is a sample."""
        key = frozenset((axis, n) for axis, n in sizes.items() if n != self._inputs.size(axis))
        if key not in self._done:
            self._done[key] = self._reruns.record(self._inputs.resized(sizes))
        return self._done[key]

    def _watch(self, sizes: Sizes, mode: When | None) -> tuple[Crossings, bool]:
        """Run the call. Return the comparisons that it made with sizes, and whether it returned."""
        watcher = SizeWatcher(sizes, self._shapes)
        returned = self._reruns.returns(*self._set_up(sizes, mode), [watcher])
        # To follow `len(x)` takes another `len`, on which TorchScript's compiler and the like
        # raise. So that is a second run, which only adds to the comparisons.
        if watcher.len_callers:
            self._reruns.returns(*self._set_up(sizes, mode), [watcher, watcher.following_len()])
        return watcher.crossings, returned

    def _is_large(self, sizes: Sizes) -> bool:
        own = {group.name: group.own for group in self._axes.groups}
        return any(
            n > max(_LONGEST_REAL, 2 * own[name] + max(_NUDGES)) for name, n in sizes.items()
        )

    def _set_up(self, sizes: Sizes, mode: When | None) -> tuple[list[torch.Tensor], Contexts]:
        large = self._is_large(sizes)
        around = [model_modes.in_mode(self._modules, mode is When.TRAIN)] if mode else []
        if large:
            around.append(model_modes.without_weights(self._modules))
        return self._inputs.resized(self._axes.spread(sizes), floats=not large), around

    def _at(self, sizes: Sizes, mode: When | None = None) -> Rerun:
        if self._is_large(sizes):
            return self._without_weights(sizes, mode)
        if mode:
            return self._reruns.record(*self._set_up(sizes, mode))
        return self._recorded(self._axes.spread(sizes))

    def _without_weights(self, sizes: Sizes, mode: When | None) -> Rerun:
        """Record a large input. An error counts as the model's unless it is for want of values."""
        errors: list[Exception] = []

        def through(call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                errors.append(error)
                raise

        rerun = self._reruns.record(*self._set_up(sizes, mode), through=through)
        if isinstance(rerun, Recorded):
            return rerun
        model_refused = errors and not any(_META.search(str(error)) for error in errors)
        return rerun if isinstance(rerun, Raises) and model_refused else _WITHOUT_WEIGHTS


def _sample_points(groups: Sequence[Group]) -> list[dict[str, int]]:
    names = [group.name for group in groups]
    return [dict(zip(names, sizes)) for sizes in zip(*(group.samples for group in groups))]


def _near_the_tests(groups: Sequence[Group]) -> Iterator[list[tuple[str, int]]]:
    """Yield the further sizes for the groups that stay at the test's."""
    growing = [group for group in groups if not group.capped]
    if growing:
        nudges = _NUDGES[: len(growing)][::-1]
        yield [(group.name, group.own + nudge) for group, nudge in zip(growing, nudges)]
        yield [(group.name, far_from(group.own)) for group in growing]
    if len(growing) > 1:  # An oblong image, which is not square again after a stride.
        yield [(growing[-1].name, far_from(growing[-1].own))]
    for group in (group for group in groups if group.capped):
        yield [(group.name, group.own - 1)]
        yield [(group.name, shorter_than(group.own))]


def _general_code(first: Recorded, sizes: Sizes, others: Mapping[Condition, Rerun]) -> GeneralCode:
    recorded = (r.snapshot.main.under(c) for c, r in others.items() if isinstance(r, Recorded))
    return GeneralCode(Snapshot((first.snapshot.main, *recorded), varied=Varied(sizes)))


def _changes(before: Recorded, after: Recorded) -> tuple[Counter[object], Counter[object]]:
    """Return the calls that went and those that came, whatever the sizes of their results."""

    def calls(recorded: Recorded) -> Counter[object]:
        nodes = recorded.snapshot.graph.nodes
        return Counter((node.module, node.modes, template(node)) for node in nodes)

    return calls(before) - calls(after), calls(after) - calls(before)
