"""Chooses the conditions of one call, and records each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...graph.conditions import Condition, Raises, Unrecorded, Varied, When
from ...graph.plan import Plan
from ...graph.snapshot import Recording, Snapshot
from ...text.write import has_formulas
from ..distributed import world
from ..model import walk
from ..model.holdings import Holdings
from ..request import Request
from ..session import withheld
from . import settings
from .axes import Axes, Group, find_axes
from .inputs import Axis, Inputs, is_padded, padded, unpadded
from .trials import Outcome, Record, Taken, Trials

__tracebackhide__ = True
#: A longer input than this is recorded without weights.
_LONGEST_REAL = 600
_MOST_THRESHOLDS = 8
_WITHOUT_WEIGHTS = Unrecorded("it does not run without weights, and is too large to run with them")


def explore(request: Request, plan: Plan, record: Record) -> Snapshot:
    """Return the snapshot of every condition. Only the test's own call may raise."""
    with withheld() as count:
        own = Taken(record(request), count)
    inputs = Inputs(request)
    if obstacle := _obstacle(request, inputs):
        own.count()
        return replace(own.snapshot, varied=Varied(unvaried=(f"everything: {obstacle}",)))
    return _Explorer(request, inputs, record, own).snapshot(plan)


def _obstacle(request: Request, inputs: Inputs) -> str:
    values = inputs.interface.values
    if isinstance(request.model, torch.export.ExportedProgram) or (
        isinstance(request.model, torch.fx.GraphModule) and not values
    ):
        return "the model is a graph that was traced already"
    if world.active():
        return "a process group is open, and a rank that raises would leave the others waiting"
    if next(walk.matching(values, lambda value: isinstance(value, Iterator)), None):
        return "an iterator among the inputs is used up by one call"
    try:
        inputs.call(request, inputs.resized({}))
    except Exception:
        return "the inputs cannot be copied"
    return ""


