"""Chooses the conditions of one call, and records each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.collector import young_only
from ...graph.conditions import Condition, Raises, Unrecorded, Varied, When
from ...graph.gaps import FILLED_UNSEEN, RAW_KERNEL
from ...graph.model import Graph
from ...graph.plan import Plan
from ...graph.snapshot import Recording, Snapshot
from ..distributed import world
from ..listener import Listener
from ..model import walk
from ..model.holdings import Holdings
from ..request import Request
from ..session import in_every_session, withheld
from . import settings
from .inputs import Inputs, is_padded, padded, unpadded
from .sizes import OtherSizes
from .trials import Outcome, Record, Taken, Trials

__tracebackhide__ = True


@young_only()
def explore(request: Request, plan: Plan, record: Record) -> Snapshot:
    """Return the snapshot of every condition. Only the test's own call may raise."""
    met = _Met()
    with withheld() as count, in_every_session(lambda _: met):
        own = Taken(record(request), count)
    inputs = Inputs(request)
    if obstacle := _obstacle(request, inputs):
        own.count()
        return replace(own.snapshot, varied=Varied(unvaried=(f"everything: {obstacle}",)))
    modules = Holdings(request.model, inputs.interface.values).all_modules()
    modules = modules or list(dict.fromkeys(met.modules))
    return _Explorer(inputs, Trials(request, inputs, record), modules, own).snapshot(plan)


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


class _Met(Listener):
    """Hears of the models that a callable uses, and does not hold."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []

    def met_modules(self, modules: Sequence[nn.Module]) -> None:
        self.modules += modules


class _Explorer:
    def __init__(
        self, inputs: Inputs, trials: Trials, modules: list[nn.Module], own: Taken
    ) -> None:
        self._inputs, self._trials, self._modules, self._own = inputs, trials, modules, own
        self._sizes = OtherSizes(inputs, trials, modules, own)
        self._outcomes: dict[Condition, Outcome] = {}
        self._unvaried = [f"{name}: it is no plain tensor" for name in inputs.special]

    def snapshot(self, plan: Plan) -> Snapshot:
        if any(gap.reason in (RAW_KERNEL, FILLED_UNSEEN) for gap in self._own.snapshot.main.gaps()):
            plan = replace(plan, sizes=False, bfloat16=False, autocast=False)
            self._unvaried.append(
                "sizes and precision: a kernel that is given addresses could write past a tensor"
            )
        other_mode = None
        if plan.train and self._modules:
            other_mode = When.EVAL if any(m.training for m in self._modules) else When.TRAIN
        self._vary_sizes(plan, other_mode)
        tensors = self._sizes.first_inputs()
        if other_mode:
            if other_mode is When.EVAL:
                self._add(When.EVAL, tensors, settings.in_mode(self._modules, False))
            self._outcomes[Condition(When.TRAIN)] = self._in_training(tensors)
            at_first = self._outcomes[Condition(other_mode)]
            self._outcomes |= self._sizes.in_other_mode(other_mode, at_first)
        if plan.bfloat16:
            halved = [t.bfloat16() if t.is_floating_point() else t for t in tensors]
            self._add(When.BFLOAT16, halved, settings.in_bfloat16(self._modules))
        if plan.autocast:
            device = next((t.device.type for t in tensors if not t.is_meta), "cpu")
            self._add(When.AUTOCAST, tensors, torch.autocast(device, torch.bfloat16))
        if plan.masks:
            self._vary_masks(tensors)
        return self._assembled()

    def _add(self, when: When, tensors: list[torch.Tensor], *around: Any) -> None:
        self._outcomes[Condition(when)] = self._trials.recorded(self._trials.plain, tensors, around)

    def _assembled(self) -> Snapshot:
        first, own = self._sizes.first, self._own.snapshot.main
        first.count()
        # They are about the inputs that the test chose: 13 tokens say little of 4,096.
        recordings = [replace(first.snapshot.main, numerics=own.numerics, measures=own.measures)]
        graphless = dict[Condition, Raises | Unrecorded]()
        for condition, outcome in self._outcomes.items():
            if isinstance(outcome, Taken):
                outcome.count()
                recordings.append(_with_masks(outcome.under(condition), first.snapshot.graph))
            else:
                graphless[condition] = outcome
        varied = Varied(self._sizes.sizes, graphless, tuple(self._unvaried))
        return replace(first.snapshot, recordings=tuple(recordings), varied=varied)

    def _vary_sizes(self, plan: Plan, other_mode: When | None) -> None:
        # There, an index past a table's end would break the device for the whole process.
        if any(not (t.tensor.is_cpu or t.tensor.is_meta) for t in self._inputs.tensors):
            self._unvaried += ["sizes: the inputs are not on the CPU"] * plan.sizes
        elif plan.sizes:
            self._sizes.vary(plan, other_mode)
            self._outcomes |= self._sizes.outcomes
            self._unvaried += self._sizes.unvaried
        absent = dict.fromkeys(name for name, _ in plan.also if name not in self._sizes.sizes)
        self._unvaried += [f"{name}: no free axis has this name" for name in absent]

    def _vary_masks(self, tensors: list[torch.Tensor]) -> None:
        masks = self._inputs.masks()
        for when, change in ((When.UNPADDED, unpadded), (When.PADDED, padded)):
            if chosen := [at for at in masks if is_padded(tensors[at]) == (change is unpadded)]:
                self._add(when, [change(t) if at in chosen else t for at, t in enumerate(tensors)])
        self._unvaried += [
            f"{given.name}: only a mask of zeros and ones can be padded"
            for at, given in enumerate(self._inputs.tensors)
            if given.is_mask and given.tensor.dim() > 1 and given.tensor.numel() > 1
            if at not in masks
        ]

    def _in_training(self, tensors: list[torch.Tensor]) -> Outcome:
        """Record it, and mark the parameters that its output does not lead back to."""
        plain, reached = self._trials.plain, list[set[int] | None]()

        def through(call: Callable[[], Any]) -> Any:
            output = call()
            reached.append(settings.reached_parameters(output))
            return output

        def run(request: Request) -> Outcome:
            return self._trials.recorded(request, tensors, [settings.in_mode(self._modules, True)])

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


def _with_masks(recording: Recording, first: Graph) -> Recording:
    """A mask that is known by its zeros and ones is still one where it has no padding."""
    tags = {node.args: node.tags for node in first.nodes if node.op == "input" and node.tags}

    def tagged(graph: Graph) -> Graph:
        nodes = (
            replace(node, tags=tags.get(node.args, node.tags)) if node.op == "input" else node
            for node in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    joint = recording.joint and tagged(recording.joint)
    return replace(recording, forward=tagged(recording.forward), joint=joint)
