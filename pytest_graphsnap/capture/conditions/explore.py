"""Chooses the conditions of one call, and records each."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ...graph.collector import young_only
from ...graph.conditions import MASKED, Condition, Raises, Unrecorded, Varied, When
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
from ..tape.tape import Tape
from . import model_modes
from .mask_branches import BranchFlipper, one_sided
from .other_inputs import Inputs, is_padded, padded, unpadded, with_empty_row
from .reruns import Recorded, Recorder, Rerun, Reruns
from .size_conditions import SizeConditions

__tracebackhide__ = True


@young_only()
def explore(request: Request, plan: Plan, record: Recorder) -> Snapshot:
    """Return the snapshot of every condition. Only the test's own call may raise."""
    met = _MetModules()
    with withheld() as announce, in_every_session(lambda _: met):
        own = Recorded(record(request), announce)
    inputs = Inputs(request)
    if obstacle := _obstacle(request, inputs):
        own.announce()
        return replace(own.snapshot, varied=Varied(unvaried=(f"everything: {obstacle}",)))
    return _Explorer(request, inputs, record, met.modules, own).snapshot(plan)


def _obstacle(request: Request, inputs: Inputs) -> str:
    """Return why the call cannot be run again, or "" if it can."""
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


class _MetModules(Listener):
    """Collects the modules that a callable uses, and does not hold."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []

    def met_modules(self, modules: Sequence[nn.Module]) -> None:
        self.modules += modules


class _Explorer:
    def __init__(
        self,
        request: Request,
        inputs: Inputs,
        record: Recorder,
        met: list[nn.Module],
        own: Recorded,
    ) -> None:
        holdings = Holdings(request.model, inputs.interface.values)
        # A module's `train()` and `to()` do not reach the other models that it calls.
        is_a_module = isinstance(getattr(request.model, "__self__", request.model), nn.Module)
        self._modules = list(dict.fromkeys(holdings.all_modules() + ([] if is_a_module else met)))
        self._held, self._is_a_module = holdings.held, is_a_module
        self._inputs, self._reruns, self._own = inputs, Reruns(request, inputs, record), own
        self._sizes = SizeConditions(inputs, self._reruns, self._modules, own)
        self._found: dict[Condition, Rerun] = {}
        self._unvaried = [f"{name}: it is no plain tensor" for name in inputs.special]

    def snapshot(self, plan: Plan) -> Snapshot:
        if any(gap.reason in (RAW_KERNEL, FILLED_UNSEEN) for gap in self._own.snapshot.main.gaps()):
            plan = replace(plan, sizes=False, bfloat16=False, float16=False, autocast=False)
            self._unvaried.append(
                "sizes and precision: a kernel that is given addresses could write past a tensor"
            )
        other_mode = None
        if plan.train and self._modules:
            other_mode = When.EVAL if any(m.training for m in self._modules) else When.TRAIN
        self._vary_sizes(plan, other_mode)
        tensors = self._sizes.first_inputs()
        if other_mode:
            self._vary_mode(tensors, other_mode)
        if plan.no_grad and not self._own.snapshot.main.joint:
            self._add(When.NO_GRAD, tensors, torch.no_grad())
        self._vary_precision(tensors, plan)
        if plan.masks:
            self._vary_masks(tensors)
            self._flip_branches(tensors)
        return self._assembled()

    def _add(self, when: When, tensors: list[torch.Tensor], *around: Any) -> None:
        self._found[Condition(when)] = self._reruns.record(tensors, around)

    def _vary_mode(self, tensors: list[torch.Tensor], other_mode: When) -> None:
        if other_mode is When.EVAL:
            self._add(When.EVAL, tensors, model_modes.in_mode(self._modules, False))
        self._found[Condition(When.TRAIN)] = self._in_training(tensors)
        self._found |= self._sizes.in_other_mode(other_mode, self._found[Condition(other_mode)])

    def _vary_precision(self, tensors: list[torch.Tensor], plan: Plan) -> None:
        for wanted, when, dtype in (
            (plan.bfloat16, When.BFLOAT16, torch.bfloat16),
            (plan.float16, When.FLOAT16, torch.float16),
        ):
            if wanted:
                cast = [t.to(dtype) if t.is_floating_point() else t for t in tensors]
                self._add(when, cast, model_modes.in_dtype(self._modules, dtype))
        if plan.autocast:
            device = next((t.device.type for t in tensors if not t.is_meta), "cpu")
            self._add(When.AUTOCAST, tensors, torch.autocast(device, torch.bfloat16))

    def _assembled(self) -> Snapshot:
        first, own = self._sizes.first, self._own.snapshot.main
        first.announce()
        # The measures are of the inputs that the test chose: 13 tokens say little of 4,096.
        recordings = [replace(first.snapshot.main, numerics=own.numerics, measures=own.measures)]
        graphless = dict[Condition, Raises | Unrecorded]()
        for condition, rerun in self._found.items():
            if isinstance(rerun, Recorded):
                rerun.announce()
                recordings.append(
                    _with_masks(rerun.snapshot.main.under(condition), first.snapshot.graph)
                )
            else:
                graphless[condition] = rerun
        varied = Varied(self._sizes.sizes, graphless, tuple(self._unvaried))
        return replace(first.snapshot, recordings=tuple(recordings), varied=varied)

    def _vary_sizes(self, plan: Plan, other_mode: When | None) -> None:
        # On a GPU, an index past a table's end would break the device for the whole process.
        if plan.sizes and not self._inputs.on_cpu():
            self._unvaried.append("sizes: the inputs are not on the CPU")
        elif plan.sizes:
            self._sizes.vary(plan, other_mode)
            self._found |= self._sizes.reruns
            self._unvaried += self._sizes.unvaried
        absent = dict.fromkeys(name for name, _ in plan.also if name not in self._sizes.sizes)
        self._unvaried += [f"{name}: no free axis has this name" for name in absent]

    def _vary_masks(self, tensors: list[torch.Tensor]) -> None:
        masks = self._inputs.masks()
        with_padding = [at for at in masks if is_padded(tensors[at])]
        for when, change, chosen in (
            (When.UNPADDED, unpadded, with_padding),
            (When.PADDED, padded, [at for at in masks if at not in with_padding]),
            (When.EMPTY_ROW, with_empty_row, masks if self._inputs.on_cpu() else []),
        ):
            if chosen:
                self._add(when, [change(t) if at in chosen else t for at, t in enumerate(tensors)])
        self._unvaried += [
            f"{given.name}: only a mask of zeros and ones can be padded"
            for at, given in enumerate(self._inputs.tensors)
            if given.is_mask and given.tensor.dim() > 1 and given.tensor.numel() > 1
            if at not in masks
        ]

    def _flip_branches(self, tensors: list[torch.Tensor]) -> None:
        """Record the side of each branch on a mask that none of the other masks has led to."""
        reruns = (rerun for condition, rerun in self._found.items() if condition.when in MASKED)
        graphs = [rerun.snapshot.graph for rerun in reruns if isinstance(rerun, Recorded)]
        masks = [given.name for given in self._inputs.tensors if given.is_mask]
        if not (usual := one_sided(self._sizes.first.snapshot.graph, graphs, masks)):
            return
        flipper = BranchFlipper(usual)
        rerun = self._reruns.record(tensors, [flipper]) if self._inputs.on_cpu() else None
        if isinstance(rerun, Recorded) and flipper.flips:
            self._found[Condition(When.OTHER_BRANCH)] = rerun
        else:
            self._unvaried.append("a branch on a mask: its other side could not be run")

    def _in_training(self, tensors: list[torch.Tensor]) -> Rerun:
        """Record train mode, and mark the parameters that would get no gradient."""
        reached: list[set[int] | None] = []
        tapes: list[Tape] = []

        def note_tape(tape: Tape) -> Listener:
            tapes.append(tape)
            return Listener()

        def through(call: Callable[[], Any]) -> Any:
            output = call()
            reached.append(model_modes.reached_parameters(output))
            return output

        def run(**fields: Any) -> Rerun:
            training = model_modes.in_mode(self._modules, True)
            return self._reruns.record(tensors, [training], **fields)

        with in_every_session(note_tape):
            rerun = run(through=through)
        if not isinstance(rerun, Recorded) or (main := rerun.snapshot.main).joint:
            return rerun
        # Only a run shows all the models that a function reaches. The last is the recorded one.
        held = self._held if self._is_a_module else tapes[-1].holdings.held
        if any(getattr(value, "is_meta", False) for value, _ in held.values()):
            self._unvaried.append("gradients: without weights, only `backward=True` records them")
            return rerun
        if (found := reached[-1]) is not None:
            missed = {p for key, (_, paths) in held.items() if key not in found for p in paths}
        elif isinstance(both := run(backward=True), Recorded):
            missed = {path for path, e in both.snapshot.main.state.items() if e.unreached}
        else:
            missed = set(main.state)
        state = {
            path: replace(e, unreached=path in missed and e.kind == "param" and not e.frozen)
            for path, e in main.state.items()
        }
        return replace(rerun, snapshot=rerun.snapshot.with_main(main.with_state(state)))


def _with_masks(recording: Recording, first: Graph) -> Recording:
    """Tag the inputs as in the first recording: a mask without padding does not look like one."""
    tags = {node.args: node.tags for node in first.nodes if node.op == "input" and node.tags}

    def tagged(graph: Graph) -> Graph:
        nodes = (
            replace(node, tags=tags.get(node.args, node.tags)) if node.op == "input" else node
            for node in graph.nodes
        )
        return replace(graph, nodes=tuple(nodes))

    return recording.with_graphs(tagged)