class _Explorer:
    def __init__(self, request: Request, inputs: Inputs, record: Record, own: Taken) -> None:
        self._request, self._inputs, self._own = request, inputs, own
        self._trials = Trials(request, inputs, record)
        self._modules = list(Holdings(request.model, inputs.interface.values).all_modules())
        self._axes, self._first = Axes(), own
        self._sizes: dict[str, int] = {}
        self._outcomes: dict[Condition, Outcome] = {}
        self._unvaried = [f"{name}: it is no plain tensor" for name in inputs.special]

    def snapshot(self, plan: Plan) -> Snapshot:
        # There, an index past a table's end would break the device for the whole process.
        if any(not (t.tensor.is_cpu or t.tensor.is_meta) for t in self._inputs.tensors):
            self._unvaried += ["sizes: the inputs are not on the CPU"] * plan.sizes
        elif plan.sizes:
            self._vary_sizes(plan)
        tensors = self._inputs.resized(self._axes.spread(self._sizes))
        if plan.train:
            self._vary_mode(tensors)
        if plan.bfloat16:
            halved = [t.bfloat16() if t.is_floating_point() else t for t in tensors]
            self._add(When.BFLOAT16, halved, settings.in_bfloat16(self._modules))
        if plan.autocast:
            device = next((t.device.type for t in tensors if not t.is_meta), "cpu")
            self._add(When.AUTOCAST, tensors, torch.autocast(device, torch.bfloat16))
        if plan.masks and (masks := self._inputs.masks()):
            has_padding = any(is_padded(tensors[at]) for at in masks)
            when, change = (When.UNPADDED, unpadded) if has_padding else (When.PADDED, padded)
            self._add(when, [change(t) if at in masks else t for at, t in enumerate(tensors)])
        return self._assembled()

    def _add(self, when: When, tensors: list[torch.Tensor], inside: Any = None) -> None:
        self._outcomes[Condition(when)] = self._trials.recorded(self._trials.plain, tensors, inside)

    def _assembled(self) -> Snapshot:
        first, graphless = self._first.snapshot, dict[Condition, Raises | Unrecorded]()
        recordings = [first.main]
        self._first.count()
        for condition, outcome in self._outcomes.items():
            if isinstance(outcome, Taken):
                outcome.count()
                recordings.append(_graphs_of(outcome, condition))
            else:
                graphless[condition] = outcome
        varied = Varied(self._sizes, graphless, tuple(self._unvaried))
        return replace(first, recordings=tuple(recordings), varied=varied)

    # Sizes.

    def _vary_sizes(self, plan: Plan) -> None:
        axes = self._axes = find_axes(self._inputs, self._trials.accepts)
        free = self._find_formulas([group for group in axes.groups if group.ladder])
        pinned = [group for group in axes.groups if group not in free]
        self._sizes = {g.name: g.ladder[0] if g in free else g.own for g in axes.groups}
        others = [Condition(When.AT, ((group.name, 1),)) for group in free]
        if pinned:
            steps = (1, 3, 2, 1)[: len(pinned)][::-1]
            near = [(g.name, g.own + step) for g, step in zip(pinned, steps)]
            double = [(g.name, 2 * g.own) for g in pinned]
            others += [Condition(When.AT, tuple(sizes)) for sizes in (near, double)]
            others += [Condition(When.AT, ((g.name, 1),)) for g in pinned[:1] if g.own > 1]
        others += [Condition(When.EXACTLY, (size,)) for size in plan.also if size[0] in self._sizes]
        if plan.thresholds and axes.groups:
            others += self._thresholds()
        for condition in dict.fromkeys(others):
            self._outcomes[condition] = self._at(condition.resolved(self._sizes))
        if free:
            sizes = tuple((group.name, group.own) for group in free)
            self._outcomes[Condition(When.OWN, sizes)] = self._own
        self._say(axes.refused, "the model takes no other size")
        self._say(axes.untried, "there are too many axes to try")
        for group in pinned:
            self._unvaried.append(
                f"{group.name}: no formula gives the graph at every size, so it is pinned at the "
                f"test's {group.own:,} and a few others"
            )
        absent = dict.fromkeys(name for name, _ in plan.also if name not in self._sizes)
        self._unvaried += [f"{name}: no free axis has this name" for name in absent]

    def _say(self, axes: Sequence[Axis], reason: str) -> None:
        names = [f"{self._inputs.tensors[at].name}.shape[{dim}]" for at, dim in axes]
        if names:
            more = f" and {len(names) - 4:,} more" * (len(names) > 4)
            self._unvaried.append(f"{', '.join(names[:4])}{more}: {reason}")

    def _find_formulas(self, groups: list[Group]) -> list[Group]:
        """Return the most groups that formulas hold for, and keep the runs that show it."""
        subsets = dict.fromkeys(map(tuple, (groups, groups[:1], groups[1:])))
        for free in filter(None, subsets):
            points = [
                {g.name: n for g, n in zip(free, ns)} for ns in zip(*(g.ladder for g in free))
            ]
            tensors = self._inputs.resized(self._axes.spread(points[0]))
            first = self._trials.recorded(self._request, tensors)
            if not isinstance(first, Taken):
                continue
            samples = {Condition(When.SAMPLED, tuple(p.items())): self._at(p) for p in points[1:]}
            graphs = [_graphs_of(o, c) for c, o in samples.items() if isinstance(o, Taken)]
            if has_formulas([first.snapshot.main, *graphs], points[0]):
                self._first = first
                self._outcomes |= samples
                return list(free)
        return []

    def _thresholds(self) -> list[Condition]:
        found = self._trials.comparisons(self._axes.spread(self._sizes), self._sizes)
        ordered = sorted(found, key=lambda condition: (condition.sizes, condition.when))
        if skipped := len(ordered[_MOST_THRESHOLDS:]):
            self._unvaried.append(f"thresholds: {skipped:,} more were found than are recorded")
        return ordered[:_MOST_THRESHOLDS]

    def _at(self, sizes: dict[str, int]) -> Outcome:
        own = {group.name: group.own for group in self._axes.groups}
        spread, plain = self._axes.spread(sizes), self._trials.plain
        if all(size <= max(_LONGEST_REAL, 2 * own[name] + 3) for name, size in sizes.items()):
            return self._trials.recorded(plain, self._inputs.resized(spread))
        errors: list[Exception] = []

        def through(call: Callable[[], Any]) -> Any:
            try:
                return call()
            except Exception as error:
                errors.append(error)
                raise

        tensors = self._inputs.resized(spread, floats=False)
        inside = settings.without_weights(self._modules)
        outcome = self._trials.recorded(replace(plain, through=through), tensors, inside)
        ours = not errors or any("meta" in str(error).lower() for error in errors)
        return _WITHOUT_WEIGHTS if ours and not isinstance(outcome, Taken) else outcome

    # Modes.

    def _vary_mode(self, tensors: list[torch.Tensor]) -> None:
        if any(module.training for module in self._modules):
            self._add(When.EVAL, tensors, settings.in_mode(self._modules, False))
        if self._modules:
            self._outcomes[Condition(When.TRAIN)] = self._in_training(tensors)

    def _in_training(self, tensors: list[torch.Tensor]) -> Outcome:
        """Record it, and mark the parameters that its output does not lead back to."""
        plain, reached = self._trials.plain, list[set[int] | None]()

        def through(call: Callable[[], Any]) -> Any:
            output = call()
            reached.append(settings.reached_parameters(output))
            return output

        def run(request: Request) -> Outcome:
            return self._trials.recorded(request, tensors, settings.in_mode(self._modules, True))

        outcome = run(replace(plain, through=through))
        if not isinstance(outcome, Taken) or outcome.snapshot.main.joint:
            return outcome
        held = Holdings(plain.model, self._inputs.interface.values).held
        if any(getattr(value, "is_meta", False) for value, _ in held.values()):
            self._unvaried.append("gradients: without weights, only `backward=True` records them")
            return outcome
        if (found := reached[-1]) is not None:
            missed = {
                path for key, (_, paths) in held.items() if key not in found for path in paths
            }
        elif isinstance(both := run(replace(plain, backward=True)), Taken):
            missed = {path for path, e in both.snapshot.main.state.items() if e.unreached}
        else:
            missed = set(outcome.snapshot.main.state)
        main = outcome.snapshot.main
        state = {
            path: replace(e, unreached=path in missed and e.kind == "param" and not e.frozen)
            for path, e in main.state.items()
        }
        return replace(outcome, snapshot=outcome.snapshot.with_main(main.with_state(state)))


def _graphs_of(taken: Taken, condition: Condition) -> Recording:
    main = taken.snapshot.main
    return Recording(main.forward, main.joint, condition=condition)
