"""The other sizes, masks and modes that `vary=` asks for, as changes to a run's setup."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from ...capture.conditions.free_axes import Axes, far_from, find_axes, shorter_than
from ...capture.conditions.other_inputs import Axis, is_padded, padded, unpadded
from ...capture.conditions.thresholds import SizeWatcher, ThresholdSearch
from ...capture.conditions.watched_int import Crossings
from ...errors import SettingsError, suggest
from ...graph.conditions import Condition, Sizes, When
from ...graph.plan import Plan
from .subject import CallRaised, Setup, Subject

#: A threshold beyond this size is passed only on request, since the weights are real here.
_LONGEST = 1100


def free_axes(subject: Subject, setup: Setup) -> Axes:
    """Return the axes of the inputs at which the call takes other sizes."""

    def accepts(sizes: Mapping[Axis, int]) -> bool:
        with suppress(CallRaised):
            subject.run(replace(setup, inputs=subject.inputs.resized(sizes), grad=None))
            return True
        return False

    # On a GPU, an index past a table's end would break the device for the whole process.
    return find_axes(subject.inputs, accepts) if subject.inputs.on_cpu() else Axes()


def variations(subjects: Sequence[Subject], plan: Plan) -> Iterator[tuple[Condition, Setup]]:
    """Yield each condition with its inputs and modes. The first subject says which sizes exist."""
    inputs = subjects[0].inputs
    given = Setup(inputs.resized({}))
    if plan.sizes:
        axes = free_axes(subjects[0], given)
        for condition in dict.fromkeys(_sizes(subjects, axes, plan)):
            yield condition, Setup(inputs.resized(axes.spread(condition.resolved({}))))
    for at in inputs.masks() if plan.masks else ():
        mask, tensors = given.inputs[at], list(given.inputs)
        when, change = (When.UNPADDED, unpadded) if is_padded(mask) else (When.PADDED, padded)
        tensors[at] = change(mask)
        yield Condition(when), Setup(tensors)
    if plan.train and (modules := subjects[0].holdings.all_modules()):
        training = not any(module.training for module in modules)
        yield Condition(When.TRAIN if training else When.EVAL), replace(given, training=training)
    if plan.no_grad:
        yield Condition(When.NO_GRAD), replace(given, grad=False)


def _sizes(subjects: Sequence[Subject], axes: Axes, plan: Plan) -> Iterator[Condition]:
    names = [group.name for group in axes.groups]
    for name, size in plan.also:
        if name not in names:
            raise SettingsError(
                f"vary= names {name!r}, which is no free axis. {suggest(name, names)}"
            )
        yield Condition(When.EXACTLY, ((name, size),))
    for group in axes.groups:
        near = shorter_than(group.own) if group.capped else far_from(group.own)
        for size in (*group.samples, group.own + 1, group.own - 1, near, 1):
            if size and size != group.own:
                yield Condition(When.AT, ((group.name, size),))
    sizes = {g.name: (*g.samples, g.own)[0] for g in axes.groups if not g.capped}
    for subject in subjects if plan.thresholds and sizes else ():

        def watch(at: Sizes, _: When | None, subject: Subject = subject) -> tuple[Crossings, bool]:
            watcher = SizeWatcher(at, [])
            if max(at.values()) <= _LONGEST:
                with suppress(CallRaised):
                    subject.run(Setup(subject.inputs.resized(axes.spread(at)), around=watcher))
            return watcher.crossings, True

        for condition in ThresholdSearch(watch, sizes).run(None):
            if max(condition.resolved({}).values()) <= _LONGEST:
                yield condition
